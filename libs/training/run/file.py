"""run.yaml: a run's settings, and its "stamp": the library versions, device and data that it ran with."""

import functools
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from libs.data.files.atomic import write_atomically
from libs.data.files.text_files import read_yaml
from libs.errors import check_format_version
from libs.training import migrate

RUN_FILE = "run.yaml"
STAMP_KEY = "ladle"
"""The stamp is stored under this key. Every other key of run.yaml is a setting."""
RUNNING = "running"
"""The stamp's `status` from the start of training until the run records why it ended."""

_FORMAT_VERSION = 1
_PACKAGES = ("ladle", "torch", "triton", "transformers", "peft", "deepspeed")


def write_run_file(folder: Path, settings: dict[str, Any], stamp: dict[str, Any]) -> None:
    document = settings | {STAMP_KEY: {"format_version": _FORMAT_VERSION, **stamp, "versions": library_versions()}}
    write_atomically(folder / RUN_FILE, yaml.safe_dump(document, sort_keys=False, allow_unicode=True))


def read_run_file(folder: Path, upgrade: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings and the stamp in the run.yaml of the run in `folder`."""
    file = Path(os.path.expanduser(folder), RUN_FILE)
    settings = read_yaml(file, dumped=True)
    stamp = settings.pop(STAMP_KEY, None) if isinstance(settings, dict) else None
    check_stamp(stamp, file)
    return migrate.settings(settings) if upgrade else settings, migrate.stamp(stamp or {}, settings)


def check_stamp(stamp: Any, file: Path) -> None:
    check_format_version(stamp.get("format_version") if isinstance(stamp, dict) else None, _FORMAT_VERSION, file)


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
