"""Counting what happened to the records of a data source, and showing the counts as a table.

chats.jsonl
  records  first line
      200              read
       12           3  dropped: longer than --seq_len 2048 (the longest has 14,210 tokens)
      188              trained
      200           1  have unused keys: "id", "source"
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from libs.errors import printable

Kind = Literal["left out", "warning", "remark", "unused key"]

_MAX_UNUSED_KEYS = 200
_MAX_KEY_CHARS = 60


class Place(NamedTuple):
    """Where a record starts: the index of its file within the source, and the line (in Parquet, the row)."""

    file: int
    line: int


@dataclass
class Finding:
    """Something that is true of `count` records."""

    kind: Kind
    text: str
    """A sentence that completes "N example(s) ...", or the name of an unused key."""
    level: str
    """For an unused key, what it is a key of: "record", "message" and so on."""
    count: int
    first: Place
    advice: str = ""
    """For an unused key that looks important, what the user can do about it."""


class Tally:
    """Adds up findings. Give it the records in file order, so that it can keep the first place of each finding."""

    def __init__(self) -> None:
        self._findings: dict[tuple[str, str, str], Finding] = {}
        self._unused_keys = 0

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._findings.values())

    def add(self, finding: Finding) -> None:
        known = self._findings.get((finding.kind, finding.text, finding.level))
        if known:
            known.count += finding.count
            known.advice = known.advice or finding.advice
            return
        if finding.kind == "unused key":
            self._unused_keys += 1
            if self._unused_keys > _MAX_UNUSED_KEYS:  # Some files use ids as keys, and have a new one in each record.
                text = f"uses of further unused keys, beyond the {_MAX_UNUSED_KEYS} that are named"
                return self.add(Finding("remark", text, "", finding.count, finding.first))
        self._findings[finding.kind, finding.text, finding.level] = finding


@dataclass
class SourceTable:
    """The rows about one source. Each has a count, the place of the first record counted, and a description."""

    title: str
    files: Sequence[Path]
    notes: Sequence[str] = ()
    """Whole sentences about the source itself, such as which of a folder's files were left out."""
    rows: list[tuple[int, Place | None, str]] = field(default_factory=list)

    def add(self, count: int, text: str, first: Place | None = None) -> None:
        if count:
            self.rows.append((int(count), first, text))

    def add_findings(self, findings: Iterable[Finding]) -> None:
        """Unused keys that occur in the same records share a row."""
        keys: dict[tuple[str, int, Place], list[str]] = {}
        for finding in findings:
            if finding.kind == "unused key":
                keys.setdefault((finding.level, finding.count, finding.first), []).append(quoted(finding.text))
            else:
                self.add(finding.count, finding.text, finding.first)
        for (level, count, first), names in keys.items():
            inside = "" if level == "record" else f" in a {level}"
            self.add(count, f"have unused keys{inside}: {', '.join(names)}", first)

    def where(self, place: Place) -> str:
        return f"{self.files[place.file] if self.files else 'built-in task'}:{place.line}"

    def __str__(self) -> str:
        cells = [("records", "first line", "")]
        for count, first, text in self.rows:
            place = "" if first is None else self.where(first) if len(self.files) > 1 else str(first.line)
            cells.append((f"{count:,}", place, text))
        counts, places = (max(len(row[column]) for row in cells) for column in (0, 1))
        rows = [f"  {count:>{counts}}  {place:>{places}}  {text}".rstrip() for count, place, text in cells]
        lines = [self.title, *(f"  {note}" for note in self.notes), *rows]
        return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def quoted(key: str) -> str:
    """A key from the user's data, short and safe to print."""
    return printable(
        json.dumps(key if len(key) <= _MAX_KEY_CHARS else f"{key[:_MAX_KEY_CHARS]}...", ensure_ascii=False)
    )
