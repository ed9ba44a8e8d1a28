"""Generating text: many prompts at once on a cache that stores shared prefixes once, or one prompt token by token."""

from libs.generation.decoding import complete, generate
from libs.generation.sampling import Completion, Sampling, sample_token

__all__ = ["Completion", "Sampling", "complete", "generate", "sample_token"]
