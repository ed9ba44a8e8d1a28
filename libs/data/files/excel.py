"""Reads one sheet of an Excel workbook as rows of text, like the CSV file that Excel would save from it."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from libs.data.files.opening import import_reader, open_bytes
from libs.data.files.splits import split_named_by
from libs.errors import UserError, printable

# Number formats such as 0.00, 00000 and 0.0%: the digits before the point, those after it, and a percent sign.
_PLAIN_NUMBER_FORMAT = re.compile(r"(?:#,##)?(0+)(?:\.(0+))?(%?)")


def sheet_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row of the data sheet that is not empty, with its row number. A formula gives its last computed value."""
    with _sheets(path) as sheets:
        if not sheets:
            return
        # Rows end at their last filled cell, so they are padded to the width that the table has reached.
        width = 0
        for number, row in enumerate(sheets[0].iter_rows(), start=1):
            cells = [_cell_text(cell) for cell in row]
            width = max(width, len(cells))
            if any(cell.strip() for cell in cells):
                yield number, cells + [""] * (width - len(cells))


def sheet_note(path: Path) -> str | None:
    """If the workbook has several sheets with content, a sentence that says which one is read."""
    with _sheets(path) as sheets:
        names = [f'"{sheet.title}"' for sheet in sheets]
    if len(names) < 2:
        return None
    return f"{path}: reading only the sheet {names[0]}. To use {', '.join(names[1:])}, save each as a file of its own."


@contextmanager
def _sheets(path: Path) -> Iterator[list[Any]]:
    """The visible sheets that have content. The data sheet is first: the one named "train", or else the leftmost."""
    openpyxl = import_reader("openpyxl", "Excel workbooks", path)
    with open_bytes(path) as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles and other parts that are not read.
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            with closing(workbook):
                sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
                for sheet in sheets:
                    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
                sheets = [sheet for sheet in sheets if any(map(any, sheet.iter_rows(values_only=True)))]
                yield sorted(sheets, key=lambda sheet: split_named_by(sheet.title) != "train")
        except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each raise their own types.
            cause = printable(f"{type(error).__name__}: {error}")
            raise UserError(f"{path}: is not a whole Excel workbook ({cause}). Copy or save it again.") from None


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")  # Excel's way to store a carriage return.
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _number_text(value: float, number_format: str) -> str:
    """The number as the sheet shows it (3.10, 007, 25%), unless that would round it."""
    exact = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel keeps 15 digits.
    parts = _PLAIN_NUMBER_FORMAT.fullmatch(number_format or "")
    if not parts:
        return exact
    scaled = float(f"{value * 100:.15g}" if parts[3] else exact)
    decimals = len(parts[2] or "")
    shown = f"{scaled:0{len(parts[1]) + (decimals and decimals + 1)}.{decimals}f}"
    return shown + parts[3] if float(shown) == scaled else exact
