"""The text of `--help`. It is built from each flag's type and docstring, with the defaults of the chosen preset."""

import inspect
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from pydantic.fields import FieldInfo

from libs.arguments import HELP_FLAGS, split_flags
from libs.training.flags.parsing import Flags, kinds_of, read_config

_PLACEHOLDERS = {int: "N", float: "X", bool: "true|false", list: "A,B", tuple: "A,B", dict: "JSON"}


def help_text(cls: type[Flags], argv: Sequence[str], script: str, about: str) -> str:
    name = split_flags([word for word in argv if word not in (*HELP_FLAGS, "--")]).get("config")
    file, values, _, original = read_config(cls, name)

    lines = [f"usage: {script} [--flag value ...]", "", about.strip(), "", "  --config NAME"]
    presets = f", or a preset: {', '.join(cls.presets())}" if cls.presets() else ""
    lines += _wrap(f"A YAML file that sets any of the flags below{presets}. The command line overrides it.")
    taken = original.model_fields if original else {}
    if original:
        lines += ["", f"flags of the original script ({next(k for k, v in cls.originals.items() if v is original)}):"]
        for flag, field in taken.items():
            renamed = f"Ladle's --{original.renames[flag]}." if flag in original.renames else ""
            lines += _describe(flag, field, values, field.description or renamed)
    lines += ["", f"flags (defaults from {file.name}):" if file else "flags:"]
    for flag in _in_order(cls):
        if flag not in taken and flag not in cls.never_used:
            field = cls.model_fields[flag]
            lines += _describe(flag, field, values, field.description or _inherited_description(cls, flag))
    return "\n".join(lines)


def _in_order(cls: type[Flags]) -> list[str]:
    """train.py starts with the flags that all recipes share. Other scripts start with their own, like --checkpoint."""
    if cls.has_presets:
        return list(cls.model_fields)
    declared = (name for base in cls.__mro__ for name in inspect.get_annotations(base))
    return [name for name in dict.fromkeys(declared) if name in cls.model_fields]


def _inherited_description(cls: type[Flags], flag: str) -> str:
    """The flag's docstring in a base class, so that a subclass that only changes the default need not repeat it."""
    fields = (base.model_fields.get(flag) for base in cls.__mro__ if issubclass(base, Flags))
    return next((field.description for field in fields if field and field.description), "")


def _describe(flag: str, field: FieldInfo, values: dict[str, Any], description: str) -> list[str]:
    kinds = [kind for kind in kinds_of(field) if kind is not type(None)]
    forms = dict.fromkeys(_PLACEHOLDERS.get(kind, "TEXT") if isinstance(kind, type) else str(kind) for kind in kinds)
    default = values.get(flag, None if field.is_required() else field.get_default(call_default_factory=True))
    shown = f" (default: {str(default).lower() if isinstance(default, bool) else default})"
    if default is None or default == {}:
        shown = " (required)" if field.is_required() else ""
    return [f"  --{flag} {'|'.join(forms)}{shown}", *_wrap(description)]


def _wrap(text: str) -> list[str]:
    width = min(shutil.get_terminal_size().columns, 110)
    return textwrap.wrap(" ".join(text.split()), width, initial_indent=" " * 6, subsequent_indent=" " * 6)
