"""Seeing images: a multimodal model's own tower, the cache of its outputs, and their places in a packed row."""
