"""One try at a run: start the placed processes, relay what they print, and tell a lost worker from a failure."""

import logging
import os
import secrets
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import ray
from ray.exceptions import RayError

from rlcli.config.resolve import model_spec, output_spec, server_spec
from rlcli.config.schema import Config
from rlcli.launch.cluster.placement import LOSSES, PlacedProcess, Placement, Status
from rlcli.launch.mailbox import crash_error
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system import interrupts
from rlcli.system.errors import RunError, ServerLost, UserError, WorkerLost

log = logging.getLogger(__name__)

SIGHT_SECONDS = 10  # A network file system may show a new file late.
# These secrets are passed as arguments, because Ray logs a runtime environment and shows it on its dashboard.
FORWARDED = ("HF_TOKEN", "WANDB_API_KEY", "RLCLI_VLLM_TOKEN")

POLL_SECONDS = 0.25
ECHO_SECONDS = 3  # A trainer may report a broken connection before the loss behind it shows.
SAVE_SECONDS = 1800


def attempt(config: Config, placement: Placement) -> None:
    _check_shared_files(config, placement)
    servers = [_start_server(config, placement, number) for number in range(len(placement.servers))]
    ray.get([_start_trainer(config, placement, rank, servers) for rank in range(len(placement.trainers))])
    log.info(f"Ray placed the trainer on {_where(placement.trainers)}.")
    for server, worker in zip(servers, placement.servers, strict=True):
        log.info(f"Starting vLLM on {_where([worker])}. Its log is {server.log}.")
    try:
        while not _have_finished(placement.trainers):
            if failure := _failure_of(placement.servers):
                _save_and_stop(placement.trainers)
                raise failure
            time.sleep(POLL_SECONDS)
    except interrupts.Interrupted:
        _save_and_stop(placement.trainers)
        raise


def _check_shared_files(config: Config, placement: Placement) -> None:
    paths = output_spec(config).inputs
    with NamedTemporaryFile(dir=config.output_dir, prefix=".") as marker:
        deadline = time.monotonic() + SIGHT_SECONDS
        for key, path in ({"output_dir": Path(marker.name)} | paths).items():
            for worker in placement.everyone:
                while not ray.get(worker.actor.sees.remote(path)):
                    if time.monotonic() > deadline:
                        raise UserError(
                            f"`{key}`: the node at {worker.location.address} does not see this machine's "
                            f"{paths.get(key, config.output_dir)}. Put it on a file system that all nodes share."
                        )
                    time.sleep(POLL_SECONDS)


def _start_server(config: Config, placement: Placement, number: int) -> ServerRecord:
    worker, place = placement.servers[number], placement.servers[number].location
    file = Path(config.output_dir, f"vllm-{number}.log" if number else "vllm.log")
    record = ServerRecord(
        place.address, place.free_port, is_shared=False, log=str(file), token=secrets.token_urlsafe(32)
    )
    name, variables = server_spec(config, model_spec(config)).model_name, _variables(placement, worker) | {"RANK": "0"}
    ray.get(worker.actor.start.remote(config, variables, replace(record, model=name)))
    return replace(record, gpus=[f"{place.node}/{gpu}" for gpu in place.gpus])  # No trainer's GPU has such a name.


def _start_trainer(config: Config, placement: Placement, rank: int, servers: list[ServerRecord]) -> Any:
    worker, leader = placement.trainers[rank], placement.trainers[0].location
    neighbours = [other for other in placement.trainers if other.location.node == worker.location.node]
    like_torchrun = {
        "RANK": rank,
        "WORLD_SIZE": len(placement.trainers),
        "LOCAL_RANK": neighbours.index(worker),
        "LOCAL_WORLD_SIZE": len(neighbours),
        "MASTER_ADDR": leader.address,
        "MASTER_PORT": leader.free_port,
        "CUDA_VISIBLE_DEVICES": ",".join(gpu for neighbour in neighbours for gpu in neighbour.location.gpus),
    }
    variables = {name: str(value) for name, value in like_torchrun.items()} | registry.as_environment(servers)
    return worker.actor.start.remote(config, _variables(placement, worker) | variables)


def _variables(placement: Placement, worker: PlacedProcess) -> dict[str, str]:
    sharers = sum(other.location.address == worker.location.address for other in placement.everyone)
    variables = {
        "OMP_NUM_THREADS": str(max(1, worker.location.cores // sharers)),
        "CUDA_VISIBLE_DEVICES": ",".join(worker.location.gpus),
    }
    names = list(FORWARDED)
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:  # Within a Ray job, ours is Ray's own default of 1.
        names.append("OMP_NUM_THREADS")
    return variables | {name: os.environ[name] for name in names if name in os.environ}


def _where(workers: list[PlacedProcess]) -> str:
    return ", ".join(
        f"{place.address} ({'GPU ' + ', '.join(place.gpus) if place.gpus else 'CPU'})"
        for place in (worker.location for worker in workers)
    )


def _have_finished(trainers: list[PlacedProcess]) -> bool:
    """Raises the earliest error, which is the cause of any others."""
    endings = [status.ending for status in _trainer_statuses(trainers) if status.ending]
    endings.sort(key=lambda ending: ending.time)
    error = next((ending.error for ending in endings if ending.error), None)
    if error is None:
        return len(endings) == len(trainers)
    if isinstance(error, KeyboardInterrupt):
        raise WorkerLost("A process was told to stop.")
    if type(error) is RunError:
        time.sleep(ECHO_SECONDS)
        _trainer_statuses(trainers)  # Raises if a trainer has been lost.
    raise error


def _failure_of(servers: list[PlacedProcess]) -> Exception | None:
    try:
        ended = [status for status in _statuses(servers) if status.ending or status.has_vanished]
    except LOSSES:
        return WorkerLost("Ray lost a vLLM server.")
    if not ended:
        return None
    error = ended[0].ending and ended[0].ending.error
    if isinstance(error, UserError):
        return error
    return ServerLost(str(error) if isinstance(error, RunError) else "A vLLM server was stopped.")


def _save_and_stop(trainers: list[PlacedProcess]) -> None:
    """The leader saves a checkpoint, and then reports its own interruption, which ends the wait."""
    deadline = time.monotonic() + SAVE_SECONDS
    with suppress(UserError, RunError, RayError):
        if all(ray.get([worker.actor.interrupt.remote() for worker in trainers])):
            while not _have_finished(trainers) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)


def _trainer_statuses(trainers: list[PlacedProcess]) -> list[Status]:
    everyone = _statuses(trainers)
    for rank, status in enumerate(everyone):
        if status.has_vanished:
            raise crash_error(rank)
    return everyone


def _statuses(workers: list[PlacedProcess]) -> list[Status]:
    with interrupts.deferred():  # What has been fetched must be printed.
        everyone: list[Status] = ray.get([worker.actor.status.remote() for worker in workers])
        sys.stdout.write("".join(status.printed for status in everyone))
        sys.stdout.flush()
    return everyone
