"""The Ray actor that holds one process's resources, and runs that process as its child.

A child, and not the actor itself, so that it has a main thread for signals and the same start as under torchrun.
"""

import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import ray

from rlcli.config.schema import Config
from rlcli.launch.cluster.shipping import PACKAGE
from rlcli.launch.mailbox import Ending, Mailbox
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system import network
from rlcli.system.watchdog import WatchedProcess
from rlcli.workers.importing import SHIPPED_CODE_VARIABLE


@dataclass(frozen=True)
class Location:
    node: str
    address: str
    free_port: int
    gpus: list[str]
    cores: int  # Of the whole node.


@dataclass(frozen=True)
class Status:
    printed: str
    ending: Ending | None
    has_vanished: bool


class ProcessActor:
    def __init__(self) -> None:
        self._scratch = TemporaryDirectory(prefix="rlcli-")
        self._mailbox = Mailbox(Path(self._scratch.name))
        self._console = self._mailbox.folder / "console"
        self._bytes_told = 0
        self._address: str = ray.util.get_node_ip_address()
        self._process: WatchedProcess | None = None

    def location(self) -> Location:
        node, gpus = ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]
        return Location(node, self._address, network.free_port(self._address), gpus, len(os.sched_getaffinity(0)))

    def sees(self, path: Path) -> bool:
        return path.exists()

    def start(self, config: Config, variables: Mapping[str, str], server: ServerRecord | None = None) -> None:
        """`config.search_paths` must begin with the launcher's working directory."""
        self._mailbox.put_config(config)
        if server:
            self._mailbox.put_server(server)
        defaults = {}
        if interface := network.interface_of(self._address):  # gloo would go by the host's name, often loopback.
            defaults["GLOO_SOCKET_IFNAME"] = interface
        if (shipped := find_spec(PACKAGE)) and shipped.origin:
            defaults[SHIPPED_CODE_VARIABLE] = str(Path(shipped.origin).parent)
        with suppress(OSError):
            os.chdir(config.search_paths[0])
        with self._console.open("ab") as output:
            self._process = WatchedProcess(
                self._mailbox.worker_command, {**defaults, **os.environ, **variables}, output
            )

    def status(self) -> Status:
        assert self._process
        has_exited = self._process.exit_code is not None  # Read first, or one that reports and exits seems to vanish.
        ending = next(iter(self._mailbox.endings()), None)
        with self._console.open("rb") as console:
            console.seek(self._bytes_told)
            printed = console.read()
        if not (has_exited or ending):
            printed = printed[: printed.rfind(b"\n") + 1]
        self._bytes_told += len(printed)
        return Status(printed.decode(errors="replace"), ending, has_exited and not ending)

    def interrupt(self) -> bool:
        """False if the process is not far enough to have anything to save."""
        for pid in self._mailbox.pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
                return True
        return False

    def stop(self) -> None:
        if self._process:
            self._process.stop()
        self._scratch.cleanup()
