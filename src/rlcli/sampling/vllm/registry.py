"""Find the servers that a run should use, or choose where a new one listens.

rlcli keeps a record of each server that it runs for this user on this machine, in a file named after its port. The
file counts only while its owner holds a lock on it, so a killed owner leaves nothing stale.
"""

import fcntl
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from rlcli.config.specs import ServerSpec
from rlcli.sampling.vllm.standalone.rlcli_gate import TOKEN_VARIABLE
from rlcli.system import network
from rlcli.system.errors import UserError

PLACED_VARIABLE = "RLCLI_SECRET_SERVERS"

USUAL_PORT = 8000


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


def find_servers(spec: ServerSpec) -> list[ServerRecord]:
    """Those that the config names, a cluster has placed, or `rlcli vllm-serve` runs. With none, a run starts one."""
    if not spec.servers:
        if servers := placed():
            return servers
        found = _find(spec, spec.server_host, spec.server_port or spec.port)
        return [found] if found else []
    servers = []
    for address in spec.servers:
        host, _, port = address.rpartition(":")
        if int(port) >= 2**16 or not (found := _find(spec, host.strip("[]"), int(port))):
            raise UserError(f"`vllm.servers`: nothing listens at {address}. Start it with `rlcli vllm-serve`.")
        servers.append(found)
    return servers


def server_at(address: str) -> ServerRecord:
    """With its token, if it is one of rlcli's on this machine or the environment gives one."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    ours = (record.token for record in records() if record.port == int(port) and network.can_bind(host))
    return ServerRecord(host, int(port), token=next(ours, "") or _given_token())


def find_planned_servers(spec: ServerSpec) -> list[ServerRecord]:
    """As `find_servers`, but waits until an `rlcli vllm-serve` that has only just started has chosen its GPUs."""
    deadline = time.monotonic() + spec.timeout
    while any(server.is_being_planned for server in find_servers(spec)) and time.monotonic() < deadline:
        time.sleep(0.25)
    return find_servers(spec)


def _find(spec: ServerSpec, host: str | None, port: int | None) -> ServerRecord | None:
    if host and not network.can_bind(host):
        return ServerRecord(host, port or USUAL_PORT, token=_given_token())
    for record in records():
        if record.port == port and not record.is_shared:
            raise UserError(f"Another run is using the vLLM server on port {port}. Choose another port, or set none.")
        if record.port == port or (not port and record.is_shared and record.model == spec.model_name):
            return replace(record, token=record.token or _given_token())
    if port and not network.can_bind(host or network.LOOPBACK, port):
        return ServerRecord(host or network.LOOPBACK, port, token=_given_token())
    return None


def new_server(spec: ServerSpec, is_shared: bool) -> ServerRecord:
    host = spec.host or network.LOOPBACK
    if not network.can_bind(host):
        raise UserError(f"`vllm.host`: {host} is not an address of this machine. Remove it to use {network.LOOPBACK}.")
    port = (spec.port or spec.server_port) if is_shared else (spec.server_port or spec.port)
    if port and not network.can_bind(host, port):
        raise UserError(f"Port {port} is in use. Choose another, or set none.")
    if not port:
        taken = {record.port for record in records()}
        port = USUAL_PORT if is_shared and network.can_bind(host, USUAL_PORT) else network.free_port()
        while port in taken:
            port = network.free_port()
    is_open = is_shared and network.is_loopback(host)
    token = _given_token() or ("" if is_open else secrets.token_urlsafe(32))
    return ServerRecord(host, port, spec.model_name, is_shared, token=token)


def _given_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "")
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise UserError(f"{TOKEN_VARIABLE} may hold only printable ASCII, without spaces or line ends.")
    return token
