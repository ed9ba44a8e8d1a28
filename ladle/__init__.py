"""Ladle from Python: `train` runs a recipe, `load` opens a model, and `rewards` has the built-in reward functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from libs.errors import UserError

if TYPE_CHECKING:
    from ladle import rewards
    from ladle.loading import load
    from ladle.training import train

__all__ = ["UserError", "load", "rewards", "train"]


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, because torch takes seconds."""
    if name == "rewards":
        return import_module("ladle.rewards")
    if module := {"train": "ladle.training", "load": "ladle.loading"}.get(name):
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'ladle' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
