"""Finds the function that a `--reward` value names."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from libs.errors import UserError
from libs.generation.rewards.builtin import BUILTIN

RewardFunction = Callable[..., Any]


def load_reward(spec: str) -> tuple[str, RewardFunction]:
    """The name and the function of `spec`: a built-in name, FILE.py:FUNCTION, or MODULE:FUNCTION."""
    if spec in BUILTIN:
        return spec, BUILTIN[spec]
    where, colon, name = spec.rpartition(":")
    if not colon and not spec.endswith(".py"):
        raise UserError(f"--reward {spec} is not one of {', '.join(BUILTIN)}. For your own, write FILE.py:FUNCTION.")
    module = _import(where if colon else spec)
    function = getattr(module, name, None) if colon else None
    if not callable(function):
        own = (value for value in vars(module).values() if inspect.isfunction(value))
        names = [value.__name__ for value in own if value.__module__ == module.__name__]
        fault = f'{where} has no function "{name}"' if colon else "name the function too, as FILE.py:FUNCTION"
        raise UserError(f"--reward {spec}: {fault}. The file defines: {', '.join(names) or 'no functions'}.")
    return name, function


def describe_failure(error: BaseException) -> str:
    """The error in the user's code, and the line that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    is_users = frames and Path(__file__).parent not in Path(frames[-1].filename).parents
    return f"{type(error).__name__}: {error}" + (f" ({frames[-1].filename}:{frames[-1].lineno})" if is_users else "")


def _import(where: str) -> ModuleType:
    path = Path(where).expanduser().resolve()
    is_file = where.endswith(".py")
    if is_file and not path.is_file():
        raise UserError(f"--reward: there is no file {where}.")
    name = f"ladle_reward_{xxhash.xxh3_64_hexdigest(bytes(path))}" if is_file else where
    try:
        if is_file and name not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(name, path)
            sys.path.append(str(path.parent))  # So that the file can import the files beside it.
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:  # The user's file can fail in any way.
        sys.modules.pop(name, None)
        raise UserError(f"--reward: {where} cannot be imported: {describe_failure(error)}") from error
