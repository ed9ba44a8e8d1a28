"""Lists the data files of a folder or a glob, leaving out files that are not data."""

import fnmatch
import functools
import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from libs.data.files.cache import cache_dir
from libs.data.files.opening import reading
from libs.data.files.remote import RemoteFile, as_path

# Files that download tools, editors and data set cards leave beside the data.
_NOT_DATA = re.compile(
    r"[._].*|~\$.*|.*(~|\.(lock|partial|bak|swp))|(readme|license|licence)(\..*)?|thumbs\.db|desktop\.ini"
    r"|dataset_infos?\.json",
    re.IGNORECASE,
)
# What a run writes into its folder. These names matter when the run's folder is also the data folder.
_WRITTEN_BY_RUNS = (
    *("run.yaml", "metrics.jsonl", "finished", "sample.txt", "result.json", "report.html", "*.safetensors*"),
    *("checkpoints", "tokenizer", "tensorboard", "wandb", "profile", "best", "gpt.json", "model.pt", "*config.json"),
    *("tokenizer.*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "*.jinja"),
    *("adapter_origin.json", "expert_cfg.json"),
)


def is_run_folder(folder: str | Path) -> bool:
    """Whether a training run writes into `folder`. Before its first step, a run has only an empty metrics.jsonl."""
    try:
        if os.path.isfile(run_file := Path(folder, "run.yaml")):
            return b"\nladle:" in b"\n" + run_file.read_bytes()
        return Path(folder, "metrics.jsonl").stat().st_size == 0
    except OSError:
        return False


def list_files(path: str) -> tuple[Path, list[Path], list[Path]]:
    """Searches a folder or a glob. Returns the folder that it starts in, the files, and the skipped folders of Ladle's.

    The files are in natural order, with shard_2 before shard_10.
    """
    if isinstance(remote := as_path(path), RemoteFile):
        return _list_remote(remote)
    if os.path.isdir(path):
        root, matches = Path(path), [path]
    else:
        fixed = re.split(r"[*?[]", path, maxsplit=1)[0]
        root, matches = Path(os.path.dirname(fixed)), glob.glob(path, recursive=True)
    is_run, shards_in = functools.cache(is_run_folder), functools.cache(_saved_shards)
    files: set[Path] = set()
    skipped: list[Path] = []
    for match in map(Path, matches):
        if match.is_file():
            files.add(match)
        elif match != root and _is_ladles(match):
            skipped.append(match)
        elif match.is_dir():
            files.update(_walk(match, skipped, {os.path.realpath(match)}))

    def is_data(file: Path) -> bool:
        shards = shards_in(file.parent)
        is_metadata = file.name == "dataset_dict.json" or (shards is not None and file.name not in shards)
        return not is_metadata and not _written_by_a_run(file, root, is_run)

    return root, sorted(filter(is_data, files), key=_natural_order), sorted(set(skipped))


def identity(file: Path) -> object:
    """A value that is equal for two paths if they lead to the same file, through symbolic or hard links."""
    try:
        status = file.stat()
    except OSError:  # A broken link. The reader reports it.
        return file
    # Some network file systems make up inode numbers, so they are trusted only for hard links.
    return (status.st_dev, status.st_ino) if status.st_nlink > 1 and status.st_ino else os.path.realpath(file)


def _list_remote(place: RemoteFile) -> tuple[Any, list[Any], list[Any]]:
    """`list_files` from one listing, in which the files of runs and of prepare.py are told by their names alone."""
    fixed, *pattern = re.split(r"[*?[]", place.url, maxsplit=1)
    root, found = RemoteFile(fixed.rpartition("/")[0]) if pattern else place, place.find()
    marked = (re.fullmatch(r"(.*?)(/run\.yaml|(/tokenizer)?/ladle_tokenizer\.json)", file.url) for file in found)
    skipped = tuple({f"{match[1]}/" for match in marked if match} - {f"{root}/"})
    shards_in = functools.cache(_saved_shards)

    def is_data(file: Any) -> bool:
        *folders, name = file.url.removeprefix(f"{root}/").split("/")
        shards = shards_in(file.parent) if file.parent / "state.json" in listed else None
        is_metadata = _NOT_DATA.fullmatch(name) or name == "dataset_dict.json" or name not in (shards or [name])
        is_hidden = any(folder.startswith((".", "__")) or folder == "tokenizer" for folder in folders)
        return not (is_metadata or is_hidden or file.url.startswith(skipped))

    listed = set(found)
    files: list[Any] = list(filter(is_data, found))
    return root, sorted(files, key=_natural_order), sorted(skipped)


def _walk(folder: Path, skipped: list[Path], above: set[str]) -> Iterator[Path]:
    """`above` has the real paths of the folders being walked, so that a link back to one of them is not followed."""
    with reading(folder):
        entries = list(os.scandir(folder))
    for entry in entries:
        path = folder / entry.name
        if not os.path.isdir(entry):
            if not _NOT_DATA.fullmatch(entry.name):
                yield path
        elif entry.name.startswith((".", "__")) or entry.name == "lost+found":
            continue
        elif _is_ladles(path):
            skipped.append(path)
        elif (real := os.path.realpath(path)) not in above:
            yield from _walk(path, skipped, above | {real})


def _is_ladles(folder: Path) -> bool:
    """Whether `folder` is a run's folder, a saved tokenizer, the output of prepare.py, or Ladle's cache."""
    manifests = (folder / "ladle_tokenizer.json", folder / "tokenizer" / "ladle_tokenizer.json")
    is_cache = os.path.realpath(folder) == os.path.realpath(cache_dir())
    return is_cache or is_run_folder(folder) or any(map(os.path.isfile, manifests))


def _written_by_a_run(file: Path, root: Path, is_run: Callable[[Path], bool]) -> bool:
    inside = file
    for folder in file.parents:
        if is_run(folder) and any(fnmatch.fnmatchcase(inside.name, pattern) for pattern in _WRITTEN_BY_RUNS):
            return True
        if folder == root:
            break
        inside = folder
    return False


def _saved_shards(folder: Path) -> set[str] | None:
    """The data files of a folder that `Dataset.save_to_disk` wrote. Its other files are metadata and caches."""
    try:
        return {shard["filename"] for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
