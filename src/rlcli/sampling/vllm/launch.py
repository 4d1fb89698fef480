"""Get a server for a config: visit the one that is there, or start one and see that it ends with us."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlcli.config.schema import Config
from rlcli.planning.plan import DevicePlan
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.addresses import find_server, model_name, new_server
from rlcli.sampling.vllm.check import PROBE_TEXT, PROBE_TOKENS
from rlcli.sampling.vllm.command import ServeCommand
from rlcli.sampling.vllm.connection import Connection, Link
from rlcli.sampling.vllm.facts import Needs
from rlcli.sampling.vllm.installation import check_version, installed_version, require_executable
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.sampling.vllm.server import OwnServer, Server
from rlcli.sampling.vllm.staging import needs_staging, stage_model
from rlcli.system import network
from rlcli.system.errors import RunError

log = logging.getLogger(__name__)

LOG_FILE, TRANSFER_FOLDER = "vllm.log", ".vllm-weights"


@dataclass(frozen=True)
class ServedModel:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    parameters: int  # In a full sync.
    context_length: int | None  # The most that a request needs, if that is known.


@contextmanager
def server_for_run(config: Config, model: ServedModel, plan: DevicePlan, output: Path) -> Iterator[Connection]:
    """A new server on GPUs of its own goes on starting while the trainer loads.

    On the trainer's GPUs it must be ready, and asleep if it sleeps, before the trainer allocates anything: vLLM
    counts all memory that is taken while it starts as its own.
    """
    assert model.context_length
    folder = output.resolve() / TRANSFER_FOLDER  # Servers take turns with it.
    with ExitStack() as stack:
        shutil.rmtree(folder, ignore_errors=True)  # A killed run's.
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        server = stack.enter_context(closing(_find_or_start(config, model, plan, output, stack)))
        sleeps = plan.vllm_sleeps or (bool(config.trl.vllm_enable_sleep_mode) and not server.is_ours)
        link = Link(
            needs=Needs(model_name(config), model.context_length),
            shared_folder=folder,
            probe=model.tokenizer.encode(PROBE_TEXT)[: min(PROBE_TOKENS, model.context_length - 1)],
            base_parameters=model.parameters,
            has_own_gpus=_is_on_other_gpus(server.listing, plan),
            shares_gpus=plan.shares_gpus_with_vllm or sleeps,
            base_differs=config.adapter == "qlora" or needs_staging(config, model.config, model.tokenizer),
            sleeps=sleeps,
            corrects=config.corrects_sampler,
            versions_in_flight=config.rollout.versions_in_flight,
        )
        connection = Connection(server, link)
        if link.shares_gpus:
            with server.explaining_failures():
                connection.open()
                connection.sleep()
        yield connection


def _find_or_start(config: Config, model: ServedModel, plan: DevicePlan, output: Path, stack: ExitStack) -> Server:
    if listing := find_server(config):
        server = Server(listing, config.trl.vllm_server_timeout)
        if listing not in registry.placed():
            log.info(f"Using the vLLM server at {server.client.url}, which keeps its own `vllm:` settings.")
        return server
    if plan.server is None:
        raise RunError("The vLLM server that this run was planned beside has stopped. Start the run again.")
    listing = replace(new_server(config, is_shared=False), log=str(output / LOG_FILE), gpus=list(plan.server.gpus))
    stack.enter_context(registry.listed(listing))
    return start_server(config, model, listing, plan, output.resolve() / TRANSFER_FOLDER)


def start_server(
    config: Config, model: ServedModel, listing: ServerRecord, plan: DevicePlan, folder: Path
) -> OwnServer:
    assert plan.server
    executable = require_executable(config)
    version = installed_version(executable)
    if version:
        check_version(version)
    if config.trl.vllm_enable_sleep_mode and not plan.server.is_shared:
        log.info("No effect unless vLLM shares a GPU with the trainer: trl.vllm_enable_sleep_mode.")
    if config.vllm.gpu_memory_utilization and not plan.server.gpus:
        log.info("No effect on a CPU, where VLLM_CPU_KVCACHE_SPACE sets the memory: vllm.gpu_memory_utilization.")
    staged = folder / "base" if needs_staging(config, model.config, model.tokenizer) else None
    if staged:
        stage_model(config, model.tokenizer, staged)

    length = config.vllm.max_model_len or model.context_length
    assert listing.log
    Path(listing.log).write_bytes(b"")
    server = OwnServer(ServeCommand(executable, config, listing, plan.server, length, staged), version)
    log.info(f"Starting vLLM at {server.client.url} ({plan.placement}). Its log is {listing.log}.")
    return server


def _is_on_other_gpus(listing: ServerRecord, plan: DevicePlan) -> bool:
    if not plan.gpus or plan.shares_gpus_with_vllm:
        return False
    return bool(listing.gpus) if listing.gpus is not None else not network.can_bind(listing.host)
