"""Counting what happened to the records of a data source, and showing the counts as a table.

chats.jsonl
  records  first line
      200              read
       12           3  dropped: longer than --seq_len 2048 (the longest has 14,210 tokens)
      188              trained
      200           1  have unused keys: "id", "source"
"""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from libs.errors import printable

logger = logging.getLogger(__name__)

_MAX_UNUSED_KEYS = 200  # Some files have a new id as a key in each record.
_MAX_KEY_CHARS = 60


@dataclass
class Finding:
    """Something that is true of `count` records, the first of which is at `where`."""

    kind: Literal["fate", "left out", "warning", "remark", "advice", "unused key"]
    """A "fate" or "left out" says what became of the records. An "advice" is a warning that has no row in the table."""
    text: str
    """A sentence that completes "N example(s) ...", or the name of an unused key."""
    where: str = ""
    count: int = 1
    level: str = ""
    """If it is about a key, what that is a key of: "record", "message" and so on."""


class Tally:
    """Adds up findings. Give it the records in file order, so that it can keep the first place of each finding."""

    def __init__(self) -> None:
        self._findings: dict[tuple[str, str, str], Finding] = {}

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._findings.values())

    def add(self, finding: Finding) -> None:
        if known := self._findings.get(key := (finding.kind, finding.text, finding.level)):
            known.count += finding.count
        elif finding.level and len(self._findings) >= _MAX_UNUSED_KEYS:
            self.add(Finding("remark", "uses of further unused keys, too many to name", finding.where, finding.count))
        else:
            self._findings[key] = finding


class SourceTable:
    """The findings about one source. Those that deserve a warning are logged as they are added."""

    def __init__(self, name: str, heading: Sequence[str], is_one_file: bool) -> None:
        self.name, self._heading, self._is_one_file = name, heading, is_one_file
        self._findings: list[Finding] = []

    def add(self, findings: Iterable[Finding]) -> None:
        for each in filter(lambda finding: finding.count, findings):
            self._findings.append(each)
            if each.kind in ("left out", "warning", "advice"):
                text = f"{self.name}: {each.count:,} example(s) {each.text}. The first is at {each.where}."
                logger.warning("%s", printable(text))

    def __str__(self) -> str:
        """First what became of the records, then what was noticed. Unused keys of the same records share a row."""
        rows = [each for each in self._findings if each.kind in ("fate", "left out")]
        rows += [each for each in self._findings if each.kind in ("warning", "remark")]
        keys: dict[tuple[str, int, str], list[str]] = {}
        for each in self._findings:
            if each.kind == "unused key":
                keys.setdefault((each.level, each.count, each.where), []).append(quoted(each.text))
        for (level, count, where), names in keys.items():
            inside = "" if level == "record" else f" in a {level}"
            rows.append(Finding("remark", f"have unused keys{inside}: {', '.join(names)}", where, count))

        cells = [("records", "first line", "")]
        for row in rows:
            cells.append((f"{row.count:,}", row.where.rpartition(":")[2] if self._is_one_file else row.where, row.text))
        counts, places = (max(len(row[column]) for row in cells) for column in (0, 1))
        lines = [f"  {count:>{counts}}  {place:>{places}}  {text}".rstrip() for count, place, text in cells]
        return "\n".join(printable(line).replace("\n", "\\n") for line in [*self._heading, *lines])


def quoted(key: str) -> str:
    """A key from the user's data, short and safe to print."""
    short = key if len(key) <= _MAX_KEY_CHARS else f"{key[:_MAX_KEY_CHARS]}..."
    return printable(json.dumps(short, ensure_ascii=False))
