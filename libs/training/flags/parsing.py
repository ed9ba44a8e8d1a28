"""Turn a command line and a YAML file into validated settings.

There are three layers of values: the command line overrides the YAML file, and the file overrides the defaults.
Every value is read as the text that was typed, and only the flag's declared type decides what that text means. So
`false` is a boolean and `1e-5` is a number, but a folder called `007` or `a,b` keeps its name.
"""

import difflib
import json
import logging
import os
import sys
import types
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

import fire
import pydantic
from pydantic.fields import FieldInfo

from libs.data.files.text_files import read_yaml
from libs.errors import UserError
from libs.training.run.file import STAMP_KEY, check_stamp

logger = logging.getLogger(__name__)

Values = dict[str, Any]
Alternatives = tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]
F = TypeVar("F", bound="Flags")

ORIGINAL_KEY = "original_flags"


class Flags(pydantic.BaseModel):
    """A script's settings. Each field is a flag, and its docstring is the flag's help."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    alternatives: ClassVar[Alternatives] = ()
    """Pairs of flag groups that set the same thing, such as `(("train_steps",), ("num_epochs",))`. Then `--train_steps`
    on the command line overrides `num_epochs` in the YAML file, and giving both in the same place is an error."""
    originals: ClassVar[dict[str, type["OriginalFlags"]]] = {}
    """The flags of other projects' scripts, by name. A YAML file with `original_flags: NAME` accepts them too."""
    has_presets: ClassVar[bool] = False
    """Whether `--config` also names the files in `configs/`, and defaults to `configs/default.yaml`."""
    folder: ClassVar[Path]
    """The folder of the file that defines the class. For a recipe's settings, this is the recipe's folder."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls.folder = Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "script").resolve().parent

    @classmethod
    def presets(cls) -> dict[str, Path]:
        return {file.stem: file for file in sorted(cls.folder.glob("configs/*.yaml")) if cls.has_presets}

    def unused(self) -> dict[str, str]:
        """The flags that have no effect given the other settings, each with the reason. Passing one is an error."""
        return {}


class OriginalFlags(Flags):
    """The flags and defaults of another project's script. They are translated to Ladle's flags during parsing."""

    renames: ClassVar[dict[str, str]] = {}
    """From the original's flag to Ladle's, for the flags whose meaning is the same."""

    def translate(self, world_size: int) -> Values:
        """Ladle's settings for the same training. Subclasses add the flags that need more than a new name."""
        values = {new: getattr(self, old) for old, new in self.renames.items()}
        return {name: value for name, value in values.items() if value is not None}


def parse_flags(cls: type[F], argv: Sequence[str], world_size: int = 1) -> F:
    """Parse `argv`, and the YAML file that its `--config` names, into `cls`. Bad input raises a `UserError`."""
    typed = split_command_line(argv)
    file, written = read_config(cls, typed.pop("config", None))
    original = original_of(cls, written.pop(ORIGINAL_KEY, None), file)
    known = cls.model_fields | (original.model_fields if original else {})
    _refuse_unknown(cls, known, typed, "")
    _refuse_unknown(cls, known, written, f"{file}: ")
    _refuse_missing_values(known, typed, argv)
    typed = {name: _from_text(name, known[name], value) for name, value in typed.items()}
    if file:
        with_types = _normalize_keys(read_yaml(file), file)
        written = {
            name: _from_text(name, known[name], value) if isinstance(value, str) else with_types[name]
            for name, value in written.items()
        }

    layers = [written, typed]
    if original:
        planned = str((written | typed).get("plan_ranks"))  # An original's batch size may depend on the ranks.
        ranks = max(1, int(planned)) if planned.isdecimal() else world_size
        layers, typed = _translate(original, written, typed, ranks)
    values = _merge(cls, layers)
    settings = _validate(cls, values)

    unused = {name: why for name, why in settings.unused().items() if values.get(name) is not None}
    for name, why in unused.items():
        if name in typed:
            raise UserError(f"--{name} would have no effect: {why}.")
        changed = name in written and getattr(settings, name) != cls.model_fields[name].get_default()
        if changed and file not in cls.presets().values():
            logger.warning("%s: %s has no effect: %s.", file, name, why)
    return _validate(cls, {k: v for k, v in values.items() if k not in unused}) if unused else settings


def split_command_line(argv: Sequence[str]) -> dict[str, str]:
    """A dict from each flag's name (with underscores) to the text typed for it. A flag with no value gets "True"."""
    if nameless := [word for word in argv if word.startswith("--") and not word.lstrip("-").partition("=")[0]]:
        raise UserError(f'"{nameless[0]}" is not a flag. Write each setting as --name value.')
    found: dict[str, str] = {}

    # fire reports unknown flags only after it has called the function. So it calls this stub, and not the script.
    @fire.decorators.SetParseFn(str)
    def record(*stray: str, **flags: str) -> None:
        if stray:
            raise UserError(f'"{stray[0]}" belongs to no flag. Write --name value, and quote a value with spaces.')
        found.update(flags)

    fire.Fire(record, [*argv, "--", "--separator=\0"])
    return found


def read_config(cls: type[Flags], name: str | None) -> tuple[Path | None, Values]:
    """The file that `--config` names, and its values as they were typed."""
    presets = cls.presets()
    file = presets.get("default") if name is None else presets.get(name, Path(os.path.expanduser(name)))
    if file is None:
        return None, {}
    if not file.exists() or file.is_dir():
        choices = f" The presets are {', '.join(presets)}.{_nearest(str(name), presets)}" if presets else ""
        raise UserError(f'--config "{name}" is neither a preset nor a file.{choices}')
    values = _normalize_keys(read_yaml(file, raw=True), file)
    if STAMP_KEY in values:
        check_stamp(values.pop(STAMP_KEY), file)
    return file, values


def original_of(cls: type[Flags], name: Any, file: Path | None) -> type[OriginalFlags] | None:
    if name is not None and str(name) not in cls.originals:
        raise UserError(f'{file}: {ORIGINAL_KEY} "{name}" is not one of: {", ".join(cls.originals) or "none"}.')
    return cls.originals.get(name)


def kinds_of(field: FieldInfo) -> list[Any]:
    """The types, and the literal values, that a field takes."""

    def flatten(annotation: Any) -> list[Any]:
        origin, args = get_origin(annotation), get_args(annotation)
        if origin in (Union, types.UnionType):
            return [kind for arg in args for kind in flatten(arg)]
        if origin is Literal:
            return list(args)
        if hasattr(annotation, "__metadata__"):
            return flatten(args[0])
        return [origin or annotation]

    return flatten(field.annotation)


def _normalize_keys(document: Any, file: Path) -> Values:
    if document is None:  # An empty file is often a failed copy. Accepting it would silently train with the defaults.
        raise UserError(f"{file}: is empty. For no settings at all, write {{}} in it.")
    if not isinstance(document, dict):
        raise UserError(f"{file}: should hold `name: value` lines, one for each setting.")
    values = {str(key).strip().lower().replace("-", "_"): value for key, value in document.items()}
    if len(values) < len(document):
        raise UserError(f"{file}: gives a setting twice, under two spellings. Keep one.")
    return values


def _from_text(name: str, field: FieldInfo, text: str) -> Any:
    """Convert what pydantic cannot: literal choices in any letter case, None, lists, JSON, and 1e6 as an int."""
    kinds = kinds_of(field)
    for choice in kinds:
        if not isinstance(choice, type) and str(choice).lower() == text.strip().lower():
            return choice
    if type(None) in kinds and text.strip() in ("None", "none", "null", ""):
        return None
    if str in kinds:
        return text
    if dict in kinds or (text.lstrip().startswith("[") and (list in kinds or tuple in kinds)):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise UserError(f"""--{name} takes JSON, such as '{{"key": "value"}}', and got: {text}""") from None
    if list in kinds or tuple in kinds:
        return [part.strip() for part in text.split(",") if part.strip()]
    if int in kinds and float not in kinds and "e" in text.lower():
        try:
            return float(text)  # A count may be written 1e6.
        except ValueError:
            pass
    return text.strip() if {int, float, bool} & set(kinds) else text


def _translate(
    original: type[OriginalFlags], written: Values, typed: Values, world_size: int
) -> tuple[list[Values], Values]:
    """Translate the original script's flags. Returns the layers to merge, and the typed flags that are Ladle's own."""
    old_written, old_typed = (
        {k: v for k, v in layer.items() if k in original.model_fields} for layer in (written, typed)
    )
    new_written, new_typed = (
        {k: v for k, v in layer.items() if k not in original.model_fields} for layer in (written, typed)
    )
    translated = _validate(original, old_written | old_typed).translate(world_size)
    try:
        before = _validate(original, old_written).translate(world_size)
    except UserError:  # The original has flags that must be given, or defaults that do not suit this launch.
        before = translated
    renamed = {original.renames.get(name) for name in old_typed}
    asked = {k: v for k, v in translated.items() if k in renamed or k not in before or before[k] != v}
    for name in renamed & new_typed.keys():
        old = next(old for old, new in original.renames.items() if new == name)
        raise UserError(f"--{old} and --{name} are two names for one setting. Give one of them.")
    return [translated, new_written, asked, new_typed], new_typed


def _merge(cls: type[Flags], layers: list[Values]) -> Values:
    values: Values = {}
    for layer in layers:
        for ways in cls.alternatives:
            used = [[name for name in way if layer.get(name) is not None] for way in ways]
            if all(used):
                raise UserError(f"--{used[0][0]} and --{used[1][0]} exclude each other. Give one of them.")
            for name in ways[1] if used[0] else ways[0] if used[1] else ():
                values.pop(name, None)
                if type(None) in kinds_of(cls.model_fields[name]):
                    values[name] = None
        values |= layer
    return values


def _validate(cls: type[F], values: Values) -> F:
    try:
        return cls(**values)
    except pydantic.ValidationError as faults:
        fault = faults.errors()[0]
    cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
    if not fault["loc"]:
        raise UserError(f"{cause}.")
    name = str(fault["loc"][0])
    if fault["type"] == "missing":
        raise UserError(f"--{name} is needed. {cls.model_fields[name].description or ''}".strip())
    kinds = kinds_of(cls.model_fields[name]) if name in cls.model_fields else []
    value = "" if pydantic.SecretStr in kinds else f' "{values.get(name)}"'
    hint = _nearest(str(values.get(name)), [kind for kind in kinds if isinstance(kind, str)])
    raise UserError(f"--{name}{value}: {cause[0].lower()}{cause[1:]}.{hint}")


def _refuse_unknown(cls: type[Flags], known: dict[str, FieldInfo], given: Values, where: str) -> None:
    dashes = "" if where else "--"
    for name in [name for name in given if name not in known]:
        owners = [preset for preset, original in cls.originals.items() if name in original.model_fields]
        hint = _nearest(name, [*known, "config"], dashes) or " --help lists them."
        if owners:
            hint += f" With --config {owners[0]}, it is taken as that script takes it."
        raise UserError(f"{where}{dashes}{name} is not a setting of this script.{hint}")


def _refuse_missing_values(known: dict[str, FieldInfo], typed: Values, argv: Sequence[str]) -> None:
    for word, following in zip(argv, [*argv[1:], "--"], strict=False):
        name = word.lstrip("-").replace("-", "_")
        bare = word.startswith("-") and typed.get(name) == "True" and following != "True"
        if bare and bool not in kinds_of(known[name]):
            raise UserError(f"--{name} needs a value. One that starts with a dash is written --{name}=VALUE.")


def _nearest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
