"""A run's hold on its output folder: a lock, and the knowledge of which folder it is, whatever becomes of its name."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from rlcli.storage.ownership import unused
from rlcli.system.errors import RunError


class Claim:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._handle = os.open(path, os.O_RDONLY)

    def close(self) -> None:
        os.close(self._handle)

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks, and there a run goes on without one.
            return not isinstance(error, BlockingIOError)
        return True

    def check(self) -> None:
        """This comes before each write, as the path may by now lead to another run's folder."""
        if not self._is_at(self._path):
            moved_to = self._location()
            fate = f"moved to {moved_to}" if moved_to else "deleted"
            raise RunError(f"`output_dir`: {self._path} was {fate} during the run. Leave it in place until a run ends.")

    def safe_folder(self) -> Path:
        """Where a last checkpoint can go: the run's folder wherever it is now, or else a new one."""
        if self._is_at(self._path):
            return self._path
        if moved_to := self._location():
            return moved_to
        folder = unused(self._path)
        folder.mkdir(parents=True)
        return folder

    def _location(self) -> Path | None:
        path = Path(f"/proc/self/fd/{self._handle}").resolve()
        return path if self._is_at(path) else None

    def _is_at(self, path: Path) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._handle), path.stat())
        return False
