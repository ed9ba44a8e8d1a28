"""Which files in a run's folder the run wrote itself, so that it never overwrites or adds to the user's.

A folder given as `--output_dir` may already hold notes or logs, and the user may add more while the run trains. So the
run lists each file or subfolder in the hidden file `.written` before it creates it. Everything else is the user's.
"""

import filecmp
import itertools
import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from libs.data.files.atomic import remove, write_atomically
from libs.errors import UserError

logger = logging.getLogger(__name__)

LIST_FILE = ".written"
# The kinds of file that loaders read. Other files, such as README.md or LICENSE, work as well under another name.
_LOADED = ("*.json", "*.safetensors", "*.pt", "*.bin", "*.jinja", "*.model", "*.py", "vocab.*", "merges.*")


class OwnFiles:
    """The names, at the top level of `folder`, that the run may write to."""

    def __init__(self, folder: Path, if_unlisted: Iterable[str] = ()) -> None:
        """`if_unlisted` are the run's own names if the folder has no list."""
        self._folder = folder
        try:
            self.names = set(json.loads((folder / LIST_FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            self.names = set(if_unlisted)
        self._times = self._modification_times()

    def is_foreign(self, name: str) -> bool:
        """Whether writing to `name` would replace or add to something of the user's. An empty folder is nobody's."""
        path = self._folder / name
        return name not in self.names and os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir()))

    def add(self, names: Iterable[str]) -> None:
        self.names |= set(names)
        write_atomically(self._folder / LIST_FILE, json.dumps(sorted(self.names)))

    def add_written_by_recipe(self) -> None:
        """Add the model files that have been written since the run took the folder.

        A recipe may write straight into `run.folder` before the first step, and export a newer version at the end.
        """
        written = [name for name, time in self._modification_times().items() if self._times.get(name) != time]
        self.add(name for name in written if _is_loaded(self._folder / name))

    def move_in(self, staging: Path, advice: str) -> list[Path]:
        """Move what `staging` holds into the run's folder, and return the files' new paths.

        If the user has a different README.md, theirs stays and the run's becomes README-1.md. That is no solution for
        a file such as config.json, because a loader would read the wrong one. Then nothing is moved, and `UserError`
        is raised with `advice`.
        """
        moves: dict[Path, str] = {}
        identical: list[Path] = []
        for entry in sorted(staging.iterdir()):
            if not self.is_foreign(entry.name):
                moves[entry] = entry.name
            elif all(_same(file, self._folder / file.relative_to(staging)) for file in _files_of(entry)):
                identical += [self._folder / file.relative_to(staging) for file in _files_of(entry)]
            elif entry.is_dir() or _is_loaded(entry):
                raise UserError(
                    f"{self._folder / entry.name} was not written by this run, which needs that name for a file of its "
                    f"own. Nothing was overwritten. {advice}"
                )
            else:
                names = (f"{entry.stem}-{count}{entry.suffix}" for count in itertools.count(1))
                moves[entry] = next(name for name in names if not self.is_foreign(name))
                logger.warning("Your %s was left as it is. The run's own is %s.", entry.name, moves[entry])
        self.add(moves.values())
        moved = []
        for entry, name in moves.items():
            for file in _files_of(entry):
                target = self._folder / name / file.relative_to(entry)
                target.parent.mkdir(parents=True, exist_ok=True)
                moved.append(file.replace(target))
        return sorted(moved + identical)

    def remove_all(self) -> None:
        """Delete what a run wrote before it failed to start."""
        for path in [self._folder / name for name in (*self.names, LIST_FILE)]:
            with suppress(OSError):
                remove(path)

    def _modification_times(self) -> dict[str, int]:
        times = {}
        for path in self._folder.glob("*"):
            with suppress(OSError):
                times[path.name] = path.stat().st_mtime_ns
        return times


def _is_loaded(file: Path) -> bool:
    return any(file.match(pattern) for pattern in _LOADED)


def _files_of(entry: Path) -> list[Path]:
    return sorted(path for path in entry.rglob("*") if path.is_file()) if entry.is_dir() else [entry]


def _same(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)
