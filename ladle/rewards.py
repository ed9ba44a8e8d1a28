"""The built-in reward functions, with TRL's signature."""

from libs.generation.rewards.builtin import exact, last_number, math, tool_calls

__all__ = ["exact", "last_number", "math", "tool_calls"]
