"""An image file gives the picture that a viewer shows, or is refused with the reason."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from libs.data import RecordError
from libs.data.images import files

RED, WHITE = (200, 30, 30), (255, 255, 255)


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def half_transparent(mode):
    image = Image.new("RGBA", (4, 2), (*RED, 255))
    image.paste((0, 0, 0, 0), (2, 0, 4, 2))
    return image.convert(mode)


@pytest.mark.parametrize(
    ("data", "left", "right"),
    [
        (saved(Image.new("L", (4, 2), 90)), (90,) * 3, (90,) * 3),
        (saved(Image.new("1", (4, 2), 1)), WHITE, WHITE),
        (saved(Image.fromarray(np.full((2, 4), 90 * 257, np.uint16))), (90,) * 3, (90,) * 3),
        (saved(Image.new("RGB", (4, 2), RED).quantize()), RED, RED),
        (saved(Image.new("RGB", (4, 2), RED).convert("CMYK"), "JPEG", quality=100), RED, RED),
        (saved(half_transparent("RGBA")), RED, WHITE),
        (saved(half_transparent("RGBA"), "GIF"), RED, WHITE),
        (saved(half_transparent("RGBA"), "WEBP", lossless=True), RED, WHITE),
        (saved(half_transparent("LA")), (81,) * 3, WHITE),
    ],
    ids=["grey", "1 bit", "16 bits", "palette", "CMYK", "alpha", "transparent index", "WebP", "grey with alpha"],
)
def test_every_mode_gives_what_a_viewer_shows(data, left, right):
    image = files.decode(data, "it")
    assert image.mode == "RGB"
    assert np.abs(np.array([image.getpixel((0, 0)), image.getpixel((3, 0))]) - [left, right]).max() <= 2


def test_a_photo_is_turned_as_its_exif_says():
    image, exif = Image.new("RGB", (32, 16), WHITE), Image.Exif()
    image.paste(RED, (0, 0, 16, 16))
    exif[0x0112] = 6  # Turn it clockwise, so that its left half is on top.
    upright = files.decode(saved(image, "JPEG", exif=exif), "it")
    assert upright.size == (16, 32) and upright.getpixel((8, 4))[1] < 60 < upright.getpixel((8, 28))[1]


@pytest.mark.parametrize("side", [9000, 60000])
def test_an_enormous_image_is_refused_before_it_is_decoded(side):
    data = bytearray(saved(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(RecordError, match="has over 67,108,864 pixels"):
        files.decode(bytes(data), "it")


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_truncated_image_is_refused(form):
    data = saved(Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)), form)
    for length in (0, 10, len(data) // 2):
        with pytest.raises(RecordError, match="is damaged"):
            files.decode(data[:length], "it")


def test_postscript_is_never_run():
    with pytest.raises(RecordError, match="is not one of JPEG"):
        files.decode(saved(Image.new("RGB", (4, 4)), "EPS"), "it")
