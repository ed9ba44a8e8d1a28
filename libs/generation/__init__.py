"""Generating text: the decoding loop, and choosing the next token."""

from libs.generation.decoding import generate
from libs.generation.sampling import sample_token

__all__ = ["generate", "sample_token"]
