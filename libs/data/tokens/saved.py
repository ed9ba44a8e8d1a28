"""The tokenizer/ folder of a run or of prepared data: its manifest, its checksums, and who may replace it."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from libs.data.files.atomic import drafting, make_folder
from libs.data.files.folders import is_run_folder
from libs.data.files.opening import reading
from libs.data.files.text_files import read_json
from libs.data.tokens.checksums import digest_of, digest_of_json
from libs.errors import UserError, check_format_version, printable

SAVED_FOLDER = "tokenizer"
MANIFEST = "ladle_tokenizer.json"

_FORMAT_VERSION = 1
_KEYS_BEFORE_CHECKSUMS = {"version", "name", "kind", "pattern", "special_tokens"}
# Once a folder has one of these, its tokenizer belongs to them.
_USERS_OF_A_TOKENIZER = ("checkpoints/step-*", "finished", "train.bin")


def find_manifest(folder: str | Path) -> Path | None:
    """The manifest in `folder/tokenizer/`, or in `folder` itself."""
    paths = [Path(folder, SAVED_FOLDER, MANIFEST), Path(folder, MANIFEST)]
    return next((path for path in paths if path.is_file()), None)


def read_manifest(path: Path) -> dict[str, Any]:
    """The manifest, after verifying it and the files that it lists. Older manifests have no checksums."""
    manifest = read_json(path)
    check_format_version(manifest.get("version") if isinstance(manifest, dict) else None, _FORMAT_VERSION, path)
    if manifest.keys() <= _KEYS_BEFORE_CHECKSUMS:
        return manifest
    stored = manifest.get("checksums")
    for name in [MANIFEST, *stored] if isinstance(stored, dict) else [MANIFEST]:
        file = path.parent / name
        if not file.is_file():
            raise UserError(f"{printable(str(file))}: is missing. Copy the tokenizer's folder again.")
        with reading(file):
            found = _manifest_checksum(manifest) if name == MANIFEST else digest_of([file.read_bytes()])
        if not isinstance(stored, dict) or found != stored.get(name):
            raise UserError(
                f"{file}: is damaged or was edited: it does not match its checksum. Copy the folder again. To use an "
                f"edited transformers tokenizer, copy it without {MANIFEST} and pass the copy as --tokenizer."
            )
    return manifest


def write_saved(folder: Path, write_files: Callable[[Path], dict[str, Any]]) -> None:
    """Creates `folder/tokenizer/` whole or not at all. `write_files` fills a folder and returns the manifest's fields.

    The caller has checked that the target is absent, empty, or `left_by_this_run`.
    """
    target = folder / SAVED_FOLDER
    make_folder(folder)
    with drafting(target) as draft:
        draft.mkdir()
        manifest = {"version": _FORMAT_VERSION, **write_files(draft)}
        manifest |= {"run": _run_id(folder)} if is_run_folder(folder) else {}
        files = sorted(file for file in draft.rglob("*") if file.is_file())
        manifest["checksums"] = {file.relative_to(draft).as_posix(): digest_of([file.read_bytes()]) for file in files}
        manifest["checksums"][MANIFEST] = _manifest_checksum(manifest)
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
        if left_by_this_run(folder):
            shutil.rmtree(target)


def left_by_this_run(folder: Path) -> bool:
    """Whether `folder/tokenizer/` is unchanged since a run in this very folder saved it, and nothing depends on it yet.

    That is the state after a first attempt that failed before its first checkpoint. The next attempt may replace it.
    """
    target = folder / SAVED_FOLDER
    if target.is_symlink() or any(any(folder.glob(pattern)) for pattern in _USERS_OF_A_TOKENIZER):
        return False
    try:
        manifest = read_manifest(target / MANIFEST)
    except UserError:
        return False
    present = {file.relative_to(target).as_posix() for file in target.rglob("*") if not file.is_dir()}
    return is_run_folder(folder) and manifest.get("run") == _run_id(folder) and present == set(manifest["checksums"])


def _run_id(folder: Path) -> str:
    """A digest of the folder's path, so that a tokenizer that the user copied from another run is not this run's."""
    return digest_of([os.fsencode(folder.resolve())])


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    listed = manifest.get("checksums")
    others = {name: value for name, value in listed.items() if name != MANIFEST} if isinstance(listed, dict) else None
    return digest_of_json(manifest | {"checksums": others})
