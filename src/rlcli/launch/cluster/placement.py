"""Reserve all of a run's resources at once, with a Ray actor for each of its processes.

An actor runs its process as a child, so that the process has a main thread for signals and starts as under torchrun.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import (
    ActorUnschedulableError,
    GetTimeoutError,
    NodeDiedError,
    OutOfMemoryError,
    RayActorError,
    RayError,
)
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlcli.config.schema import Config
from rlcli.launch.cluster.shipping import PACKAGE
from rlcli.launch.mailbox import Ending, Mailbox
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system import network
from rlcli.system.errors import RunError
from rlcli.system.scratch import scratch_folder
from rlcli.system.watchdog import WatchedProcess
from rlcli.workers.importing import SHIPPED_CODE_VARIABLE

log = logging.getLogger(__name__)

NOTE_AFTER_SECONDS = 5
START_SECONDS, STOP_SECONDS = 300, 30
# How Ray reports a worker or a node that is gone. An actor on a node that died just after placement never starts.
LOSSES = (RayActorError, OutOfMemoryError, NodeDiedError, ActorUnschedulableError, GetTimeoutError)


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
    steps: list[dict[str, Any]]


class ProcessActor:
    def __init__(self) -> None:
        self._scratch = ExitStack()
        self._mailbox = Mailbox(self._scratch.enter_context(scratch_folder()))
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
        self._mailbox.put_job(config, server)
        defaults = {}
        if interface := network.interface_of(self._address):  # gloo would go by the host's name, often loopback.
            defaults["GLOO_SOCKET_IFNAME"] = interface
        if (shipped := find_spec(PACKAGE)) and shipped.origin:
            defaults[SHIPPED_CODE_VARIABLE] = str(Path(shipped.origin).parent)
        with suppress(OSError):
            os.chdir(config.search_paths[0])
        environment = {**defaults, **os.environ, **variables}
        with self._console.open("ab") as output:
            self._process = WatchedProcess(self._mailbox.worker_command, environment, output)

    def status(self) -> Status:
        assert self._process
        if self._mailbox.pids():
            self._mailbox.remove_job()
        has_exited = self._process.exit_code is not None  # Read first, or a clean exit could look like a crash.
        ending = next(iter(self._mailbox.endings()), None)
        with self._console.open("rb") as console:
            console.seek(self._bytes_told)
            printed = console.read()
        if not (has_exited or ending):
            printed = printed[: printed.rfind(b"\n") + 1]
        self._bytes_told += len(printed)
        return Status(printed.decode(errors="replace"), ending, has_exited and not ending, self._mailbox.take_steps())

    def interrupt(self) -> bool:
        """False if the process is not far enough to have anything to save."""
        return self._mailbox.terminate_workers()

    def stop(self) -> None:
        if self._process:
            self._process.stop()
        self._scratch.close()


@dataclass(frozen=True)
class PlacedProcess:
    actor: Any  # Ray's handle of a ProcessActor.
    location: Location


@dataclass(frozen=True)
class Placement:
    trainers: list[PlacedProcess]  # By rank, with those of one node together.
    servers: list[PlacedProcess]

    @property
    def everyone(self) -> list[PlacedProcess]:
        return [*self.trainers, *self.servers]


@contextmanager
def placed(config: Config, processes: int, servers: int) -> Iterator[Placement]:
    bundles = [_bundle(config, gpus=1)] * processes + [_bundle(config, config.vllm.gpu_count)] * servers
    group, actors = placement_group(bundles, strategy="PACK"), []
    try:
        _wait_for(group, config, f"{processes} trainers{f' and {servers} vLLM servers' if servers else ''}")
        for index, bundle in enumerate(bundles):
            strategy = PlacementGroupSchedulingStrategy(group, index)
            actor: Any = ray.remote(ProcessActor).options(
                num_cpus=1, num_gpus=bundle.get("GPU", 0), scheduling_strategy=strategy
            )
            actors.append(actor.remote())
        locations = ray.get([actor.location.remote() for actor in actors], timeout=START_SECONDS)
        workers = list(map(PlacedProcess, actors, locations))
        on_node = Counter(location.node for location in locations[:processes])
        trainers = sorted(
            workers[:processes],
            key=lambda worker: (-on_node[worker.location.node], worker.location.address, worker.location.node),
        )
        yield Placement(trainers, workers[processes:])
    finally:
        with suppress(RayError):
            ray.wait([actor.stop.remote() for actor in actors], num_returns=len(actors), timeout=STOP_SECONDS)
            remove_placement_group(group)


def _bundle(config: Config, gpus: int) -> dict[str, float]:
    return {"CPU": 1} | ({"GPU": gpus} if config.ray.use_gpu else {})


def _wait_for(group: PlacementGroup, config: Config, whom: str) -> None:
    started, has_noted = time.monotonic(), False
    needed: Counter[str] = sum(map(Counter, group.bundle_specs), Counter())
    while not group.wait(1):
        waited = time.monotonic() - started
        state = (
            f"{_listed(needed, needed)} for {whom}. The cluster has {_listed(ray.cluster_resources(), needed)}, "
            f"of which {_listed(ray.available_resources(), needed)} are free"
        )
        if waited > config.ray.placement_timeout:
            shares = " or set `trl.vllm_mode: colocate`" if "GPU" in needed and "vLLM" in whom else ""
            raise RunError(
                f"Ray could not place {state}. Add nodes, lower --num-processes{shares}. "
                "If nodes start on demand, raise `ray.placement_timeout`."
            )
        if waited > NOTE_AFTER_SECONDS and not has_noted:
            has_noted = True
            log.info(f"Waiting up to {config.ray.placement_timeout:g} s for {state}.")


def _listed(resources: Mapping[str, float], kinds: Mapping[str, float]) -> str:
    return " and ".join(f"{resources.get(kind, 0):g} {kind}s" for kind in kinds)
