"""Opens a user's file, and says which format it has. It may be local or remote, and xopen decompresses it."""

import codecs
import importlib
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, cast

from libs.data.files.remote import RemoteFile, as_path
from libs.errors import UserError

FileForm = Literal["json", "csv", "excel", "parquet", "arrow", "text", "binary"]
FORM_OF_SUFFIX: dict[str, FileForm] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".xlsx", ".xlsm"], "excel"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".parquet": "parquet",
}
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")

# An Arrow file starts with its name. An Arrow stream starts with a marker and the length of its schema.
_ARROW_MAGIC = re.compile(rb"ARROW1\0\0|\xff{4}...\0[\x04-\x20]\0\0\0", re.DOTALL)
# Without this list, such a file would be taken for token ids or for text, and trained on.
_NOT_DATA = {
    rb"PK\x03\x04": "a zip archive (or a torch.save, .npz or Office file). Unpack it, or export the data as JSON Lines",
    rb"(?s).{257}ustar(\x00|  \x00)|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, RAR, LZ4 or tar archive. Unpack it",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel or Word file. Save it as .xlsx, CSV or text",
    rb"%PDF-|\x89PNG|\xff\xd8\xff[\xdb\xe0\xe1]": "a PDF or an image. Extract its text first",
    rb"\x80[\x04\x05]\x95": "a Python pickle, which could run code when loaded. Export the data as JSON Lines",
    rb"SQLite format 3\x00|\x89HDF": "an SQLite or HDF5 database. Export the data as JSON Lines, CSV or Parquet",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turns a failure to read `path` inside the `with` block into a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror or error}.") from None


@contextmanager
def open_bytes(path: str | Path) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed. A read that fails inside the `with` block also becomes a UserError."""
    from xopen import xopen

    with reading(path), as_path(path).open("rb") as stored:
        try:
            with xopen(stored, "rb", threads=0) as file:
                yield cast(io.BufferedReader, file)
        except UserError:
            raise
        except Exception as error:  # The decompressors' errors share no base class.
            raise UserError(f"{path}: is cut short or damaged ({error}). Copy it again.") from None


def read_spans(path: Path, spans: Sequence[tuple[int, int]]) -> list[bytes]:
    """The file's bytes from each start to its stop, as they are stored."""
    with reading(path):
        if isinstance(path, RemoteFile):
            return path.read_spans(spans)
        with open(path, "rb", buffering=0) as file:
            return [os.pread(file.fileno(), stop - start, start) for start, stop in spans]


def read_head(path: str | Path) -> bytes:
    """Enough of the file's start to tell its format by."""
    with open_bytes(path) as file:
        return file.read(4096)


def file_form(path: str | Path) -> FileForm:
    """The file's format, from its content if possible (JSON Lines often comes in a .txt file), else its suffix."""
    head, by_suffix = read_head(path), FORM_OF_SUFFIX.get(data_suffix(path), "text")
    if head.startswith(b"PAR1"):
        return "parquet"
    if _ARROW_MAGIC.match(head):
        return "arrow"
    if head.startswith(b"PK\x03\x04") and by_suffix == "excel":
        return "excel"
    if what := next((what for magic, what in _NOT_DATA.items() if re.match(magic, head)), None):
        raise UserError(f"{path}: is {what}.")
    encoding = json.detect_encoding(head)
    text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return "json"
    # Only what is not plainly Unicode can be binary. Without a byte-order mark, any numbers pass for UTF-16.
    if by_suffix in ("text", "json", "csv") and ("\0" in text or "\ufffd" in text or encoding.endswith(("-le", "-be"))):
        from charset_normalizer import is_binary

        return "binary" if is_binary(head) else by_suffix
    return by_suffix


def data_suffix(path: str | Path) -> str:
    """The suffix in lower case, ignoring compression: ".jsonl" for a.JSONL.zst."""
    return Path(without_compression(str(path))).suffix.lower()


def without_compression(name: str) -> str:
    """The file name without a final .gz, .zst, .bz2 or .xz."""
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED_SUFFIXES) else name


def import_reader(module: str, what: str, path: str | Path) -> Any:
    """Imports an optional package, or raises a UserError that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{path}: reading {what} needs {module}. Install it with: pip install {module}") from None
