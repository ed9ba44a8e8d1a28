"""Keeping the most likely tokens, for top-k and top-p sampling."""
