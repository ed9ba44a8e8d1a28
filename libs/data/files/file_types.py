"""Opens a file's bytes, decompressing them if needed, and tells text files from binary ones."""

import codecs
import importlib
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from libs.errors import UserError

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
HEAD_BYTES = 4096
"""How much of a file's start is examined to decide its type."""


class _Compression(NamedTuple):
    name: str
    magic: bytes
    """A regular expression for the first bytes of such a file."""
    module: str
    error: str
    """The name of the exception that `module` raises for damaged data."""


_COMPRESSIONS = (
    _Compression("gzip", rb"\x1f\x8b\x08", "gzip", "BadGzipFile"),
    _Compression("bzip2", rb"BZh[1-9](1AY&SY|\x17rE8P)", "bz2", "OSError"),
    _Compression("xz", rb"\xfd7zXZ\x00", "lzma", "LZMAError"),
    _Compression("zstd", rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18", "backports.zstd", "ZstdError"),
)
_UNREADABLE = {
    rb"PK\x03\x04": "a zip archive (or a torch.save, .npz or Office file). Unpack it, or export the data as JSON Lines",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive. Unpack it, and name the folder",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 archive. Unpack it",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel or Word file. Save it as .xlsx, CSV or text",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"\x89PNG|\xff\xd8\xff[\xdb\xe0\xe1]": "an image, not text",
    rb"\x80[\x04\x05]\x95": "a Python pickle, which could run code when loaded. Export the data as JSON Lines",
    rb"SQLite format 3\x00|\x89HDF": "an SQLite or HDF5 database. Export the data as JSON Lines, CSV or Parquet",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
# Tabs, line ends, backspace, the bell and the escape character are left out, since they occur in real text.
CONTROL_CHARACTERS = re.compile("[\x00-\x06\x0e-\x19]")
STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def data_suffix(path: Path) -> str:
    """The suffix in lower case, ignoring compression: ".jsonl" for a.JSONL.zst."""
    return Path(without_compression(path.name)).suffix.lower()


def without_compression(name: str) -> str:
    """The file name without a final .gz, .zst, .bz2 or .xz."""
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED_SUFFIXES) else name


def import_reader(module: str, what: str, path: str | Path) -> Any:
    """Imports an optional package, or raises a UserError that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.removesuffix(".parquet")
        raise UserError(f"{path}: reading {what} needs {package}. Install it with: pip install {package}") from None


def is_compressed(start: bytes) -> bool:
    """Whether a file that begins with `start` is in one of the compression formats that `open_bytes` reads."""
    return any(re.match(compression.magic, start) for compression in _COMPRESSIONS)


@contextmanager
def open_bytes(path: str | Path) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed. A read that fails inside the `with` block also becomes a UserError."""
    try:
        with open(path, "rb") as file:
            start = file.peek(16)
            compression = next((one for one in _COMPRESSIONS if re.match(one.magic, start)), None)
            if compression is None:
                yield file
                return
            module = import_reader(compression.module, f"{compression.name} files", path)
            options = {}
            if compression.name == "zstd":  # Large dumps are often made with `zstd --long=31`.
                options["options"] = {module.DecompressionParameter.window_log_max: 31}
            try:
                with module.open(file, **options) as decompressed:
                    yield decompressed
            except (EOFError, zlib.error, getattr(module, compression.error, OSError)) as error:
                raise UserError(
                    f"{path}: the {compression.name} file is cut short or damaged ({error}). Copy it again."
                ) from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror or error}.") from None


def text_encoding(head: bytes) -> str | None:
    """The Unicode encoding of a file that starts with `head`, or None if the file is binary.

    Text in a code page such as Windows-1252 counts as UTF-8 here, so that the reader can name the offending line.
    """
    encoding = json.detect_encoding(head[:4])
    text = codecs.getincrementaldecoder(encoding)("replace").decode(head)
    controls, undecoded = len(CONTROL_CHARACTERS.findall(text)), text.count("\ufffd")
    if STARTS_AS_JSON.match(text) or not (undecoded or b"\0" in head):
        return encoding
    if not encoding.startswith("utf-8"):
        # Almost any pair of bytes is a UTF-16 character, but binary data also hits the unassigned ones.
        controls = undecoded + sum(unicodedata.category(char) in ("Cc", "Cn") and not char.isspace() for char in text)
    has_no_words = len(text) > 256 and undecoded > len(text) // 4 and not re.search(r"[ \t\r\n]", text)
    return None if has_no_words or controls > max(len(text) // 100, 1) else encoding


def refuse_known_format(head: bytes, path: str | Path) -> None:
    """Raises a UserError if `head` starts a well-known kind of file that Ladle does not read."""
    for magic, what in _UNREADABLE.items():
        if re.match(magic, head):
            raise UserError(f"{path}: is {what}.")
