"""The command-line parser of the `ladle` command and of every script. It does not import torch."""

import argparse
import difflib
import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from libs.errors import UserError

HELP_FLAGS = frozenset({"--help", "-h"})


class Parser(argparse.ArgumentParser):
    """Takes no abbreviated flags, and raises a `UserError` where argparse would exit."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.allow_abbrev = False
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Before Python 3.14, argparse takes -1e-5 for a flag.

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def path_fault(text: str, is_written: bool) -> str | None:
    if not text.strip():
        return "is empty, as an unset shell variable would leave it. Give a value, or leave it out"
    if is_written and re.match(r"\s*[a-zA-Z][\w+.-]+:/", text):  # One slash is enough: pathlib drops the second.
        return "is a URL, and only a local path will do here. Mount the storage, or copy the files with its own tool"
    return None


def suggest(word: str, choices: Collection[str], prefix: str = "") -> str:
    """A sentence that names the choice which `word` may be a misspelling or the start of, if there is one."""
    near = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    near += [choice for choice in choices if word and choice.startswith(word)]
    return f" Did you mean {prefix}{near[0]}?" if near else ""


def split_flags(argv: Sequence[str]) -> dict[str, str | None]:
    """Each flag's name, with underscores, and the text that was typed for it. A flag with no value has None."""
    parser = Parser(add_help=False)
    for flag in dict.fromkeys(match[1] for word in argv if (match := re.match(r"(--\w[\w-]*)(=|\Z)", word))):
        parser.add_argument(flag, nargs="?")
    found, stray = parser.parse_known_args(argv)
    if stray:
        raise UserError(
            f'"{stray[0]}" belongs to no flag. Write --name value, quote a value with spaces, and write one that '
            "starts with a dash as --name=VALUE."
        )
    return vars(found)
