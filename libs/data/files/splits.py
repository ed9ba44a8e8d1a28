"""Recognises the train, validation and test splits among a folder's files, by their names and their subfolders."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from libs.data.files.opening import FORM_OF_SUFFIX, data_suffix, without_compression
from libs.errors import UserError, printable

SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "devel", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
_HELD_OUT = ("validation", "test")
_DATA_SUFFIXES = {*FORM_OF_SUFFIX, "", ".txt", ".raw", ".tokens", ".bin", ".npy"}
_DATA_SUFFIXES |= {f".{word}" for word in SPLIT_OF_WORD}  # As in corpus.dev.
# The words of a name: "myTrain_v2.jsonl" has my, Train, v and jsonl.
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\x00-\x7f]+")


def split_named_by(name: str) -> str | None:
    """The split that one file or folder name mentions: "validation" for fineweb_val_000.bin."""
    splits = {SPLIT_OF_WORD.get(word) for word in _words(name)}
    # A name with two of them, such as train_eval.jsonl, is safer held out than trained on.
    return next((split for split in ("test", "validation", "train") if split in splits), None)


def choose_split(files: Sequence[Path], root: Path, name: str, wanted: str, *, exact: bool) -> list[Path]:
    """The files of the split `wanted`, or all of `files` if they are not divided into splits.

    `files` were found in the folder `root` for the path that the user typed, `name`. With `exact`, the user named the
    split, so it must exist. Without it, "test" stands in for a missing "validation".
    """
    parts = {file: Path(os.path.relpath(file, root)).parts for file in files}
    saved = _saved_splits(root)
    if saved:  # With a split named exactly "train", one named "train_unfiltered" is not part of it.
        named = {split: split if wanted in saved else split_named_by(split) or split for split in saved}
        splits = {file: named.get(parts[file][0]) for file in files}
    else:
        splits = _splits_by_name(parts, exact)
    found = set(splits.values())
    choices = [wanted] if exact or wanted == "train" else [wanted, "test"]
    if chosen := next((split for split in choices if split in found), None):
        return [file for file in files if splits[file] == chosen]
    if exact or len(saved) > 1:
        has = ", ".join(saved or sorted(filter(None, found))) or "none"
        raise UserError(
            f"{name}: has no {wanted} split (splits found: {printable(has)}). "
            f"Write {name}@SPLIT to read one split, or {name}@all to read every file."
        )
    return list(files)


def _splits_by_name(parts: dict[Path, tuple[str, ...]], exact: bool) -> dict[Path, str | None]:
    """Each file's split, or None if it belongs to none. `parts` has each file's subfolders and name."""
    files = list(parts)
    splits = {file: _split_of(parts[file]) for file in files}
    found = set(splits.values())
    if found <= {*_HELD_OUT} and not exact:  # The user has pointed at held-out files alone, and so wants them all.
        return dict.fromkeys(files)
    mostly_named = 2 * sum(map(bool, splits.values())) >= len(files)
    if mostly_named and (exact or ("train" in found and found & {*_HELD_OUT})):
        return splits

    # Most names say nothing about splits, as in a folder of books or source code, where "test" may be just a word. So
    # a data file is held out only if it is named like test.jsonl, or like alpaca_test.json beside alpaca.json.
    others = {_without_split(parts[file]) for file in files if splits[file] not in _HELD_OUT}
    held_out = {
        file: splits[file]
        for file in files
        if splits[file] in _HELD_OUT
        and data_suffix(file) in _DATA_SUFFIXES
        and (_without_split(parts[file]) in others or _is_only_a_split(parts[file]))
    }
    if not held_out and not exact:
        return dict.fromkeys(files)
    return {file: held_out.get(file, "train") for file in files}


def _saved_splits(root: Path) -> list[str]:
    """The splits of a `DatasetDict` that was written with `save_to_disk`. They may have any names."""
    try:
        return [str(split) for split in json.loads((root / "dataset_dict.json").read_bytes())["splits"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _split_of(parts: Sequence[str]) -> str | None:
    """A name that is only a split wins, as in train/test_cases.jsonl. Otherwise the innermost mention does."""
    plain = [part for part in parts if _is_only_a_split([part])]
    return next(filter(None, map(split_named_by, reversed(plain or parts))), None)


def _is_only_a_split(parts: Sequence[str]) -> bool:
    """Whether one of the names is a split and a shard number at most, such as test, val_003.bin or dev-0-of-2.csv."""
    return any(split_named_by(part) and not _without_split([part]) for part in parts)


def _without_split(parts: Sequence[str]) -> tuple[str, ...]:
    """The words of a path other than its suffix and its split."""
    words = [word for part in parts for word in _words(Path(without_compression(part)).stem)]
    return tuple(word for word in words if word not in SPLIT_OF_WORD and word not in ("of", "set", "split"))


def _words(name: str) -> list[str]:
    words = [word.lower() for word in _WORDS.findall(name)]
    return [bare if (bare := word.removesuffix("set")) in SPLIT_OF_WORD else word for word in words]
