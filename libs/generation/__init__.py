"""Generating text: many prompts at once on a cache that stores shared prefixes once, or one prompt token by token."""

from libs.generation.answers import Answer, answer_prompts
from libs.generation.decoding import complete, generate
from libs.generation.rewards.scoring import Rewards
from libs.generation.sampling import Completion, Sampling

__all__ = ["Answer", "Completion", "Rewards", "Sampling", "answer_prompts", "complete", "generate"]
