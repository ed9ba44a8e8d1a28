"""Reads the rows of Parquet and Arrow files. The `datasets` library's `save_to_disk` writes Arrow files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from libs.data.files.opening import import_reader, open_bytes
from libs.errors import UserError, printable

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def arrow_rows(path: Path, form: str, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its number. If the file has any of `columns` (in lower case), only those are read."""
    pyarrow, number = import_reader("pyarrow", form, path), 0
    with open_bytes(path) as file:
        try:
            for batch in (_parquet_batches if form == "Parquet" else _arrow_batches)(file, columns):
                with_json = [column for column in batch.schema if "arrow.json" in str(column.type)]
                for row in batch.to_pylist():
                    for column in with_json:
                        row[column.name] = _decode_json(row[column.name], column.type)
                    yield (number := number + 1), row
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UserError(f"{path}: is not a whole {form} file ({printable(str(error))}). Copy it again.") from None


def _parquet_batches(file: Any, columns: Sequence[str]) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    yield from table.iter_batches(_BATCH_ROWS, columns=_wanted(table.schema_arrow, columns))


def _arrow_batches(file: Any, columns: Sequence[str]) -> Iterator[Any]:
    """Arrow has two formats: the stream, which `datasets` writes, and the file, also called Feather."""
    from pyarrow import ipc

    reader = ipc.open_file(file) if (is_file := file.peek(6).startswith(b"ARROW1")) else ipc.open_stream(file)
    wanted = _wanted(reader.schema, columns)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch = batch.select(wanted) if wanted else batch
        batch.validate(full=True)  # pyarrow trusts the offsets in the file, and damaged ones could crash it.
        yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, batch.num_rows, _BATCH_ROWS))


def _wanted(schema: Any, columns: Sequence[str]) -> list[str] | None:
    return [name for name in schema.names if name.strip().lower() in columns] or None


def _decode_json(value: Any, arrow_type: Any) -> Any:
    """`datasets` stores objects whose keys or types vary as JSON strings, in Arrow's JSON type. This parses them."""
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decode_json(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict) and hasattr(arrow_type, "field"):
        return {key: _decode_json(item, arrow_type.field(key).type) for key, item in value.items()}
    return value
