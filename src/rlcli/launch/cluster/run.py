"""Join a Ray cluster, and see a run through to its end, however often a worker is lost."""

import logging
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import ray
from ray.exceptions import RayError
from rich.console import Console

from rlcli.config.keys import with_settings
from rlcli.config.resolve import model_spec, output_spec, server_spec
from rlcli.config.schedule import make_layout
from rlcli.config.schema import Config
from rlcli.launch.cluster.placement import LOSSES, PlacedProcess, Placement, Status, placed
from rlcli.launch.cluster.shipping import pack_code
from rlcli.launch.mailbox import crash_error
from rlcli.reporting.logs import RESOLVED_CONFIG
from rlcli.reporting.terminal import showing_notes
from rlcli.sampling.vllm.command import find_executable
from rlcli.sampling.vllm.registry import ServerRecord, as_environment
from rlcli.storage.run_folder import claim_folder, is_in_use
from rlcli.system import interrupts
from rlcli.system.errors import RunError, ServerLost, UserError, WorkerLost, first_line
from rlcli.system.scratch import scratch_folder
from rlcli.system.streams import surviving_lost_output
from rlcli.types import OnStep

log = logging.getLogger(__name__)

RELEASE_SECONDS = 60  # For a lost leader to let go of the output folder.
SIGHT_SECONDS = 10  # A network file system may show a new file late.
POLL_SECONDS = 0.25
ECHO_SECONDS = 3  # A trainer may report a broken connection before the loss behind it shows.
SAVE_SECONDS = 1800
# These secrets are passed as arguments, because Ray logs a runtime environment and shows it on its dashboard.
FORWARDED = ("HF_TOKEN", "WANDB_API_KEY", "RLCLI_VLLM_TOKEN")


def launch(config: Config, processes: int, on_step: OnStep) -> None:
    make_layout(config, processes)
    output = output_spec(config)
    folder = output.folder.absolute()
    if "runtime_resources" in folder.parts:  # Under `ray job submit`.
        raise UserError("`output_dir` is in Ray's copy of the working directory, which Ray deletes. Give a full path.")
    with claim_folder(output):  # Only to make it, and to refuse it early if it is in use.
        config = with_settings(config, {"output_dir": str(folder), "search_paths": list(map(str, config.folders))})
    with interrupts.handling(), surviving_lost_output(), showing_notes(Console()), _connected(config):
        gpus = ray.cluster_resources().get("GPU", 0)
        _run(_fitted_to_cluster(config, processes, gpus), processes, folder, on_step)


@contextmanager
def _connected(config: Config) -> Iterator[None]:
    if ray.is_initialized():
        raise UserError("`launcher`: rlcli joins Ray itself, to send your code. Call `ray.shutdown()` first.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with scratch_folder() as scratch:
            _join(pack_code(config, scratch))
        if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's would exit without a checkpoint.
            signal.signal(signal.SIGTERM, handler)
        yield
    except (ConnectionError, RayError) as error:
        raise RunError(f"Ray failed: {first_line(error)}. Check RAY_ADDRESS and `ray status`.") from None
    finally:
        ray.shutdown()


def _join(code: Path) -> None:
    environment = {"py_modules": [str(code)]}
    try:
        ray.init(runtime_env=environment, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except ValueError as error:
        raise UserError(
            f"Ray refused the run: {first_line(error)}. Check RAY_ADDRESS, and give a Ray job no `py_modules`."
        ) from None


def _fitted_to_cluster(config: Config, processes: int, gpus: float) -> Config:
    """The defaults that depend on hardware go by the cluster's, not by this machine's."""
    use_gpu = bool(gpus) if config.ray.use_gpu is None else config.ray.use_gpu
    use_vllm = config.trl.use_vllm
    if use_vllm is None:
        can_start_vllm = use_gpu and find_executable(server_spec(config, model_spec(config)))
        use_vllm = bool(config.vllm.servers or config.ray.vllm_servers > 1 or can_start_vllm)
    # If the config asks for servers with GPUs of their own, more nodes may yet start for them.
    asks_for_own_gpus = config.trl.vllm_mode == "server" or config.ray.vllm_servers > 1 or config.rollout.async_steps
    fits_only_trainers = processes <= gpus < processes + config.vllm.gpu_count
    if use_vllm and use_gpu and fits_only_trainers and not asks_for_own_gpus and not config.chooses_servers:
        # The first trainer plans the shared GPUs, as it does without Ray, and may find that vLLM does not fit.
        return with_settings(config, {"ray.use_gpu": use_gpu, "trl.vllm_mode": "colocate"})
    return with_settings(config, {"ray.use_gpu": use_gpu, "trl.use_vllm": use_vllm})


def _run(config: Config, processes: int, folder: Path, on_step: OnStep) -> None:
    servers = config.ray.vllm_servers if config.trl.use_vllm and not config.chooses_servers else 0
    earlier_start = _last_start(folder)
    for restart in count(1):
        try:
            with placed(config, processes, servers) as placement:
                _attempt(config, placement, on_step)
            break
        except (WorkerLost, *LOSSES) as error:
            loss = str(error) if isinstance(error, WorkerLost) else f"Ray lost a worker: {first_line(error)}."
            has_started = _last_start(folder) != earlier_start
            if restart > config.ray.max_restarts or (isinstance(error, ServerLost) and not has_started):
                raise RunError(loss) from None
        log.warning(f"Restarting the run ({restart} of {config.ray.max_restarts}). {loss}")
        if has_started:  # Until then, any checkpoints in the folder are another run's.
            config = with_settings(config, {"auto_resume_from_checkpoints": True, "overwrite_output_dir": True})
        deadline = time.monotonic() + RELEASE_SECONDS
        while is_in_use(folder) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


def _last_start(folder: Path) -> int | None:
    """A run writes this file once it has made the folder its own."""
    file = folder / RESOLVED_CONFIG
    return file.stat().st_mtime_ns if file.exists() else None


def _attempt(config: Config, placement: Placement, on_step: OnStep) -> None:
    """Start the placed processes, relay what they print, and tell a lost worker from a failure."""
    _check_shared_files(config, placement)
    servers = [_start_server(config, placement, number) for number in range(len(placement.servers))]
    ray.get([_start_trainer(config, placement, rank, servers) for rank in range(len(placement.trainers))])
    log.info(f"Ray placed the trainer on {_where(placement.trainers)}.")
    for server, worker in zip(servers, placement.servers, strict=True):
        log.info(f"Starting vLLM on {_where([worker])}. Its log is {server.log}.")
    try:
        while not _have_finished(placement.trainers, on_step):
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
    variables = {name: str(value) for name, value in like_torchrun.items()} | as_environment(servers)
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


def _have_finished(trainers: list[PlacedProcess], on_step: OnStep | None = None) -> bool:
    """Raises the earliest error, which is the cause of any others."""
    statuses = _trainer_statuses(trainers)
    if on_step:
        for row in statuses[0].steps:
            on_step(row)
    endings = [status.ending for status in statuses if status.ending]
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
