"""Turns the value of a data flag into files. It may be a path, a folder, a glob, or a weighted list of them.

    a.jsonl,b.jsonl      two sources
    web/:0.7,code/:0.3   a mix, with weights
    data@test            one split of a folder or a glob; data@all is every file
    s3://bucket/web      a file, a folder or a glob in object storage

Commas, colons and @ are also legal in file names. If a file with such a name exists, the name means that file.
"""

import difflib
import glob
import hashlib
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from libs.arguments import path_fault
from libs.data.files.excel import sheet_note
from libs.data.files.folders import identity, list_files
from libs.data.files.opening import data_suffix, reading, without_compression
from libs.data.files.remote import RemoteFile, as_path
from libs.data.files.splits import SPLIT_OF_WORD, choose_split
from libs.errors import UserError, printable

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SAMPLES, _SAMPLE_BYTES = 64, 2**14
_ALL = "all"
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Source:
    """One entry of a comma-separated list of data paths."""

    name: str
    """The path, folder or glob as it was typed."""
    files: tuple[Path, ...]
    weight: float | None = None
    """The source's weight in the mix. Either every source of a list has a weight, or none has."""
    notes: tuple[str, ...] = ()
    """Sentences for the user about files that were found but are not in `files`."""


def parse_sources(
    sources: str | Path | Sequence[str | Path], *, split: str = "train", log: bool = True
) -> list[Source]:
    """The sources in "a.bin:0.7,shards/*.bin:0.3", or in a list of such entries.

    If a folder or a glob holds several splits, only the files of `split` are taken. Pass "validation" for data to
    evaluate on; that falls back to the test split. What is left out is logged, unless `log` is false.
    """
    texts = [sources] if isinstance(sources, str | Path) else sources
    found = [source for text in texts for source in _parse_list(str(text), split)]
    if not found:
        raise UserError("The data path is empty. Name a file, a folder or a glob.")
    unweighted = [source.name for source in found if source.weight is None]
    if 0 < len(unweighted) < len(found):
        raise UserError(f"{unweighted[0]}: has no weight, though other sources do. Write {unweighted[0]}:WEIGHT.")
    if len(unweighted) > 1:
        found = _without_linked_repeats(found)
    if log:
        log_notes(found)
    return found


def weights_of(sources: Sequence[Source]) -> list[float] | None:
    """The weights of a mix, or None for a list without weights."""
    return [source.weight for source in sources if source.weight is not None] or None


def find_files(path: str | Path) -> list[Path]:
    """The files of a single source: the file itself, or the training data in a folder or a glob."""
    source = _find(str(path), "train")
    if source is None:
        raise _not_found(str(path))
    log_notes([source])
    return list(source.files)


def source_names(sources: Sequence[Source]) -> list[str]:
    """A short, unique name for each source, as in the metric eval_loss/NAME.

    The name is the file's stem: "math" for dev/math.jsonl.gz. Only names that clash are made longer, first with their
    parent folders ("en_dev" and "fr_dev"), then with their suffix, and at last with a number.
    """
    options = [_name_options(source.name) for source in sources]
    names = [choices[0] for choices in options]
    for level in range(1, max(map(len, options), default=0)):
        counts = Counter(names)
        longer = [choices[min(level, len(choices) - 1)] for choices in options]
        for clash in [name for name, count in counts.items() if count > 1]:
            places = [index for index, name in enumerate(names) if name == clash]
            if len({longer[index] for index in places}) > 1:
                names = [longer[index] if index in places else name for index, name in enumerate(names)]
    for ending in (lambda index: data_suffix(sources[index].files[0])[1:], lambda index: str(index + 1)):
        counts = Counter(names)
        names = [f"{name}_{ending(index)}" if counts[name] > 1 else name for index, name in enumerate(names)]
    return names


def fingerprint_files(files: Iterable[Path]) -> str:
    """A digest of the files' contents, not of their names or dates. It samples at most 1 MiB of each file."""
    digest = hashlib.sha256()
    for path in files:
        with reading(path), open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(size.to_bytes(8, "little"))
            if size <= _SAMPLES * _SAMPLE_BYTES:
                digest.update(file.read())
                continue
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def stamp_files(files: Iterable[Path]) -> list[tuple[str, int, str]]:
    """Each file's path, modification time and fingerprint, for a cache key. Any edit to a file changes its stamp."""

    def stamp(path: Path) -> tuple[str, int, str]:
        if isinstance(path, RemoteFile):
            return path.url, 0, path.version
        fingerprint = fingerprint_files([path])
        return str(path.resolve()), path.stat().st_mtime_ns, fingerprint

    return list(map(stamp, files))


def _parse_list(text: str, split: str) -> list[Source]:
    pieces, sources = text.split(","), []
    while pieces:
        # Try the longest run of pieces first, so that "a,b.txt" is one file if such a file exists.
        for count in range(len(pieces), 0, -1):
            if source := _weighted_source(",".join(pieces[:count]), split):
                sources.append(source)
                break
        else:
            missing = pieces[0].strip()
            name, _, weight = missing.rpartition(":")
            if not missing:  # Usually an unset variable, so a source that the user meant to give is missing.
                raise UserError(
                    f'The data path "{text}" is empty, or has an empty entry. Name a file, a folder or a glob.'
                )
            if name and _find(name, split):
                raise UserError(f'{missing}: the weight "{weight}" is not a number. Write {name}:0.5, say.')
            raise _not_found(name if name and _NUMBER.fullmatch(weight.strip()) else missing)
        pieces = pieces[count:]
    return sources


def _weighted_source(text: str, split: str) -> Source | None:
    for name in dict.fromkeys([text, text.strip()]):
        if source := _find(name, split):
            return source
    path, _, weight = text.rpartition(":")
    if _NUMBER.fullmatch(weight.strip()):
        for name in dict.fromkeys([path, path.strip()]):
            if source := _find(name, split):
                if not 0 < float(weight) < math.inf:
                    raise UserError(f"{text.strip()}: a source's weight must be above 0.")
                return replace(source, weight=float(weight))
    return None


def _find(name: str, split: str) -> Source | None:
    """The source that `name` stands for, or None if it matches no file."""
    source = _search(name, split, exact=False)
    path, _, chosen = name.rpartition("@")
    if source is None and re.fullmatch(r"[\w.-]+", chosen):
        source = _search(path, SPLIT_OF_WORD.get(chosen.lower(), chosen), exact=True)
    if source is None:
        return None
    sheets = [sheet_note(file) for file in source.files if data_suffix(file) in (".xlsx", ".xlsm")]
    return replace(source, name=name, notes=tuple(printable(note) for note in (*source.notes, *sheets) if note))


def _search(name: str, split: str, *, exact: bool) -> Source | None:
    path = os.path.expanduser(name)
    is_remote = isinstance(file := as_path(path), RemoteFile)
    if is_remote and ("," in name or _NUMBER.fullmatch(name.rpartition(":")[2].strip())):
        return None  # In a URL, these always separate sources and weights. A server is not asked about every reading.
    if (not glob.has_magic(name) and file.is_file()) if is_remote else os.path.isfile(path):
        return None if exact and split != _ALL else Source(name, (file,))
    root, found, skipped = list_files(path) if path else (Path(), [], [])
    if not found:
        return None
    notes = []
    if skipped:
        notes.append(f"{name}: not reading {_some(skipped, root)}, which Ladle wrote. It is not data.")
    if split == _ALL:
        return Source(name, tuple(found), notes=tuple(notes))
    chosen = choose_split(found, root, name, split, exact=exact)
    if len(chosen) < len(found) and not exact:
        use = f" To evaluate on its held-out split, pass --dev_path {name}." if split == "train" else ""
        notes.append(
            f"{name}: holds several splits. Reading {_some(chosen, root)}, and leaving out "
            f"{_some(found, root, but=chosen)}.{use} To read every file, write {name}@all."
        )
    first_paths: dict[object, Path] = {}
    files = [file for file in chosen if first_paths.setdefault(identity(file), file) == file]
    if len(files) < len(chosen):
        notes.append(
            f"{name}: leaving out {_some(chosen, root, but=files)}, since a link leads to the same file "
            f"twice. To read it twice, write {name}@all."
        )
    return Source(name, tuple(files), notes=tuple(notes))


def _without_linked_repeats(sources: list[Source]) -> list[Source]:
    """Drops a file that an earlier source has under another path. A path that is typed twice is read twice."""
    seen: dict[object, str] = {}
    kept: list[Source] = []
    for source in sources:
        paths = [(file, os.path.abspath(file)) for file in source.files]
        files = [file for file, path in paths if seen.setdefault(identity(file), path) == path]
        if len(files) == len(paths) or source.name.endswith(f"@{_ALL}"):
            kept.append(source)
            continue
        note = printable(
            f"{source.name}: leaving out {_some(source.files, Path(), but=files)}, since an earlier source "
            f"has the same file through a link. To read it twice, write {source.name}@all."
        )
        kept += [replace(source, files=tuple(files))] if files else []
        kept[-1] = replace(kept[-1], notes=(*kept[-1].notes, note))
    return kept


def _some(paths: Sequence[Path], root: Path, but: Iterable[Path] = ()) -> str:
    """The first few of `paths` that are not in `but`, for a message."""
    left_out = set(but)
    paths = [path for path in paths if path not in left_out]
    names = ", ".join(os.path.relpath(path, root) for path in paths[:_NAMES_SHOWN])
    return f"{names} and {len(paths) - _NAMES_SHOWN:,} more" if len(paths) > _NAMES_SHOWN else names


def log_notes(sources: Iterable[Source]) -> None:
    """Warns of the files that `sources` leave out."""
    for source in sources:
        for note in source.notes:
            logger.warning("%s", note)


def _name_options(name: str) -> list[str]:
    """Names for one source, from its stem alone to its stem with all of its parent folders."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    stem = path.name if path.is_dir() else Path(without_compression(path.name)).stem
    parts = [re.sub(r"[^\w.-]+", "_", part).strip("_.-") for part in (*path.parts[:-1], stem)]
    parts = [part for part in parts if part] or ["data"]
    return ["_".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _not_found(name: str) -> UserError:
    path = os.path.expanduser(name)
    if isinstance(as_path(name), RemoteFile):
        return UserError(f"{name}: no such file or folder, or it has no data files. A URL cannot hold a comma.")
    if path_fault(name, is_written=True):
        return UserError(f"{name}: is a URL, and data is read only from s3://, gs:// and hf://. Download it first.")
    if os.path.isdir(path):
        return UserError(f"{name}: the folder has no data files.")
    if os.path.exists(path):
        return UserError(f"{name}: is a pipe or a device, and data is read more than once. Save it to a file.")
    if glob.has_magic(name):
        return UserError(f"{name}: no file matches this pattern (the working folder is {os.getcwd()}).")
    siblings = glob.glob(os.path.join(glob.escape(os.path.dirname(path)), "*"))
    names = {os.path.basename(sibling): sibling for sibling in siblings}
    nearest = difflib.get_close_matches(os.path.basename(path), names, n=1, cutoff=0.75)
    hint = f"Did you mean {names[nearest[0]]}?" if nearest else f"The working folder is {os.getcwd()}."
    return UserError(f"{name}: no such file or folder. {hint}")
