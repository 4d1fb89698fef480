"""Decide which server a run uses, or where a new one listens."""

import os
import secrets
import time
from dataclasses import replace

from rlcli.config.schema import Config
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.sampling.vllm.standalone.rlcli_gate import TOKEN_VARIABLE
from rlcli.system import network
from rlcli.system.errors import UserError

USUAL_PORT = 8000


def model_name(config: Config) -> str:
    """What the server calls the model: the same for every way of writing a folder's path."""
    folder = config.find(config.base_model)
    name = str(folder.resolve()) if folder else config.base_model
    return f"{name}@{config.revision_of_model}" if config.revision_of_model else name


def find_server(config: Config) -> ServerRecord | None:
    """The server that the config names, or that `rlcli vllm-serve` runs for its model. None: start one."""
    host, port = config.trl.vllm_server_host, config.trl.vllm_server_port or config.vllm.port
    if ours := [listing for listing in registry.placed() if (listing.host, listing.port) == (host, port)]:
        return ours[0]
    if host and not network.can_bind(host):
        return ServerRecord(host, port or USUAL_PORT, token=_given_token())
    for listing in registry.listings():
        if listing.port == port and not listing.is_shared:
            raise UserError(f"Another run is using the vLLM server on port {port}. Choose another port, or set none.")
        if listing.port == port or (not port and listing.is_shared and listing.model == model_name(config)):
            return replace(listing, token=listing.token or _given_token())
    if port and not network.can_bind(host or network.LOOPBACK, port):
        return ServerRecord(host or network.LOOPBACK, port, token=_given_token())
    return None


def find_planned_server(config: Config) -> ServerRecord | None:
    """As `find_server`, but waits until an `rlcli vllm-serve` that has only just started has chosen its GPUs."""
    deadline = time.monotonic() + config.trl.vllm_server_timeout
    while (listing := find_server(config)) and listing.is_being_planned and time.monotonic() < deadline:
        time.sleep(0.25)
    return listing


def one_per_server(config: Config) -> list[Config]:
    """For each of `vllm.servers`, or of those that a cluster placed, a config that names it alone."""
    configs = []
    for address in config.vllm.servers or [f"{listing.host}:{listing.port}" for listing in registry.placed()]:
        host, _, port = address.rpartition(":")
        trl = config.trl.model_copy(update={"vllm_server_host": host.strip("[]"), "vllm_server_port": int(port)})
        configs.append(config.model_copy(update={"trl": trl}))
        if int(port) >= 2**16 or find_server(configs[-1]) is None:
            raise UserError(f"`vllm.servers`: nothing listens at {address}. Start it with `rlcli vllm-serve`.")
    return configs or [config]


def new_server(config: Config, is_shared: bool) -> ServerRecord:
    host = config.vllm.host or network.LOOPBACK
    if not network.can_bind(host):
        raise UserError(f"`vllm.host`: {host} is not an address of this machine. Remove it to use {network.LOOPBACK}.")
    if is_shared:
        port = config.vllm.port or config.trl.vllm_server_port
    else:
        port = config.trl.vllm_server_port or config.vllm.port
    if port and not network.can_bind(host, port):
        raise UserError(f"Port {port} is in use. Choose another, or set none.")
    if not port:
        taken = {listing.port for listing in registry.listings()}
        port = USUAL_PORT if is_shared and network.can_bind(host, USUAL_PORT) else network.free_port()
        while port in taken:
            port = network.free_port()
    is_open = is_shared and network.is_loopback(host)
    token = _given_token() or ("" if is_open else secrets.token_urlsafe(32))
    return ServerRecord(host, port, model_name(config), is_shared, token=token)


def _given_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "")
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise UserError(f"{TOKEN_VARIABLE} may hold only printable ASCII, without spaces or line ends.")
    return token
