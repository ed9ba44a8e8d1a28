"""Attention for one new token of each sequence, over a cache in which shared prefixes are stored once."""
