"""From what a record says about an image to the picture that a viewer would show."""

import base64
import hashlib
import io
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from libs.data.chat.conversation import RecordError
from libs.data.chat.parsing.values import brief, plain_keys
from libs.data.files.atomic import drafting, make_folder
from libs.data.files.cache import cache_dir
from libs.errors import first_line

Stamps = dict[str, list[int] | None]
"""By a file's path, its `stamp`."""

MOST_BYTES, MOST_PIXELS = 2**26, 2**26
SOURCE_KEYS = ("bytes", "base64", "data", "image", "image_url", "source", "url", "path", "value")
"""Where a content part, or an object inside it, holds its image. `datasets` has "bytes" beside a stale "path"."""

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some of its other formats to Ghostscript.
_BASE64 = re.compile(r"(data:[^,]{0,99};base64,|(?=iVBORw0K|/9j/|R0lGOD|UklGR))")


def source_of(value: Any) -> Any:
    """The path, URL, base64 text or bytes in `value`, which may be inside objects. None if it has none."""
    if isinstance(value, dict):
        keys = plain_keys(value)
        return next(filter(None, (source_of(keys.get(key)) for key in SOURCE_KEYS)), None)
    return value or None


def locate(value: Any, folder: Path | None, fetch: Callable[[str], bytes] | None) -> Path | bytes:
    """An image's file or its content. Paths are relative to `folder`. Without one, no file may be read."""
    if isinstance(source := source_of(value), bytes):
        return source
    if hasattr(source, "getbands"):
        return file_of(source)
    if not isinstance(source := os.fspath(source) if isinstance(source, Path) else source, str):
        raise RecordError(f"an image must be a path or the bytes of an image file, not {brief(value)}")
    if start := _BASE64.match(source := source.strip()):
        try:
            return base64.b64decode(source[start.end() :])
        except ValueError:
            raise RecordError(f"the image {brief(source)} is not valid base64") from None
    if re.match(r"(?i)https?://", source):
        if not fetch:
            raise RecordError(f"the image {brief(source)} is a URL. To download it, pass --fetch_images")
        return fetch(source)
    if folder is None:
        raise RecordError(f"the image {brief(source)} is not a data: URL. Send the image itself, in base64")
    return (folder / (unquote(source[7:]) if source.startswith("file://") else source)).absolute()


def read(source: Path | bytes) -> bytes:
    try:
        if isinstance(source, Path) and not source.is_file():
            raise RecordError(f"the image {source} does not exist. Paths are relative to the data file")
        if (source.stat().st_size if isinstance(source, Path) else len(source)) > MOST_BYTES:
            raise RecordError(f"{name_of(source)} has over {MOST_BYTES >> 20} MiB. Scale it down")
        return source.read_bytes() if isinstance(source, Path) else source
    except OSError as error:
        raise RecordError(f"{name_of(source)[:200]} cannot be read: {error.strerror}") from None


def stamp(path: str | Path) -> list[int] | None:
    with suppress(OSError, ValueError):
        return [(found := os.stat(path)).st_size, found.st_mtime_ns]
    return None


def file_of(image: Any) -> bytes:
    """A PIL image as a file that loses nothing. PNG has no CMYK."""
    image.save(file := io.BytesIO(), "TIFF" if image.mode == "CMYK" else "PNG", exif=image.getexif())
    return file.getvalue()


def as_url(data: bytes) -> str:
    return f"data:;base64,{base64.b64encode(data).decode()}"


def key_of(data: bytes) -> int:
    """The id of this image's tokens. It is negative, so no token of a vocabulary has it."""
    return -1 - (int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1)


def keep(data: bytes) -> Path:
    """A file with this content in the cache, for an image that has no file of its own."""
    if not (path := cache_dir() / "images" / f"{-key_of(data):016x}").exists():
        make_folder(path.parent)
        with drafting(path) as draft:
            draft.write_bytes(data)
    return path


def decode(data: bytes, name: str) -> Any:
    """An upright RGB image. What is transparent is white."""
    from PIL import Image, ImageCms, ImageOps

    image: Any
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip these 16 bits to 255.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            with suppress(ImageCms.PyCMSError):
                image = ImageCms.profileToProfile(
                    image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
                )
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise RecordError(f"{name} has over {MOST_PIXELS:,} pixels. Scale it down") from None
    except Image.UnidentifiedImageError:
        raise RecordError(f"{name} is damaged, or is not one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        raise RecordError(f"{name} is damaged ({first_line(error)})") from None


def name_of(source: Path | bytes) -> str:
    return f"the image {source}" if isinstance(source, Path) else "an embedded image"


def download(url: str) -> bytes:
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with urlopen(url, timeout=30) as response:
            return response.read(MOST_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise RecordError(f"the image {brief(url)} could not be downloaded ({first_line(error)})") from None
