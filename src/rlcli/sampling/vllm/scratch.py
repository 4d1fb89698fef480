"""The folder through which weights reach a server: in shared memory if it can be."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rlcli.sampling.vllm.client import RequestRefused
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.standalone.rlcli_gate import SIGHT_ROUTE

SHARED_MEMORY = Path("/dev/shm")
SPARE_ROOM = 1.2


@dataclass(frozen=True)
class Scratch:
    path: Path
    place: str  # For the user.


@contextmanager
def scratch_for(connection: Connection, size: int) -> Iterator[Scratch]:
    """The fastest folder that has room for so many bytes and that the server sees."""
    for parent, place in ((SHARED_MEMORY, "shared memory"), (Path(tempfile.gettempdir()), "the temporary folder")):
        if os.access(parent, os.W_OK) and shutil.disk_usage(parent).free > SPARE_ROOM * size:
            with _removed_however_we_end(parent) as folder:
                if _is_seen(connection, folder):
                    yield Scratch(folder, place)
                    return
    yield Scratch(connection.link.shared_folder, "files in `output_dir`")


def _is_seen(connection: Connection, folder: Path) -> bool:
    with suppress(RequestRefused):  # A server without rlcli's routes.
        return bool(connection.client.get(SIGHT_ROUTE, path=str(folder)))
    return False


@contextmanager
def _removed_however_we_end(parent: Path) -> Iterator[Path]:
    """Files in shared memory would outlast a killed run. A shell removes them when its pipe from us closes."""
    with tempfile.TemporaryDirectory(prefix="rlcli-weights-", dir=parent) as folder:
        command = ["sh", "-c", 'read -r line; rm -rf -- "$0"', folder]
        cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        try:
            yield Path(folder)
        finally:
            cleaner.kill()
            cleaner.communicate()
