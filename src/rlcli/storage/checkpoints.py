"""Checkpoint folders: what is in one, when it is whole, and how it is published. docs/checkpoints.md has the format."""

import json
import logging
import os
import re
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rlcli.system.errors import UserError, first_line

log = logging.getLogger(__name__)

FORMAT = 1
STATE_FILE = "state.json"
LOOP_FILE = "loop.json"


class DamagedCheckpoint(UserError):
    """Files are missing or differ from those that were written."""


@dataclass(frozen=True)
class Progress:
    """Where a run stands. The schedule and every random stream follow from it."""

    step: int
    data_position: int
    data_fingerprint: str
    has_optimizer: bool
    config: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress


def numbered(folder: Path) -> list[tuple[int, Path]]:
    """The checkpoints in a run's folder with their steps, oldest first."""
    paths = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((int(path.name.removeprefix("checkpoint-")), path) for path in paths)


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        state = json.loads((path / STATE_FILE).read_text(encoding="utf-8"))
        if state["format"] > FORMAT:
            raise UserError(f"{path} has format {state['format']}, but this rlcli reads up to {FORMAT}. Upgrade it.")
        names = list(state["checksums"])
        for name, checksum in zip(names, _checksums([path / name for name in names]), strict=True):
            if checksum != state["checksums"][name]:
                raise ValueError(f"{name} has changed since it was written")
        return Checkpoint(path, Progress(**state["progress"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{path} is not a whole rlcli checkpoint: {first_line(error)}.") from None


def newest_whole(folder: Path) -> Checkpoint | None:
    found = numbered(folder)
    for _, path in reversed(found):
        try:
            return open_checkpoint(path)
        except DamagedCheckpoint as damage:
            log.warning(str(damage))
    if found:
        raise UserError(f"No checkpoint in {folder} is whole. Choose another `output_dir`, or start anew.")
    return None


def publish(draft: Path, progress: Progress) -> Path:
    """Give a written checkpoint its name, once all of it is on the disk."""
    files = sorted(draft.iterdir())
    checksums = dict(zip((file.name for file in files), _checksums(files), strict=True))
    state = {"format": FORMAT, "progress": asdict(progress), "checksums": checksums}
    (draft / STATE_FILE).write_text(json.dumps(state, indent=2), encoding="utf-8")
    # The logs too: a checkpoint must not get ahead of them.
    for path in [*draft.iterdir(), draft, *draft.parent.glob("*.jsonl")]:
        _flush(path)
    published = draft.rename(draft.with_name(f"checkpoint-{progress.step}"))
    _flush(published.parent)
    return published


def prune(folder: Path, keep: int) -> None:
    for _, path in numbered(folder)[:-keep] if keep else []:
        # Renamed first, so that a kill meanwhile leaves no half of it under its name.
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.partial")), ignore_errors=True)


def set_aside_later(folder: Path, step: int) -> None:
    """Checkpoints beyond the step that a run resumes from belong to another history, but are not ours to delete."""
    for number, path in numbered(folder):
        if number > step:
            name = f"superseded-{path.name}"
            while path.with_name(name).exists():
                name += "_"
            path.rename(path.with_name(name))
            log.info(f"Moved {path.name} to {name}.")


def _checksums(files: list[Path]) -> list[int]:
    def crc32(path: Path) -> int:
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(2**24):
                checksum = zlib.crc32(block, checksum)
        return checksum

    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(crc32, files))


def _flush(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
