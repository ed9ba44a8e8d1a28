"""From what a user types for a data flag to files: paths, folders, globs, and weighted lists of them.

Commas and colons are syntax here and are also legal in file names. What is on disk decides which they are.
"""

import difflib
import glob
import hashlib
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from libs.errors import UserError

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# What download tools, editors and data set cards leave beside the data.
_NOT_DATA = re.compile(
    r"[._].*|~\$.*|.*(~|\.(lock|partial|bak|swp))|(readme|license|licence)(\..*)?|thumbs\.db|desktop\.ini"
    r"|dataset_infos?\.json",
    re.IGNORECASE,
)
_SAMPLES, _SAMPLE_BYTES = 64, 2**14


@dataclass(frozen=True)
class Source:
    """One entry of a source list."""

    name: str
    """The path, folder or glob as it was typed."""
    files: tuple[Path, ...]
    weight: float | None = None
    """Its share of the mix. Either every source of a list has one, or none has."""


def parse_sources(sources: str | Path | Sequence[str | Path]) -> list[Source]:
    """The sources in "a.bin:0.7,shards/*.bin:0.3", or in a list of such entries."""
    texts = [sources] if isinstance(sources, str | Path) else sources
    found = [source for text in texts for source in _split(str(text))]
    if not found:
        raise UserError("The data path is empty. Name a file, a folder or a glob.")
    unweighted = [source.name for source in found if source.weight is None]
    if 0 < len(unweighted) < len(found):
        raise UserError(f"{unweighted[0]}: has no weight, though other sources do. Write {unweighted[0]}:WEIGHT.")
    return found


def weights_of(sources: Sequence[Source]) -> list[float] | None:
    """The weights of a mix; None for a plain list, whose sources are read as one."""
    return [source.weight for source in sources if source.weight is not None] or None


def find_files(path: str | Path) -> list[Path]:
    """The file itself, a folder's data files at any depth, or a glob's; shard-2 comes before shard-10."""
    files = _matches(str(path))
    if not files:
        raise _not_found(str(path))
    return files


def fingerprint_files(files: Iterable[Path]) -> str:
    """A digest of the files' contents, not of their names or dates, that reads 1 MiB of each at most."""
    digest = hashlib.sha256()
    for path in files:
        try:
            with open(path, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                digest.update(size.to_bytes(8, "little"))
                if size <= _SAMPLES * _SAMPLE_BYTES:
                    digest.update(file.read())
                    continue
                for sample in range(_SAMPLES):
                    file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                    digest.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
    return digest.hexdigest()[:16]


def stamp_files(files: Iterable[Path]) -> list[tuple[str, int, str]]:
    """For a cache's key: changes with any edit, also one that a fingerprint's samples would miss."""
    return [(str(path.resolve()), path.stat().st_mtime_ns, fingerprint_files([path])) for path in files]


def _split(text: str) -> list[Source]:
    pieces, sources = text.split(","), []
    while pieces:
        # The longest run of pieces that names something wins, so "a,b.txt" is one file if there is one.
        for count in range(len(pieces), 0, -1):
            if source := _source(",".join(pieces[:count])):
                sources.append(source)
                break
        else:
            if missing := pieces[0].strip():
                name, _, weight = missing.rpartition(":")
                if name and _matches(name):
                    raise UserError(f'{missing}: the weight "{weight}" is not a number. Write {name}:0.5, say.')
                raise _not_found(name if name and _NUMBER.fullmatch(weight.strip()) else missing)
        pieces = pieces[count:]
    return sources


def _source(text: str) -> Source | None:
    for name in dict.fromkeys([text, text.strip()]):
        if files := _matches(name):
            return Source(name, tuple(files))
    path, _, weight = text.rpartition(":")
    if _NUMBER.fullmatch(weight.strip()):
        for name in dict.fromkeys([path, path.strip()]):
            if files := _matches(name):
                if not 0 < float(weight) < math.inf:
                    raise UserError(f"{text.strip()}: a source's weight must be above 0.")
                return Source(name, tuple(files), float(weight))
    return None


def _matches(name: str) -> list[Path]:
    if not name:
        return []
    name = os.path.expanduser(name)
    if os.path.isfile(name):
        return [Path(name)]
    roots = [name] if os.path.isdir(name) else glob.glob(name, recursive=True)
    files = {Path(root) for root in roots if os.path.isfile(root)}
    for root in roots:
        for folder, folders, names in os.walk(root, followlinks=True):
            folders[:] = [child for child in folders if not child.startswith((".", "__"))]
            files.update(Path(folder, child) for child in names if not _NOT_DATA.fullmatch(child))
    return sorted(files, key=_natural_order)


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def _not_found(name: str) -> UserError:
    path = os.path.expanduser(name)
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
