"""Which files in a folder are rlcli's. It deletes only those, and sets aside anything else that is in its way.

A model's files have names that anyone's model has, so they are listed in a record, with their sizes and times. A file
that the record lacks or describes differently is someone else's, as are all those in a folder without a record.
"""

import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

RECORD_FILE = "rlcli-record.json"
# A loader takes a folder for a model if it finds one of these.
MODEL_MARKS = ("adapter_config.json", "config.json")
# Whoever wrote them, loaders would take these for part of the folder's model.
_MODEL_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(tokenizer|special_tokens_map|added_tokens)\.json|chat_template\.jinja"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


@dataclass
class Record:
    started_at: str | None = None  # Of the run that has the folder. Its checkpoints hold the same.
    began_from: str | None = None  # Another run's checkpoint.
    model_files: dict[str, list[int]] = field(default_factory=dict)
    opening: Any = None  # What its first prompt has before the user's words, for `rlcli chat`. Older runs have None.

    @classmethod
    def read(cls, folder: Path) -> "Record":
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads((folder / RECORD_FILE).read_bytes())
            return cls(stored["started_at"], stored["began_from"], dict(stored["model_files"]), stored.get("opening"))
        return cls()

    def write(self, folder: Path) -> None:
        stored = {"started_at": self.started_at, "began_from": self.began_from, "model_files": self.model_files}
        stored["opening"] = self.opening
        draft = folder / f".{RECORD_FILE}.partial"
        draft.write_text(json.dumps(stored, indent=2))
        draft.replace(folder / RECORD_FILE)

    def lists(self, file: Path) -> bool:
        return not file.is_symlink() and self.model_files.get(file.name) == _stamp(file)


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def model_files(folder: Path, further_names: Sequence[str] = ()) -> list[Path]:
    """The files of the folder's model, with those first that make it pass for one."""
    names = {*Record.read(folder).model_files, *further_names}
    files = [file for file in sorted(folder.iterdir()) if file.name in names or _MODEL_FILE.fullmatch(file.name)]
    return sorted(files, key=lambda file: file.name not in MODEL_MARKS)


def remove_model(folder: Path, further_names: Sequence[str] = ()) -> None:
    record, others = Record.read(folder), []
    for file in model_files(folder, further_names):
        if record.lists(file):
            file.unlink()
        else:
            others.append(file)
    set_aside_together(others, folder / "superseded-files")


def install_model(draft: Path, folder: Path) -> list[str]:
    """Replace the folder's model by the one in `draft`, and return its files' names. Half of it never looks whole."""
    apply_umask(draft)
    files = sorted(draft.iterdir(), key=lambda file: (file.name in MODEL_MARKS, file.name))
    names = [file.name for file in files]
    remove_model(folder, names)
    record = Record.read(folder)
    record.model_files = {file.name: _stamp(file) for file in files if file.is_file()}
    record.write(folder)
    for file in files:
        file.rename(folder / file.name)
    return names


def apply_umask(draft: Path) -> None:
    """safetensors makes files that only their owner can read. The new folder's own mode shows the umask."""
    mode = draft.stat().st_mode & 0o666
    for file in draft.rglob("*"):
        if file.is_file():
            with suppress(OSError):  # Mounted buckets have no modes.
                file.chmod(mode)


def set_aside(path: Path) -> None:
    target = path.rename(unused(path.with_name(f"superseded-{path.name}")))
    log.info(f"Moved {path.name} to {target.name}.")


def set_aside_together(paths: Sequence[Path], folder: Path) -> None:
    if paths:
        folder = unused(folder)
        folder.mkdir()
        for path in paths:
            path.rename(folder / path.name)
        log.info(f"Moved {', '.join(path.name for path in paths)} to {folder}.")


def unused(path: Path) -> Path:
    """The path itself if nothing is there, or else one with a number."""
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}.{number}")
    return candidate
