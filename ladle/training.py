"""`ladle.train`: turns Python values into the flags and files of `ladle run`, and runs that command."""

import hashlib
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import cloudpickle
import yaml

from ladle.child import run_child
from libs.errors import UserError

_DATA_FLAGS = ("_path", "_dataset")
_OBJECTS = "ladle_objects"
"""The module from which the child imports the caller's functions. A run records this name, so it never changes."""
_LOADER = """import pickle, sys
with open(__file__.removesuffix(".py") + ".pickle", "rb") as _file:
    sys.path += pickle.load(_file)
    globals().update(pickle.load(_file))
"""


@dataclass(frozen=True)
class Run:
    folder: Path
    finished: bool
    """False after `stop_after_steps`, `stop_after_minutes` or `dry_run`."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of metrics.jsonl."""

    def __fspath__(self) -> str:
        return str(self.folder)


def train(recipe: str | os.PathLike[str], *, nproc: int = 1, **flags: Any) -> Run:
    """Do what `ladle run RECIPE --flag value ...` does. Calling it again continues the run, or returns it if finished.

    `recipe` is a name or a folder. Data may be a path, a list of dicts, a `datasets.Dataset` or a DataFrame. A reward
    may be any function; the run gets a copy of it. A mistake in the flags or the data raises a `ladle.UserError`.
    Ctrl-C saves a checkpoint, and then raises `KeyboardInterrupt`.
    """
    with tempfile.TemporaryDirectory(prefix="ladle-") as name:
        arguments = _Arguments(Path(name), flags.get("columns") or {})
        words = [f"--{flag}={arguments.text(flag, value)}" for flag, value in flags.items()]
        arguments.write_objects()
        facts = run_child([os.fspath(recipe), f"--nproc={nproc}", *words], Path(name))
    # A script that only plans or evaluates has no folder of its own.
    folder = Path(facts.get("folder") or flags.get("output_dir") or "").expanduser().absolute()
    lines = (folder / "metrics.jsonl").read_bytes().splitlines() if (folder / "metrics.jsonl").exists() else []
    if finished := (folder / "finished").exists():
        _require_same_rows(folder, arguments.row_files)
    return Run(folder, finished, list(map(json.loads, lines)))


def _require_same_rows(folder: Path, row_files: dict[str, Path]) -> None:
    """A finished run exits before it reads any data, so it would pass for the result of new rows."""
    stored = yaml.safe_load((folder / "run.yaml").read_bytes())
    for flag, file in row_files.items():
        # The name of the file's folder is a hash of the rows. The cache itself may have moved.
        if flag in stored and file.parent.name not in str(stored[flag]):
            raise UserError(
                f"{folder} is finished, and its {flag} was {stored[flag]}, not these rows. For a new run, name "
                "another output_dir."
            )


class _Arguments:
    def __init__(self, scratch: Path, columns: Any) -> None:
        self._scratch = scratch
        self.row_files: dict[str, Path] = {}
        self._objects: dict[str, Callable[..., Any]] = {}
        self._image_keys = _image_keys(columns if isinstance(columns, Mapping) else self.text("columns", columns))

    def text(self, flag: str, value: Any) -> str:
        """What one would type for `value`."""
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if hasattr(value, "save_pretrained"):
            raise UserError(f"{flag} is a {type(value).__name__}. Give its Hub name, or save it and give the folder.")
        if callable(value):
            return self._name_object(value)
        if isinstance(value, Mapping):
            if flag.endswith(_DATA_FLAGS):
                raise UserError(f"{flag} is a {type(value).__name__}. Give a list of rows, a DataFrame or one Dataset.")
            return _to_json(value, flag)
        if hasattr(value, "notna") and hasattr(value, "columns"):  # A DataFrame, in which NaN means an empty cell.
            value = value.astype(object).where(value.notna(), None).to_dict("records")
        if not isinstance(value, Iterable):
            return str(value).removeprefix("torch.")  # As in torch.float32.
        if getattr(value, "ndim", None) == 0:
            return str(value.item())  # type: ignore[attr-defined]
        # A set has another order in each process, and a run refuses to continue with other flags.
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
        if any(isinstance(item, Iterable) and not isinstance(item, str) for item in items):
            self.row_files[flag] = self._store_rows(flag, items)
            return str(self.row_files[flag])
        if not items and flag.endswith(_DATA_FLAGS):
            raise UserError(f"{flag} has no rows.")
        return ",".join(self.text(flag, item) for item in items) or "[]"

    def _store_rows(self, flag: str, rows: list[Any]) -> Path:
        """The file is named by its content and kept in the cache, so that the run's other scripts can read it too."""
        from libs.data.files.cache import cache_entry

        draft, digest = self._scratch / f"{flag}.jsonl", hashlib.sha256()
        with draft.open("wb") as file:
            for index, row in enumerate(rows):
                if not isinstance(row, Mapping):
                    raise UserError(f"{flag}[{index}] is a {type(row).__name__}. Each row must be a dict.")
                row = _with_absolute_images(row, self._image_keys)
                file.write(line := f"{_to_json(row, f'{flag}[{index}]')}\n".encode())
                digest.update(line)
        return cache_entry("rows", [flag, digest.hexdigest()], lambda folder: shutil.move(draft, folder)) / draft.name

    def _name_object(self, function: Callable[..., Any]) -> str:
        name = _unwrap(function).__name__
        if name == "<lambda>" or name in self._objects:
            name = f"{name.strip('<>')}_{len(self._objects) + 1}"
        self._objects[name] = function
        return f"{_OBJECTS}:{name}"

    def write_objects(self) -> None:
        """The module's text holds the functions' source, so that a run that continues can say if that has changed."""
        sources = []
        with ExitStack() as restore:
            for inner in map(_unwrap, self._objects.values()):
                with suppress(OSError, TypeError):
                    sources.append(inspect.getsource(inner))
                # A function is pickled as its name, unless its module is the notebook, or cannot be imported by name.
                module, known = inspect.getmodule(inner), cloudpickle.list_registry_pickle_by_value()
                if module and module.__name__ not in known and not _is_importable(module.__name__.partition(".")[0]):
                    cloudpickle.register_pickle_by_value(module)
                    restore.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                pickled = cloudpickle.dumps(sys.path) + cloudpickle.dumps(self._objects)
            except Exception as error:  # An object's own code may take part.
                raise UserError(
                    f"{', '.join(self._objects)} cannot be copied to the training process: {error}. Create any "
                    "connection, lock or open file inside the function."
                ) from None
        (self._scratch / f"{_OBJECTS}.pickle").write_bytes(pickled)
        (self._scratch / f"{_OBJECTS}.py").write_text(f"{_LOADER}# {sources!a}\n")


def _unwrap(function: Any) -> Any:
    """The function of a partial, or the class of an object that can be called."""
    inner = function.func if isinstance(function, partial) else function
    return inner if hasattr(inner, "__name__") else type(inner)


def _is_importable(package: str) -> bool:
    return package == "libs" or PathFinder.find_spec(package) is not None  # An editable install has its own finder.


def _image_keys(columns: str | Mapping[str, str]) -> set[str]:
    if isinstance(columns, str):
        columns = dict(re.findall(r'(\w+)"?\s*[=:]\s*"?([^,"]+)', columns))  # Pairs, or a JSON object.
    return {"image", "images", *(str(key).strip() for name, key in columns.items() if name in ("image", "images"))}


def _with_absolute_images(item: Mapping[str, Any], image_keys: set[str]) -> dict[str, Any]:
    """`item` is a row, a message or a content part. Other objects, such as a call's arguments, stay as they are.

    The rows' file goes into the cache, where an image's relative path would lead nowhere.
    """
    is_image, changed = str(item.get("type")) in ("image", "image_url", "input_image"), dict(item)
    for key, value in item.items():
        if key in image_keys or (is_image and key in ("image_url", "source", "url", "path", "value")):
            changed[key] = _absolute(value)
        elif _is_list(value) and all(isinstance(each, Mapping) for each in value):
            changed[key] = [_with_absolute_images(each, image_keys) for each in value]
    return changed


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1  # A DataFrame holds lists as arrays.


def _absolute(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _absolute(each) for key, each in value.items()}
    if _is_list(value):
        return list(map(_absolute, value))
    return os.path.abspath(value) if isinstance(value, str | os.PathLike) and os.path.isfile(value) else value


def _to_json(value: Mapping[str, Any], where: str) -> str:
    def plain(item: Any) -> Any:
        for method in ("tolist", "isoformat", "__fspath__"):  # Arrays and tensors, dates, paths.
            if hasattr(item, method):
                return getattr(item, method)()
        if isinstance(item, bytes) or hasattr(item, "getbands"):  # An image file's content, or a PIL image.
            from libs.data.images.files import as_url, file_of

            return as_url(item if isinstance(item, bytes) else file_of(item))
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        return json.dumps(dict(value), default=plain)
    except (TypeError, ValueError) as error:
        raise UserError(f"{where} cannot be written as JSON: {error}.") from None
