"""Take users out of a corpus folder."""

from audience_reg.data.erasing.folder import erase_users
