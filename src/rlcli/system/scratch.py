"""Temporary folders that the next run clears away if their owner was killed.

The owner holds a lock on its folder, which the kernel releases however the owner ends.
"""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")


def _suffix() -> str:
    """Machines may share a temporary folder without seeing each other's locks."""
    return f".{socket.gethostname()}.scratch"


@contextmanager
def scratch_folder(parent: Path | None = None, prefix: str = "rlcli-") -> Iterator[Path]:
    unlocked = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with _opened(unlocked) as handle:
        with suppress(OSError):  # Where there are no locks, no other run can take one and clear the folder either.
            fcntl.flock(handle, fcntl.LOCK_EX)
        # It gets the name that others look for only once it is locked.
        folder = unlocked.rename(unlocked.with_name(unlocked.name + _suffix()))
        try:
            yield folder
        finally:
            _remove(folder)


def clear_abandoned() -> None:
    for parent in (Path(tempfile.gettempdir()), SHARED_MEMORY):
        for folder in parent.glob(f"rlcli-*{_suffix()}"):
            with suppress(OSError), _opened(folder) as handle:
                if os.fstat(handle).st_uid == os.getuid():
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This raises while the owner lives.
                    _remove(folder)


def _remove(folder: Path) -> None:
    # The Python tool's code may have made folders that cannot be listed.
    for parent, inner, _ in os.walk(folder):
        for path in (Path(parent, name) for name in inner):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield handle
    finally:
        os.close(handle)
