"""Small copies of the images in logged rollouts, so that a report needs only the run's folder."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlcli.system.pictures import encoded, opened, upright_rgb
from rlcli.types import Image

THUMBNAILS = "thumbnails"
SIDE = 256
_DIGEST = re.compile(r"[0-9a-f]{64}")


def image_reference(image: Image) -> dict[str, str | None]:
    return {"sha256": image.digest, "path": image.path}


def save_thumbnails(images: Iterable[Image], folder: Path) -> None:
    for image in images:
        file = folder / THUMBNAILS / f"{image.digest}.webp"
        if not file.exists():
            picture = upright_rgb(opened(image.data))
            picture.thumbnail((SIDE, SIDE))
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(encoded(picture, "WEBP"))


def thumbnail_url(reference: dict[str, Any], folder: Path) -> str | None:
    """None if it is gone. A log may have been edited, so only a digest names a file."""
    if _DIGEST.fullmatch(reference["sha256"]):
        with suppress(OSError):
            data = (folder / THUMBNAILS / f"{reference['sha256']}.webp").read_bytes()
            return f"data:image/webp;base64,{base64.b64encode(data).decode()}"
    return None


def remove_thumbnails(folder: Path) -> None:
    """Only those that a run wrote."""
    for file in (folder / THUMBNAILS).glob("*.webp"):
        if _DIGEST.fullmatch(file.stem):
            file.unlink()
    with suppress(OSError):
        (folder / THUMBNAILS).rmdir()
