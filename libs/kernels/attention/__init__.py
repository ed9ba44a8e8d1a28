"""Attention on a packed row, in which each token sees only the earlier tokens of its own sequence."""
