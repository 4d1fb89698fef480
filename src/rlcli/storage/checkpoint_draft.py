"""A checkpoint on its way to the disk. It has a hidden name until all of it is there, so it is whole or absent."""

import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rlcli.storage.checkpoint_folders import STATE_FILE, Checksums, crc32, draft_of
from rlcli.storage.claim import Claim
from rlcli.storage.ownership import apply_umask, set_aside
from rlcli.system.errors import RunError, first_line


class CheckpointDraft:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = draft_of(path)
        self.is_abandoned = False
        self._claim = Claim(path.parent)

    @contextmanager
    def begun(self) -> Iterator[Path]:
        """The empty folder to write into. Unless that fails, `publish` must follow."""
        try:
            with self._explaining_failure():
                shutil.rmtree(self.folder, ignore_errors=True)  # An attempt that failed may have left it.
                self.folder.mkdir()
                yield self.folder
        except BaseException:
            self._claim.close()
            raise

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            self._claim.check()  # If the run's folder has moved, its old path may lead to another run's draft.
            free = shutil.disk_usage(self.path.parent).free
            shutil.rmtree(self.folder, ignore_errors=True)
            raise RunError(
                f"Cannot write {self.path}: {first_line(error)}. The disk had {free / 1e6:,.0f} MB left. Earlier "
                "checkpoints are untouched: free some space, then run the same command with --resume."
            ) from None

    def publish(self, tensor_files: Future[Checksums], state: dict[str, Any]) -> None:
        """Wait for the tensors, add `state` with the checksums, and give the checkpoint its name."""
        with closing(self._claim), self._explaining_failure():
            checksums = tensor_files.result()
            if self.is_abandoned:  # By now a resumed run may have cut the logs back to an earlier step.
                return
            self._claim.check()
            others = [file for file in self.folder.iterdir() if file.name not in checksums]
            checksums = checksums | {file.name: crc32(file) for file in others}
            state = state | {"checksums": dict(sorted(checksums.items()))}
            (self.folder / STATE_FILE).write_text(json.dumps(state, indent=2), encoding="utf-8")
            apply_umask(self.folder)
            # Each process has flushed its tensors. The logs are flushed, as a checkpoint must not get ahead of them.
            logs = filter(Path.is_file, self.path.parent.glob("*.jsonl"))
            for written in [*others, self.folder / STATE_FILE, self.folder, *logs]:
                _flush(written)
            if os.path.lexists(self.path):
                set_aside(self.path)
            self.folder.rename(self.path)
            _flush(self.path.parent)


def _flush(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
