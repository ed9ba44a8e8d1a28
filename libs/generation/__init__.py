"""Generating text: the decoding loop, choosing the next token, and knowing when to stop."""

from libs.generation.decoding import generate, stop_token_ids
from libs.generation.sampling import sample_token

__all__ = ["generate", "sample_token", "stop_token_ids"]
