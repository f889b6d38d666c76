"""Take users out of a corpus folder."""
