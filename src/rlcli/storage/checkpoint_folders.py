"""The `checkpoint-<step>` folders of a run: which are there, which are its own, and how they are removed."""

import json
import re
import shutil
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlcli.storage.ownership import set_aside, set_aside_together

STATE_FILE = "state.json"
BLOCK_BYTES = 2**24

Checksums = dict[str, int]  # By the name of the file.


def numbered(folder: Path) -> list[tuple[int, Path]]:
    """The checkpoints in a run's folder with their steps, oldest first."""
    paths = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((int(path.name.removeprefix("checkpoint-")), path) for path in paths)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def is_own(path: Path, started_at: str | None) -> bool:
    """Whether the run that started then wrote this folder, under this name. None stands for any run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        state = _state(path)
        progress = state["progress"]
        is_same_run = started_at is None or progress.get("started_at") in (started_at, None)  # Format 1 has none.
        has_own_name = path.name == f"checkpoint-{progress['step']}"
        return is_same_run and has_own_name and "checksums" in state and not path.is_symlink()
    return False


def _state(path: Path) -> Any:
    return json.loads((path / STATE_FILE).read_bytes())


def prune(folder: Path, started_at: str, keep: int, protected: Collection[Path]) -> None:
    """A `keep` of 0 keeps all. Protected checkpoints stay beyond that number."""
    own = [path for _, path in numbered(folder) if is_own(path, started_at)]
    for path in own[:-keep]:
        if path not in protected:
            _remove(path)


def remove_all(folder: Path, started_at: str | None) -> None:
    """Those of others are renamed, or a new run would resume from them."""
    for _, path in numbered(folder):
        if is_own(path, started_at):
            _remove(path)
        else:
            set_aside(path)


def set_aside_later(folder: Path, step: int) -> None:
    """Checkpoints beyond the step that a run resumes from belong to another history, but are not ours to delete."""
    for number, path in numbered(folder):
        if number > step:
            set_aside(path)


def _remove(path: Path) -> None:
    checksums = _state(path)["checksums"]
    others = [file for file in sorted(path.iterdir()) if file.name != STATE_FILE and not _is_listed(file, checksums)]
    set_aside_together(others, path.with_name(f"kept-from-{path.name}"))
    # Renamed first, so that a kill meanwhile leaves no half of it under its name.
    shutil.rmtree(path.rename(draft_of(path)), ignore_errors=True)


def _is_listed(file: Path, checksums: Checksums) -> bool:
    if file.name not in checksums or file.is_symlink() or not file.is_file():
        return False
    # Small files are the ones that people edit, and reading the large ones would hold up training.
    return file.stat().st_size > BLOCK_BYTES or crc32(file) == checksums[file.name]
