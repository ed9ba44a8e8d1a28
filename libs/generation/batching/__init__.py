"""Generating many sequences together, on a cache that is a prefix tree."""
