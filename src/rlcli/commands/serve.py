"""`rlcli vllm-serve`: the server that a run would start, kept up for any number of runs."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from rlcli.commands.choices import with_adapters_own_settings
from rlcli.commands.devices import describe_run, with_default_processes
from rlcli.commands.servers import start_server, with_staged_model
from rlcli.config.resolve import model_spec, server_spec
from rlcli.config.schedule import make_layout
from rlcli.config.schema import Config
from rlcli.config.specs import Layout
from rlcli.data.renderer import load_tokenizer
from rlcli.models.loading import load_model_config
from rlcli.planning.plan import DevicePlan, Gpu, visible_gpus
from rlcli.planning.planner import plan_or_refuse
from rlcli.planning.workload import ModelSize, measure_model
from rlcli.reporting.preview import device_lines
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.command import ServeCommand, require_executable
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.sampling.vllm.server import OwnServer
from rlcli.sampling.vllm.standalone.rlcli_gate import RESTART_STATUS, TOKEN_VARIABLE
from rlcli.system.errors import RunError, UserError
from rlcli.system.event_loop import EventLoop
from rlcli.system.scratch import scratch_folder

log = logging.getLogger(__name__)


def serve(config: Config, record: ServerRecord, trainers: int | None, show: Callable[[str], None] | None) -> None:
    """Run until interrupted, leaving room for so many training processes. `show` gets each line of the server's log."""
    config = with_adapters_own_settings(config)
    model = model_spec(config)
    model_config, tokenizer = load_model_config(model), load_tokenizer(model.tokenizer)
    size = measure_model(model, model_config)
    devices = plan_server(config, size, visible_gpus(), trainers)
    planned = devices.server
    assert planned
    record = replace(record, gpus=list(planned.gpus), memory_share=planned.memory_share, sleeps=planned.sleeps)
    registry.update(record)
    if planned.is_shared:
        log.info("\n".join(["This server leaves room for training:", *device_lines(devices.as_facts())]))
    if record.token and not os.environ.get(TOKEN_VARIABLE):
        log.info(f"Only your runs on this machine know this server's token. For others, set {TOKEN_VARIABLE} on both.")
    spec = server_spec(config, model)
    command = ServeCommand(require_executable(spec), spec, model, record, planned, context_length=None)
    with scratch_folder() as scratch, closing(EventLoop()) as loop:
        command = with_staged_model(command, model_config, tokenizer, scratch)
        with closing(start_server(config, command, devices, loop)) as server:
            _follow(server, show)


def plan_server(config: Config, size: ModelSize, gpus: list[Gpu], trainers: int | None) -> DevicePlan:
    """The trainers take the first GPUs. The server takes the others if there are enough, and otherwise shares."""
    if trainers is not None:
        return _beside_trainers(config, size, gpus, trainers)
    try:
        return _beside_trainers(config, size, gpus, _usual_trainers(config, gpus))
    except UserError as refusal:
        alone = _beside_trainers(config, size, gpus, trainers=0)
        log.warning(f"This server leaves no room for training, so train on other GPUs. Beside it: {refusal}")
        return alone


def _beside_trainers(config: Config, size: ModelSize, gpus: list[Gpu], trainers: int) -> DevicePlan:
    if gpus and trainers > len(gpus):
        raise UserError(f"{trainers} processes need as many GPUs, and {len(gpus)} are visible. Count this machine's.")
    is_beside_trainers = config.trl.vllm_mode == "colocate" or trainers + config.vllm.gpu_count > len(gpus)
    if not (gpus and is_beside_trainers):
        gpus, trainers = gpus[trainers:], 0
    layout = make_layout(config, trainers) if trainers else Layout()
    work = describe_run(config, size, layout, gpus)
    choices = replace(work.choices, use_vllm=True)
    work = replace(work, trainers=trainers, choices=choices, needs_server=True, running_server=None)
    return plan_or_refuse(work, gpus)


def _usual_trainers(config: Config, gpus: list[Gpu]) -> int:
    spare = len(gpus) - config.vllm.gpu_count
    # Naming just the GPUs that the server needs is how one gives them to it alone.
    is_given_all = spare == 0 and "CUDA_VISIBLE_DEVICES" in os.environ
    if config.trl.vllm_mode != "colocate" and (spare > 0 or is_given_all):
        return spare
    return with_default_processes(config, gpus)[1]


def _follow(server: OwnServer, show: Callable[[str], None] | None) -> None:
    assert server.record.log
    is_ready = False
    with Path(server.record.log).open(errors="replace") as lines:
        while True:
            ending = server.ending()
            if show:
                for line in lines:
                    show(line.rstrip())
            if ending and server.exit_code == RESTART_STATUS:
                log.warning("A run died while it was sending weights, so vLLM restarts.")
                server.restart()
                is_ready = False
            elif ending and not server.restart_without_lora():
                if not show:
                    raise server.failure(f"vLLM {ending}")
                raise RunError(f"vLLM {ending}. Its log is above, and in {server.record.log}.")
            if not is_ready and (is_ready := server.client.is_healthy()):
                log.info(f"vLLM is ready at {server.client.url}. `rlcli train` with this config will use it.")
            time.sleep(0.25)
