"""Reads the rows of Parquet and Arrow files. The `datasets` library's `save_to_disk` writes Arrow files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from libs.data.files.opening import import_reader, open_bytes
from libs.errors import UserError, printable

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20

_Rows = Iterator[tuple[int, dict[str, Any]]]


def parquet_rows(path: Path, columns: Sequence[str]) -> _Rows:
    """Each row with its number. If the file has any of `columns` (in lower case), only those are read."""
    parquet = import_reader("pyarrow.parquet", "Parquet", path)

    def batches(file: Any) -> Iterator[Any]:
        table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        yield from table.iter_batches(_BATCH_ROWS, columns=_wanted(table.schema_arrow, columns))

    with open_bytes(path) as file:
        yield from _rows(batches(file), path, "Parquet")


def arrow_rows(path: Path, columns: Sequence[str]) -> _Rows:
    """The same for both of Arrow's formats: the stream, which `datasets` writes, and the file, also called Feather."""
    ipc = import_reader("pyarrow", "Arrow", path).ipc

    def batches(file: Any) -> Iterator[Any]:
        if file.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(file)
            stored = map(reader.get_batch, range(reader.num_record_batches))
        else:
            stored = reader = ipc.open_stream(file)
        wanted = _wanted(reader.schema, columns)
        for batch in stored:
            batch = batch.select(wanted) if wanted else batch
            batch.validate(full=True)  # pyarrow trusts the offsets in the file, and damaged ones could crash it.
            yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, batch.num_rows, _BATCH_ROWS))

    with open_bytes(path) as file:
        yield from _rows(batches(file), path, "Arrow")


def _wanted(schema: Any, columns: Sequence[str]) -> list[str] | None:
    return [name for name in schema.names if name.strip().lower() in columns] or None


def _rows(batches: Iterable[Any], path: Path, form: str) -> _Rows:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            with_json = [column for column in batch.schema if "arrow.json" in str(column.type)]
            for row in batch.to_pylist():
                for column in with_json:
                    row[column.name] = _decode_json(row[column.name], column.type)
                number += 1
                yield number, row
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path}: is not a whole {form} file ({printable(str(error))}). Copy it again.") from None


def _decode_json(value: Any, arrow_type: Any) -> Any:
    """`datasets` stores objects whose keys or types vary as JSON strings, in Arrow's JSON type. This parses them."""
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decode_json(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict) and hasattr(arrow_type, "field"):
        return {key: _decode_json(item, arrow_type.field(key).type) for key, item in value.items()}
    return value
