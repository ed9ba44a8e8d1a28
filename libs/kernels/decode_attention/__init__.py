"""Attention for new tokens, over a cache in which shared prefixes are stored once."""
