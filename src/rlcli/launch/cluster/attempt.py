"""One try at a run: check what the nodes see, and start the placed processes."""

import logging
import os
import secrets
import time
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import ray

from rlcli.config.resolve import model_spec, output_spec, server_spec
from rlcli.config.schema import Config
from rlcli.launch.cluster.placement import PlacedProcess, Placement
from rlcli.launch.cluster.supervising import supervise
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)

SIGHT_SECONDS = 10  # A network file system may show a new file late.
# They go in a call, as a runtime environment is logged and shown on Ray's dashboard.
FORWARDED = ("HF_TOKEN", "WANDB_API_KEY", "RLCLI_VLLM_TOKEN")


def attempt(config: Config, placement: Placement) -> None:
    _check_sight(config, placement)
    servers = [_start_server(config, placement, number) for number in range(len(placement.servers))]
    ray.get([_start_trainer(config, placement, rank, servers) for rank in range(len(placement.trainers))])
    log.info(f"Ray placed the trainer on {_where(placement.trainers)}.")
    for server, worker in zip(servers, placement.servers, strict=True):
        log.info(f"Starting vLLM on {_where([worker])}. Its log is {server.log}.")
    supervise(placement)


def _check_sight(config: Config, placement: Placement) -> None:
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
                    time.sleep(0.25)


def _start_server(config: Config, placement: Placement, number: int) -> ServerRecord:
    worker, place = placement.servers[number], placement.servers[number].location
    file = Path(config.output_dir, f"vllm-{number}.log" if number else "vllm.log")
    record = ServerRecord(
        place.address, place.free_port, is_shared=False, log=str(file), token=secrets.token_urlsafe(32)
    )
    name, variables = server_spec(config, model_spec(config)).model_name, _variables(placement, worker) | {"RANK": "0"}
    ray.get(worker.actor.start.remote(config, variables, replace(record, model=name)))
    return replace(record, gpus=[f"{place.node}/{gpu}" for gpu in place.gpus])  # Apart from any trainer's.


def _start_trainer(
    config: Config, placement: Placement, rank: int, servers: list[ServerRecord]
) -> "ray.ObjectRef[None]":
    worker, leader = placement.trainers[rank], placement.trainers[0].location
    neighbours = placement.neighbours(worker)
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
    started: ray.ObjectRef[None] = worker.actor.start.remote(config, _variables(placement, worker) | variables)
    return started


def _variables(placement: Placement, worker: PlacedProcess) -> dict[str, str]:
    sharers = sum(other.location.address == worker.location.address for other in placement.everyone)
    own = {"OMP_NUM_THREADS": str(max(1, worker.location.cores // sharers))}
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:  # Within a Ray job, ours is Ray's own default of 1.
        own["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", own["OMP_NUM_THREADS"])
    own["CUDA_VISIBLE_DEVICES"] = ",".join(worker.location.gpus)
    return own | {name: os.environ[name] for name in FORWARDED if name in os.environ}


def _where(workers: list[PlacedProcess]) -> str:
    return ", ".join(
        f"{place.address} ({'GPU ' + ', '.join(place.gpus) if place.gpus else 'CPU'})"
        for place in (worker.location for worker in workers)
    )
