"""How many training processes a command starts when it is not told."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress

from rlcli.commands.choices import with_adapters_own_settings, with_sampler_chosen
from rlcli.commands.devices import describe_run, on_this_machine
from rlcli.config.layout import fewest_processes, make_layout
from rlcli.config.overrides import with_settings
from rlcli.config.resolve import model_spec, server_spec
from rlcli.config.schedule import prompts_per_step
from rlcli.config.schema import Config
from rlcli.models.loading import load_model_config
from rlcli.planning.gpus import Gpu, visible_gpus
from rlcli.planning.model_size import measure_model
from rlcli.planning.plan import DoesNotFit
from rlcli.planning.planner import plan_devices
from rlcli.sampling.vllm.addresses import find_planned_servers
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system import network
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)


def with_default_processes(config: Config, described: Sequence[Gpu] = (), nodes: int = 1) -> tuple[Config, int]:
    """One process for each GPU that is not vLLM's alone, as far as the layout allows.

    `described` stand in for this machine's GPUs. The config comes back with its step size fixed, so that a command
    learns the same on any machine.
    """
    is_already_launched = "WORLD_SIZE" in os.environ and not described  # By the user's own torchrun.
    if config.launcher == "ray" or is_already_launched:
        return config, 1
    gpus = described or visible_gpus()
    if not gpus:
        return config, 1
    processes = fewest = fewest_processes(config)
    if config.dp_shard_size and config.dp_replicate_size:
        return config, processes
    if nodes > 1:  # Every node must reach the same number, and only the first knows of vLLM.
        processes = _rounded_to_layout(config, nodes * len(gpus))
    else:
        with suppress(UserError):  # The run's own checks report it.
            processes = _on_one_machine(config, gpus, is_here=not described)
    if processes == fewest:
        return config, processes
    fixed = _with_fixed_step_size(config)
    if fixed is not config:
        log.info(
            f"Using {processes} GPUs for steps of {fixed.prompts_per_step} prompts. "
            f"With `--num-processes {processes}`, `micro_batch_size` counts for each of them."
        )
    return fixed, processes


def _with_fixed_step_size(config: Config) -> Config:
    if config.prompts_per_step or config.trl.generation_batch_size:
        return config
    prompts = prompts_per_step(config, make_layout(config, fewest_processes(config)).data_parallel_size)
    return with_settings(
        config, {"prompts_per_step": prompts, "micro_batch_size": None, "gradient_accumulation_steps": None}
    )


def _rounded_to_layout(config: Config, gpus: int) -> int:
    unit = fewest_processes(config)
    return max(unit, gpus // unit * unit)


def _on_one_machine(config: Config, gpus: Sequence[Gpu], is_here: bool) -> int:
    config = with_sampler_chosen(config, assumes_vllm=not is_here)
    if config.trl.use_vllm is False:
        left_to_vllm = [0]
    elif is_here and (servers := find_planned_servers(server_spec(config, model_spec(config)))):
        left_to_vllm = [max(_held_by(server, gpus) for server in servers)]
    elif config.chooses_servers:
        left_to_vllm = [0]
    else:
        left_to_vllm = _for_a_new_server(config, len(gpus))
    counts = [_rounded_to_layout(config, len(gpus) - left) for left in left_to_vllm]
    # A process that is alone gathers no weights, so it may fit where several do not.
    counts = list(dict.fromkeys([*counts, fewest_processes(config)]))
    return counts[0] if len(counts) == 1 else _first_that_fits(config, gpus, counts, is_here)


def _held_by(server: ServerRecord, gpus: Sequence[Gpu]) -> int:
    """How many of the last GPUs a running server keeps from the trainers."""
    if server.gpus is None:  # A plain `vllm serve` on this machine may be on any of them.
        return len(gpus) if network.can_bind(server.host) else 0
    taken = [index for index, gpu in enumerate(gpus) if gpu.name in server.gpus]
    is_made_to_share = server.sleeps or 0 in taken
    return len(gpus) - taken[0] if taken and not is_made_to_share else 0


def _for_a_new_server(config: Config, gpus: int) -> list[int]:
    """How many GPUs it might have to itself, best first."""
    vllm = config.vllm
    is_sized = vllm.tensor_parallel_size or vllm.data_parallel_size
    own = [vllm.gpu_count] if is_sized else [gpus // 2, vllm.gpu_count]
    wants_its_own = config.trl.vllm_mode == "server" or config.rollout.async_steps
    return [*own, 0] if wants_its_own else [0, *own]


def _first_that_fits(config: Config, gpus: Sequence[Gpu], counts: Sequence[int], is_here: bool) -> int:
    """The first count that has room for vLLM, or else the first that fits. If none does, the run will say why."""
    config = _with_fixed_step_size(with_adapters_own_settings(config))
    model = model_spec(config)
    size = measure_model(model, load_model_config(model))
    plans = {}
    for count in counts:
        work = describe_run(config, size, make_layout(config, count), gpus)
        if is_here:
            work = on_this_machine(work, server_spec(config, model))
        with suppress(DoesNotFit):
            plans[count] = plan_devices(work, gpus)
    with_vllm = [count for count, plan in plans.items() if plan.uses_vllm]
    return [*with_vllm, *plans, *counts][0]
