"""Images, from every form in which a dataset holds them to the bytes of their files."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from PIL import Image as Pillow
from PIL import UnidentifiedImageError

from rlcli.config.specs import SearchPath
from rlcli.system.errors import UserError, first_line
from rlcli.system.pictures import FORMATS, MAX_BYTES, MAX_PIXELS, TooLarge, encoded, opened, upright_rgb
from rlcli.types import Image

DOWNLOAD_SECONDS = 60

_URL = re.compile(r"https?://", re.IGNORECASE)
_BASE64 = re.compile(r"data:image/[^,]*,|(?=iVBORw0KGgo|/9j/|R0lGOD|UklGR)")  # A data URL, or a known format's start.
_FILE_NAME = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|avif|p[pg]m)$", re.IGNORECASE)


def as_image(value: Any) -> Image | None:
    """For a value that can only be a picture: one of `datasets`' Image feature, or one of Pillow's."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes | None):
        return Image(value["bytes"] or b"", value["path"]) if value["bytes"] or value["path"] else None
    if isinstance(value, Pillow.Image):
        return Image(encoded(upright_rgb(value), "PNG"))
    return None


def embedded_images(value: Any) -> Iterator[Image]:
    if image := as_image(value):
        yield image
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from embedded_images(item)


def names_an_image(text: str, search: SearchPath) -> bool:
    """Other text in a column called `image` may be the tag of a Docker image."""
    if _URL.match(text) or _BASE64.match(text) or _FILE_NAME.search(text):
        return True
    return bool(text and (file := search.find(text)) and file.is_file())


def fetch(value: Any, search: SearchPath, origin: str) -> Image:
    """The bytes of a picture that is given as a file's path, a URL, base64, bytes or an object."""
    image = as_image(value)
    if image and image.data:
        return image
    if isinstance(value, bytes):
        return Image(value)
    reference = image.path if image else value
    if not isinstance(reference, str | Path):
        raise UserError(f"{origin}: {value!r:.60} is no image. Give a file's path, a URL, base64 or bytes.")
    text = str(reference).strip()
    try:
        if start := _BASE64.match(text):
            return Image(base64.b64decode(text[start.end() :]))
        return Image(_download(text) if _URL.match(text) else _read_file(text, search), text)
    except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        cause = f"cannot read the image `{text:.200}`: {first_line(error)}"
        raise UserError(f"{origin}: {cause}. Correct it, or remove the row.") from None


def _read_file(path: str, search: SearchPath) -> bytes:
    file = search.find(path.removeprefix("file://"))
    if not file or not file.is_file():
        raise FileNotFoundError(f"it is not in {' or '.join(map(str, search.folders))}")
    with file.open("rb") as stream:
        return stream.read(MAX_BYTES + 1)


def _download(url: str) -> bytes:
    data = bytearray()
    with httpx.stream("GET", url, follow_redirects=True, timeout=DOWNLOAD_SECONDS) as response:
        for part in response.raise_for_status().iter_bytes():
            data += part
            if len(data) > MAX_BYTES:
                break
    return bytes(data)


def check_image(image: Image, origin: str) -> tuple[int, int]:
    """Decodes all of it, as only that shows a file that was cut short. Returns its width and height."""
    try:
        return upright_rgb(opened(image.data)).size
    except UnidentifiedImageError:
        cause = f"is in none of the formats {', '.join(FORMATS)}"
    except TooLarge:
        cause = f"is too large: the limits are {MAX_PIXELS:,} pixels and {MAX_BYTES // 2**20} MiB"
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        cause = f"is damaged: {first_line(error)}"
    name = f"the image `{image.path:.200}`" if image.path else "an image"
    raise UserError(f"{origin}: {name} {cause}. Replace it, or remove the row.")
