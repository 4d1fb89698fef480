"""Between the bytes of an image file and its pixels. Reward workers import this, so it imports no heavy library."""

import warnings
from io import BytesIO

from PIL import Image as Pillow
from PIL import ImageOps

MAX_BYTES, MAX_PIXELS = 64 * 2**20, 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


class TooLarge(Exception):
    """Known from the file's header, before anything is decoded."""


def opened(data: bytes) -> Pillow.Image:
    """Its pixels are decoded when they are first used."""
    try:
        with warnings.catch_warnings(action="ignore", category=Pillow.DecompressionBombWarning):
            picture = Pillow.open(BytesIO(data), formats=FORMATS)
    except Pillow.DecompressionBombError:
        raise TooLarge from None
    if picture.width * picture.height > MAX_PIXELS or len(data) > MAX_BYTES:
        raise TooLarge
    return picture


def upright_rgb(picture: Pillow.Image) -> Pillow.Image:
    """A plain conversion would turn a transparent diagram into black on black, and a 16-bit scan all white."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        picture = picture.convert("I").point(lambda value: value / 257)
    if picture.has_transparency_data:
        picture = Pillow.alpha_composite(Pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def encoded(picture: Pillow.Image, file_format: str) -> bytes:
    file = BytesIO()
    picture.save(file, file_format, compress_level=1)
    return file.getvalue()
