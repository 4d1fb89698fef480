"""Decide which server a run uses, or where a new one listens."""

import os
import secrets
import time
from dataclasses import replace

from rlcli.config.specs import ServerSpec
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.sampling.vllm.standalone.rlcli_gate import TOKEN_VARIABLE
from rlcli.system import network
from rlcli.system.errors import UserError

USUAL_PORT = 8000


def find_servers(spec: ServerSpec) -> list[ServerRecord]:
    """Those that the config names, a cluster has placed, or `rlcli vllm-serve` runs. With none, a run starts one."""
    if not spec.servers:
        if placed := registry.placed():
            return placed
        found = _find(spec, spec.server_host, spec.server_port or spec.port)
        return [found] if found else []
    servers = []
    for address in spec.servers:
        host, _, port = address.rpartition(":")
        if int(port) >= 2**16 or not (found := _find(spec, host.strip("[]"), int(port))):
            raise UserError(f"`vllm.servers`: nothing listens at {address}. Start it with `rlcli vllm-serve`.")
        servers.append(found)
    return servers


def find_planned_servers(spec: ServerSpec) -> list[ServerRecord]:
    """As `find_servers`, but waits until an `rlcli vllm-serve` that has only just started has chosen its GPUs."""
    deadline = time.monotonic() + spec.timeout
    while any(server.is_being_planned for server in find_servers(spec)) and time.monotonic() < deadline:
        time.sleep(0.25)
    return find_servers(spec)


def _find(spec: ServerSpec, host: str | None, port: int | None) -> ServerRecord | None:
    if host and not network.can_bind(host):
        return ServerRecord(host, port or USUAL_PORT, token=_given_token())
    for record in registry.records():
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
        taken = {record.port for record in registry.records()}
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
