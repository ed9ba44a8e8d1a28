"""The output of `ladle generate`: JSON Lines, with one row for each record.

Rows are only ever appended, so after a kill the file holds the first N rows and at most a part of the next. The first
row also has a "stamp" under the key "ladle": the format's version, and everything that decides the answers.
"""

import fcntl
import json
import logging
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from libs.errors import UserError, check_format_version
from libs.training.run.file import STAMP_KEY
from libs.training.run.folder import try_lock
from libs.training.run.metrics import Row

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_START = json.dumps({STAMP_KEY: {"format_version": 0}}).encode().partition(b"0")[0]
_LISTS = {"completions": str, "rewards": int | float | None, "stopped": bool, "new_tokens": int}
_SHOWN = {"checkpoint": "the model's weights", "baseline": "--baseline", "prompts": "the records or their prompts"}


class AnswerFile:
    """Opens `path` to add rows, and locks it. A file that is not an earlier output with this `stamp` is refused.

    Of the stamp, `settings` must be the same as before. A change in `reward_code` is only warned about, so that a
    reward function that failed on one answer can be mended without losing the rows so far.
    """

    def __init__(self, path: Path, stamp: dict[str, Any]) -> None:
        self.path, self.rows = path, 0
        self._stamp: dict[str, Any] = {"format_version": _FORMAT_VERSION} | stamp
        if path.exists() and not path.is_file():
            raise UserError(f"--output_path {path} is not a file. Name one, such as answers.jsonl.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b", buffering=0)
        try:
            self._continue()
        except BaseException:
            self._file.close()
            raise

    def append(self, rows: Sequence[Row]) -> None:
        first = [] if self.rows else [{STAMP_KEY: self._stamp} | row for row in rows[:1]]
        lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in [*first, *rows[len(first) :]])
        data = "".join(lines).encode(errors="backslashreplace")  # A file's name may not be valid UTF-8.
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self.rows += len(rows)

    def close(self) -> None:
        """A file that has no rows yet is removed."""
        if not self._file.closed and not self.path.stat().st_size:
            self.path.unlink()
        self._file.close()

    def _continue(self) -> None:
        if try_lock(self._file.fileno(), fcntl.LOCK_EX) is False:
            raise UserError(f"Another process is writing {self.path}. Wait for it, or name another --output_path.")
        with self.path.open("rb") as lines:
            if not _START.startswith(lines.read(len(_START))):
                raise UserError(f"{self.path} exists, and `ladle generate` did not write it. Name another file.")
            lines.seek(0)
            sizes = [len(line) for line in lines if line.endswith(b"\n")]
        for row in islice(read_rows(self.path), len(sizes)):
            if not self.rows:
                self._compare(row[STAMP_KEY])
            self.rows += 1
        if self.rows > self._stamp["records"]:
            raise UserError(f"{self.path} has more rows than there are records, so it was edited. Name another file.")
        self._file.truncate(sum(sizes))

    def _compare(self, earlier: dict[str, Any]) -> None:
        settings, stored = self._stamp["settings"], earlier.get("settings", {})
        for name in settings | stored:  # Some, such as --tools, are in a stamp only where they apply.
            before, value = stored.get(name), settings.get(name)
            if before != value and (before or value):
                what = f"{_SHOWN[name]} changed" if name in _SHOWN else f"--{name} was {before}, and is now {value}"
                raise UserError(
                    f"{self.path} was written with other settings: {what}. Name another --output_path, or delete it."
                )
        if earlier.get("reward_code") != self._stamp["reward_code"]:
            logger.warning(
                "The reward functions' code has changed since %s was begun, and its rows keep their old scores. To "
                "score every answer with the new code, name another --output_path.",
                self.path,
            )


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of an output file. A last line that is still being written, or that a kill cut short, is left out."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if row is None and not line.endswith(b"\n"):
                return
            if not _is_row(row):
                raise UserError(f"{path}:{number}: this is not a row as `ladle generate` writes it.")
            if STAMP_KEY in row:
                check_format_version(row[STAMP_KEY].get("format_version"), _FORMAT_VERSION, path)
            yield row


def _is_row(row: Any) -> bool:
    if not (isinstance(row, dict) and row.keys() >= {"record", *_LISTS} and isinstance(row.get(STAMP_KEY, {}), dict)):
        return False
    sides = ["", "baseline_"] if "baseline_completions" in row else [""]
    return all(
        isinstance(values := row.get(side + name), list)
        and len(values) == len(row["completions"])
        and all(isinstance(value, kind) for value in values)  # type: ignore[arg-type]
        for side in sides
        for name, kind in _LISTS.items()
    )
