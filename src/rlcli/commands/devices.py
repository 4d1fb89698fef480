"""Describe a run to the planner and get its plan, and choose the number of processes if the user has not."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import psutil

from rlcli.commands.choices import with_adapters_own_settings, with_sampler_chosen
from rlcli.commands.run import Run
from rlcli.commands.teacher import measure_teacher, teacher_size
from rlcli.config.keys import with_settings
from rlcli.config.resolve import model_spec, rewards_spec, room_for_completion, server_spec
from rlcli.config.schedule import fewest_processes, make_layout, prompts_per_step
from rlcli.config.schema import Config
from rlcli.config.specs import Layout, ServerSpec
from rlcli.models.hardware import host_memory_bytes
from rlcli.models.loading import load_model_config
from rlcli.parallel.world import World
from rlcli.planning.plan import DevicePlan, DoesNotFit, Gpu, gigabytes, visible_gpus
from rlcli.planning.planner import plan_devices, plan_or_refuse
from rlcli.planning.workload import (
    Choices,
    ModelSize,
    RunningServer,
    Workload,
    measure_model,
    reward_model_bytes,
    width_of,
)
from rlcli.sampling.vllm.command import find_executable, importable_version, installed_version
from rlcli.sampling.vllm.registry import ServerRecord, find_planned_servers
from rlcli.system import network
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)

ASSUMED_PROMPT_LENGTH = 512
SERVER_DTYPES = {"auto": None, "half": "float16", "float": "float32"}


def plan_here(run: Run, world: World) -> DevicePlan:
    """The plan of a run that is about to start, for the GPUs of its first machine."""
    gpus = visible_gpus()
    work = with_data_of(run, describe_run(run.config, run.model_size, world.layout, gpus))
    work = replace(on_this_machine(work, server_spec(run.config, run.model)), trainers=world.processes_per_node)
    if not run.trains:
        work = work.for_evaluation(run.model)
    plan = plan_or_refuse(work, gpus)
    check_host_memory(work, plan)
    return plan


def with_data_of(run: Run, work: Workload) -> Workload:
    """With the lengths that only the data tells, and the teacher that this command really loads."""
    work = replace(work, prompt_length=run.longest_prompt, teacher=None)
    if run.teacher:
        work = replace(work, teacher_context=run.teacher.longest_prompt - run.longest_prompt)
    if run.teacher and (model := run.teacher.model):
        work = replace(work, teacher=measure_teacher(model))
    if run.warm_start:
        longest = int(run.warm_start.examples.lengths.max())
        work = replace(work, examples=run.warm_start.schedule.prompts_per_step, example_length=longest)
    return work


def describe_run(
    config: Config, size: ModelSize, layout: Layout, gpus: Sequence[Gpu], longest_prompt: int | None = None
) -> Workload:
    """As far as the config says. `longest_prompt` is left out where the data is not at hand."""
    trl, vllm = config.trl, config.vllm
    is_bfloat16 = config.bf16 is True
    if gpus:
        is_bfloat16 = bool(config.bf16) and all(gpu.has_bfloat16 for gpu in gpus)
    choices = Choices(
        use_vllm=trl.use_vllm,
        pack_length=config.pack_length,
        gradient_checkpointing=config.fsdp.activation_checkpointing or config.gradient_checkpointing,
        sleeps=trl.vllm_enable_sleep_mode,
        memory_share=vllm.gpu_memory_utilization,
        tensor_parallel_size=vllm.tensor_parallel_size,
        data_parallel_size=vllm.data_parallel_size,
    )
    return Workload(
        model=size,
        prompts=prompts_per_step(config, layout.data_parallel_size),
        group_size=trl.num_generations,
        prompt_length=longest_prompt or config.sequence_len or ASSUMED_PROMPT_LENGTH,
        completion_length=room_for_completion(config),
        layout=layout,
        trainers=layout.processes,
        dtype="bfloat16" if is_bfloat16 else "float32",
        is_quantised=config.adapter == "qlora" or size.is_stored_in_four_bits,
        optimizer=config.optimizer,
        has_reference=bool(trl.beta) and config.has_rl,
        offloads=config.fsdp.offload_params and bool(gpus),
        reshards=config.fsdp.reshard_after_forward is not False,
        may_keep_weights=not config.fsdp.reshard_after_forward,
        host_bytes=host_memory_bytes(),
        uses_flash=bool(gpus) and is_bfloat16 and config.flash_attention is not False,
        reward_bytes=reward_model_bytes(rewards_spec(config)) * max(config.rewards.workers, 1) if gpus else 0,
        teacher=teacher_size(config),
        is_own_teacher=config.has_rl and config.teacher is not None and config.teacher.is_the_policy,
        choices=choices,
        running_server=RunningServer() if config.chooses_servers and trl.vllm_mode != "colocate" else None,
        colocates=trl.vllm_mode == "colocate",
        samples_during_update=bool(config.rollout.async_steps),
        server_dtype=SERVER_DTYPES.get(vllm.dtype, vllm.dtype),
        server_context=vllm.max_model_len,
    )


def on_this_machine(work: Workload, server: ServerSpec) -> Workload:
    """With what this machine adds: a server that is already running, and the vLLM that is installed."""
    if work.choices.use_vllm is False:
        return replace(work, running_server=None)
    if found := find_planned_servers(server):
        running = RunningServer(tuple(found[0].gpus or ()), found[0].memory_share, found[0].sleeps)
        return replace(work, running_server=running)
    executable = find_executable(server)
    version = installed_version(executable) if executable else None
    return replace(work, running_server=None, can_use_nccl=bool(version) and version == importable_version())


def as_placed_by_ray(work: Workload, gpus: Sequence[Gpu]) -> tuple[Workload, list[Gpu]]:
    """If the cluster has them, Ray gives a server just the GPUs that its parallel sizes name, on any node."""
    split, replicas = work.choices.tensor_parallel_size or 1, work.choices.data_parallel_size or 1
    reserved = work.trainers + split * replicas
    if work.colocates or reserved > len(gpus):
        return work, list(gpus)
    choices = replace(work.choices, tensor_parallel_size=split, data_parallel_size=replicas)
    return replace(work, choices=choices), [replace(gpu, node=0) for gpu in gpus[:reserved]]


def check_host_memory(work: Workload, plan: DevicePlan) -> None:
    """A sleeping server keeps a copy of the weights in the host's memory for each replica, unless all are sent anew."""
    server = plan.server
    if not (server and server.sleeps and server.loads_adapters):
        return
    needed = server.data_parallel_size * work.model.base * width_of(server.dtype)
    if needed > (available := psutil.virtual_memory().available):
        log.warning(
            f"While vLLM sleeps it keeps {gigabytes(needed)} GB of weights in this machine's RAM, of which "
            f"{gigabytes(available)} GB are free. If the run is killed, lower `vllm.data_parallel_size`."
        )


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
