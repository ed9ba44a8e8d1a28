"""CSV as spreadsheets save it: any common separator, a title above the header, empty rows and columns."""

import csv
import io
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from libs.data.files.text_files import MAX_RECORD_CHARS, encoding_fault, open_text, require_text
from libs.errors import UserError

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_SAMPLE_CHARS = 2**18


def table_rows(path: Path) -> Iterator[tuple[int, dict[str, str] | str]]:
    """Each row's first line, with its cells by column name or with what is wrong with it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    with open_text(path) as file:
        separator = _separator(file.read(_SAMPLE_CHARS))
    with open_text(path) as file:
        rows = _rows(file, separator or ",", path)
        for line, cells in rows:
            require_text("".join(cells), path, line)
            if separator is None or _filled(cells) > 1:
                break
            logger.info("%s:%d: read as a title, not as the header: %.60s", path, line, " ".join(cells))
        else:
            return
        below = next(rows, None)
        if below and _heads_groups(cells, below[1]):
            logger.info("%s:%d: read as headings over groups of columns, not as the header.", path, line)
            line, cells = below
            require_text("".join(cells), path, line)
        elif below:
            rows = itertools.chain([below], rows)
        names = [cell.strip() for cell in cells]
        repeated = [name for name, count in Counter(map(str.lower, names)).items() if name and count > 1]
        if repeated:
            raise UserError(f'{path}:{line}: the header has the column "{repeated[0]}" twice. Rename one.')
        width = max(index for index, name in enumerate(names) if name) + 1
        for line, cells in rows:
            cells = [cell.strip() for cell in cells]
            if cells != names:  # Files that were joined with `cat` repeat their header.
                yield line, _by_name(names[:width], cells)


def _heads_groups(cells: list[str], below: list[str]) -> bool:
    """A merged cell is saved as its text and then gaps, and the row below it names every column."""
    named = [index for index, cell in enumerate(cells) if cell.strip()]
    has_gaps = named[-1] - named[0] >= len(named)
    return has_gaps and _filled(below) >= len(cells) and _could_be_names(below)


def _could_be_names(cells: list[str]) -> bool:
    return all(len(cell.split()) <= 4 for cell in cells)


def _by_name(names: list[str], cells: list[str]) -> dict[str, str] | str:
    if fault := encoding_fault("".join(cells)):
        return fault[1]
    if len(cells) < len(names) or any(cells[len(names) :]):
        return (
            f"has {len(cells)} cell(s) where the header has {len(names)}. "
            "Put a cell that holds a separator or a line break in double quotes"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _rows(file: IO[str], separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty."""
    line, chars = 1, 0

    def lines() -> Iterator[str]:
        nonlocal chars
        while text := file.readline(MAX_RECORD_CHARS + 1):
            chars += len(text)
            if chars > MAX_RECORD_CHARS:
                raise UserError(f"{path}:{line}: the row is over the limit of {MAX_RECORD_CHARS:,} characters.")
            # Spaces after a closing quote would otherwise be an error.
            yield (text.rstrip(" \n") + "\n" if text.rstrip(" \n").endswith('"') and text.count('"') % 2 == 0 else text)

    # Strict, or a quote that is never closed would swallow the rows after it in silence.
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if _filled(cells) and not (line == 1 and cells[0].lower().startswith("sep=")):
                yield line, cells
            line, chars = reader.line_num + 1, 0
    except csv.Error as error:
        raise UserError(
            f"{path}:{line}: a quoted cell does not end where it should ({error}). "
            'Close it just before the separator, and write a quote inside it as "".'
        ) from None


def _separator(sample: str) -> str | None:
    """The one that cuts most rows as it cuts the header; None for a single column.

    csv.Sniffer counts characters, and so takes the commas in a column of prose for separators.
    """
    if sample[:4].lower() == "sep=" and sample[4:5] in set(_SEPARATORS):  # Excel's own way to say it.
        return sample[4]
    fits = {}
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
        rows = [cells for cells in reader if any(cell.strip(_SEPARATORS + " ") for cell in cells)]
        header = next((index for index, cells in enumerate(rows) if _filled(cells) > 1), None)
        if header is None:
            continue
        names, body = rows[header], rows[header + 1 :]
        alike = sum(len(cells) == len(names) for cells in body) / max(len(body), 1)
        # Below a one-word first row, only a table that is plainly one makes that row a title.
        if header == 0 or (alike > 0.75 and _could_be_names(names)):
            fits[separator] = (alike, -header, len(names))
    return max(fits, key=lambda separator: fits[separator], default=None)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
