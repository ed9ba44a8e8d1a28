"""Generating text: a `Generator` that stays open, and functions that use one for a single call."""

from libs.generation.answers import Answer, answer_prompts
from libs.generation.decoding import complete, generate
from libs.generation.episodes.running import Episodes, episode_metrics
from libs.generation.episodes.scheduler import Work, finish, meanwhile
from libs.generation.generator import Generator
from libs.generation.rewards.scoring import Rewards
from libs.generation.sampling import Completion, Request, Sampling, Token

__all__ = [
    "Answer",
    "Completion",
    "Episodes",
    "Generator",
    "Request",
    "Rewards",
    "Sampling",
    "Token",
    "Work",
    "answer_prompts",
    "complete",
    "episode_metrics",
    "finish",
    "generate",
    "meanwhile",
]
