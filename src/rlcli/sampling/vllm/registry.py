"""The servers that rlcli runs for this user on this machine, so that runs can find them and keep clear of them.

A server has one file, named after its port. The file counts only while its owner holds a lock on it, so a
killed owner leaves nothing stale.
"""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rlcli.system.errors import UserError

PLACED_VARIABLE = "RLCLI_SECRET_SERVERS"


@dataclass(frozen=True)
class ServerRecord:
    host: str
    port: int
    model: str = ""
    is_shared: bool = True  # From `rlcli vllm-serve`, and not one run's own.
    log: str | None = None
    gpus: list[str] | None = None
    token: str = field(default="", repr=False)
    memory_share: float = 0.0  # Of each of those GPUs.
    sleeps: bool = False

    @property
    def is_being_planned(self) -> bool:
        """`rlcli vllm-serve` lists itself with its log at once, and adds its GPUs when it has read the model."""
        return self.is_shared and self.log is not None and self.gpus is None


def as_environment(servers: list[ServerRecord]) -> dict[str, str]:
    """Tells a trainer on any machine of the servers that were placed for it. The name marks the value as secret."""
    return {PLACED_VARIABLE: json.dumps([asdict(server) for server in servers])}


def placed() -> list[ServerRecord]:
    return [ServerRecord(**fields) for fields in json.loads(os.environ.get(PLACED_VARIABLE, "[]"))]


@contextmanager
def registered(record: ServerRecord) -> Iterator[None]:
    """List a server, and reserve its port: vLLM takes a minute to start listening on it."""
    path = _folder() / f"{record.port}.json"
    with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another rlcli server has port {record.port}. Choose another, or set none.") from None
        update(record)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def update(record: ServerRecord) -> None:
    (_folder() / f"{record.port}.json").write_text(json.dumps(asdict(record)))


def log_path(port: int) -> Path:
    return _folder() / f"{port}.log"


def records() -> list[ServerRecord]:
    found = []
    for path in sorted(_folder().glob("*.json")):
        with suppress(FileNotFoundError, ValueError, TypeError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(ServerRecord(**json.load(file)))
    return found


def _folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"rlcli-servers-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:  # It holds tokens.
        raise UserError(f"{folder} is open to other users. Remove it, or point TMPDIR elsewhere.")
    return folder
