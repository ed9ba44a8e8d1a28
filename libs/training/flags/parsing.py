"""Turn a command line and a YAML file into validated settings.

There are three layers of values: the command line overrides the YAML file, and the file overrides the defaults. A
recipe's defaults are in its configs/default.yaml, and in its settings class for the flags that this file omits.

Every value is read as the text that was typed, and only the flag's declared type decides what that text means. So
`false` is a boolean and `1e-5` is a number, but a folder called `007` or `a,b` keeps its name.
"""

import json
import logging
import os
import re
import sys
import types
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo

from libs.arguments import path_fault, split_flags, suggest
from libs.data.files.text_files import read_yaml
from libs.errors import UserError
from libs.training import migrate
from libs.training.run.file import STAMP_KEY, check_stamp, read_run_file

logger = logging.getLogger(__name__)

Values = dict[str, Any]
Alternatives = tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]
F = TypeVar("F", bound="Flags")

_ORIGINAL_KEY, _INHERIT_KEY = "original_flags", "presets_inherit"
_MAY_BE_EMPTY = ("prompt", "system", "fsdp", "ignore_keys", "wandb_project", "wandb_run_name", "run_name")
_WRITTEN_PATH = re.compile(r"output(_path)?|keep_best|\w+_dir")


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
    """Whether `--config` also names the files in `configs/`, and `configs/default.yaml` holds the defaults."""
    never_used: ClassVar[dict[str, str]] = {}
    """Like `unused`, for inherited flags that have no effect whatever the settings. `--help` leaves them out."""
    folder: ClassVar[Path]
    """The folder of the file that defines the class. For a recipe's settings, this is the recipe's folder."""

    def __init__(self, /, **values: Any) -> None:
        """The settings that the same flags give on the command line."""
        cls = type(self)
        merged = _merge(cls, [*read_config(cls, None).layers({}, 1)[0], values])
        super().__init__(**merged)
        if idle := (self.unused() | cls.never_used).keys() & merged.keys() - values.keys():
            super().__init__(**{name: value for name, value in merged.items() if name not in idle})

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _check_path(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        name = str(info.field_name)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        is_name = isinstance(value, str) and _needs_text(name, cls.model_fields[name])
        if is_name and (fault := path_fault(value, is_written=bool(_WRITTEN_PATH.fullmatch(name)))):
            raise ValueError(fault)
        return value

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


class Config(NamedTuple):
    """What a YAML file sets, together with the defaults that it does not override."""

    file: Path | None
    values: Values
    named: Values
    """Only the file's own values."""
    original: type[OriginalFlags] | None

    def layers(self, typed: Values, world_size: int) -> tuple[list[Values], Values]:
        """The layers to merge, with an original script's flags translated, and the typed flags that are Ladle's own."""
        if self.original is None:
            return [self.values, typed], typed
        planned = str((self.values | typed).get("plan_ranks"))  # An original's batch size may depend on the ranks.
        ranks = max(1, int(planned)) if planned.isdecimal() else world_size
        return _translate(self.original, self.values, typed, ranks)


def parse_flags(cls: type[F], argv: Sequence[str], world_size: int = 1) -> F:
    """Parse `argv`, and the YAML file that its `--config` names, into `cls`. Bad input raises a `UserError`."""
    words = split_flags(argv)
    name = (words.pop("config") or "") if "config" in words else None
    config = read_config(cls, name, words.get("output_dir"))
    layers, typed = config.layers(_read_typed(cls, config.original, words), world_size)
    for layer in layers if config.original else [typed]:
        _refuse_both_ways(cls, layer)
    values, is_preset = _merge(cls, layers), config.file in cls.presets().values()
    # A preset's values are defaults, so a run that began before its preset had a flag goes on without that flag.
    newer = migrate.FORMER_DEFAULTS.keys() & values.keys() - typed.keys() if is_preset else set()
    if newer:
        earlier = _validate(cls, {k: v for k, v in values.items() if k not in newer})
        values |= earlier.model_dump(include=newer & earlier.model_fields_set)
    settings = _validate(cls, values)

    unused = {name: why for name, why in (settings.unused() | cls.never_used).items() if values.get(name) is not None}
    for name, why in unused.items():
        if name in typed:
            raise UserError(f"--{name} would have no effect: {why}.")
        changed = name in config.named and getattr(settings, name) != cls.model_fields[name].get_default()
        if changed and not is_preset:
            logger.warning("%s: %s has no effect: %s.", config.file, name, why)
    settings = _validate(cls, {k: v for k, v in values.items() if k not in unused}) if unused else settings
    settings.model_fields_set.difference_update(newer)  # Under Slurm, the run's folder is found only later.
    return settings


def read_config(cls: type[Flags], name: str | None, output_dir: str | None = None) -> Config:
    """The file that `--config` names, over the recipe's defaults. With no name, only those defaults."""
    presets = cls.presets()
    defaults, marks = _read_file(cls, presets["default"]) if "default" in presets else (Config(None, {}, {}, None), {})
    if name is None:
        return defaults
    file = presets.get(name, Path(os.path.expanduser(name)))
    if not file.exists() or file.is_dir():
        choices = f" The presets are {', '.join(presets)}.{suggest(name, presets)}" if presets else ""
        raise UserError(f'--config "{name}" is neither a preset nor a file.{choices}')
    own, own_marks = _read_file(cls, file, defaults.original)
    is_whole = (
        STAMP_KEY in own_marks  # A run.yaml.
        or own.original is not defaults.original  # Another project's script has its own defaults.
        # Recipes that were copied before `presets_inherit` existed have presets that set all they need.
        or (file.parent.resolve() == cls.folder / "configs" and not marks.get(_INHERIT_KEY))
        or _began_without_defaults(output_dir or own.values.get("output_dir"))
    )
    if is_whole:
        return own if _ORIGINAL_KEY in own_marks else own._replace(original=None)
    return own._replace(values=_merge(cls, [defaults.values, own.values]))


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


def _read_file(cls: type[Flags], file: Path, original: type[OriginalFlags] | None = None) -> tuple[Config, Values]:
    """One YAML file's settings, and its keys that are no settings. `original` applies unless the file names one."""
    texts, with_types = (_normalize_keys(read_yaml(file, raw=raw), file) for raw in (True, False))
    marks = {key: with_types[key] for key in (STAMP_KEY, _ORIGINAL_KEY, _INHERIT_KEY) if key in texts}
    if STAMP_KEY in marks:
        check_stamp(marks[STAMP_KEY], file)
    if (name := marks.get(_ORIGINAL_KEY)) is not None and not (original := cls.originals.get(str(name))):
        raise UserError(f'{file}: {_ORIGINAL_KEY} "{name}" is not one of: {", ".join(cls.originals) or "none"}.')
    values = {}
    for name, text in texts.items():
        if name not in marks:
            field = _field(cls, original, name, f"{file}: ")
            values[name] = _from_text(name, field, text) if isinstance(text, str) else with_types[name]
    if STAMP_KEY not in marks:
        _refuse_both_ways(cls, values)
    return Config(file, values, values, original), marks


def _read_typed(cls: type[Flags], original: type[OriginalFlags] | None, words: dict[str, str | None]) -> Values:
    values, known = {}, cls.model_fields | (original.model_fields if original else {})
    for name, text in words.items():
        if text is None and name not in known and name.removeprefix("no") in known:  # --noshuffle
            name, text = name.removeprefix("no"), "false"
        field = _field(cls, original, name, "--")
        if text is None and bool not in kinds_of(field):
            raise UserError(f"--{name} needs a value.")
        values[name] = True if text is None else _from_text(name, field, text)
    return values


def _field(cls: type[Flags], original: type[OriginalFlags] | None, name: str, where: str) -> FieldInfo:
    known = cls.model_fields | (original.model_fields if original else {})
    if name in known:
        return known[name]
    hint = suggest(name, [*known, "config"], "--" if where == "--" else "") or " --help lists them."
    if owners := [preset for preset, flags in cls.originals.items() if name in flags.model_fields]:
        hint += f" With --config {owners[0]}, it is taken as that script takes it."
    raise UserError(f"{where}{name} is not a setting of this script.{hint}")


def _began_without_defaults(output_dir: Any) -> bool:
    with suppress(UserError, OSError):  # `Run` explains what is wrong with such a folder.
        return bool(output_dir) and migrate.file_replaced_defaults(read_run_file(Path(str(output_dir)))[1])
    return False


def _needs_text(name: str, field: FieldInfo) -> bool:
    """Whether the flag names something, such as a path or a model. Then an empty value must not mean its default."""
    kinds = kinds_of(field)
    return (str in kinds or list in kinds) and dict not in kinds and field.default != "" and name not in _MAY_BE_EMPTY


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
    if not text.strip() and _needs_text(name, field):
        return text  # `Flags` refuses it.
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
        with suppress(ValueError):
            return float(text)  # A count may be written 1e6.
    return text.strip() if {int, float, bool} & set(kinds) else text


def _translate(
    original: type[OriginalFlags], written: Values, typed: Values, world_size: int
) -> tuple[list[Values], Values]:
    """Translate the original script's flags. Returns the layers to merge, and the typed flags that are Ladle's own."""

    def split(layer: Values) -> tuple[Values, Values]:
        old = {name: value for name, value in layer.items() if name in original.model_fields}
        return old, {name: value for name, value in layer.items() if name not in old}

    (old_written, new_written), (old_typed, new_typed) = split(written), split(typed)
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
    """A later layer overrides an earlier one, and clears the other way of setting the same thing."""
    values: Values = {}
    for layer in layers:
        for ways in cls.alternatives:
            for used, other in (ways, ways[::-1]):
                for name in other if _given(layer, used) and not _given(layer, other) else ():
                    values.pop(name, None)
                    if type(None) in kinds_of(cls.model_fields[name]):
                        values[name] = None
        # A default such as max_val_set_size only limits the default of val_set_size.
        values = {name: value for name, value in values.items() if name.removeprefix("max_") not in layer} | layer
    return values


def _refuse_both_ways(cls: type[Flags], layer: Values) -> None:
    for one, other in cls.alternatives:
        if (first := _given(layer, one)) and (second := _given(layer, other)):
            raise UserError(f"--{first} and --{second} exclude each other. Give one of them.")


def _given(layer: Values, names: Iterable[str]) -> str | None:
    return next((name for name in names if layer.get(name) is not None), None)


def _validate(cls: type[F], values: Values) -> F:
    settings = cls.__new__(cls)
    try:
        pydantic.BaseModel.__init__(settings, **values)  # Not `cls(...)`, which would add the defaults a second time.
        return settings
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
    hint = suggest(str(values.get(name)), [kind for kind in kinds if isinstance(kind, str)])
    raise UserError(f"--{name}{value}: {cause[0].lower()}{cause[1:]}.{hint}")
