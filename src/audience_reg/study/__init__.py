"""Running setups on a corpus, and comparing them."""
