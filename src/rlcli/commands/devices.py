"""Describe a run to the planner, and get its plan."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import psutil

from rlcli.commands.prepare import Run
from rlcli.config.resolve import rewards_spec, server_spec
from rlcli.config.schedule import prompts_per_step
from rlcli.config.schema import Config
from rlcli.config.specs import Layout, ServerSpec
from rlcli.parallel.world import World
from rlcli.planning.advice import plan_or_refuse
from rlcli.planning.gpus import Gpu, visible_gpus
from rlcli.planning.model_size import ModelSize, reward_model_bytes
from rlcli.planning.plan import DevicePlan, gigabytes
from rlcli.planning.workload import Choices, RunningServer, Workload, width_of
from rlcli.sampling.vllm.addresses import find_planned_servers
from rlcli.sampling.vllm.installation import find_executable, importable_version, installed_version

log = logging.getLogger(__name__)

ASSUMED_PROMPT_LENGTH = 512
SERVER_DTYPES = {"auto": None, "half": "float16", "float": "float32"}


def plan_here(run: Run, world: World) -> DevicePlan:
    """The plan of a run that is about to start, for the GPUs of its first machine."""
    gpus = visible_gpus()
    work = describe_run(run.config, run.model_size, world.layout, gpus, run.longest_prompt)
    work = replace(on_this_machine(work, server_spec(run.config, run.model)), trainers=world.processes_per_node)
    if not run.trains:
        work = work.for_evaluation(run.model)
    plan = plan_run(work, gpus)
    check_host_memory(work, plan)
    return plan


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
        completion_length=trl.max_completion_length,
        layout=layout,
        trainers=layout.processes,
        dtype="bfloat16" if is_bfloat16 else "float32",
        is_quantised=config.adapter == "qlora",
        optimizer=config.optimizer,
        has_reference=bool(trl.beta),
        offloads=config.fsdp.offload_params and bool(gpus),
        reshards=config.fsdp.reshard_after_forward,
        uses_flash=bool(gpus) and is_bfloat16 and config.flash_attention is not False,
        reward_bytes=reward_model_bytes(rewards_spec(config)) * max(config.rewards.workers, 1) if gpus else 0,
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


def plan_run(work: Workload, gpus: Sequence[Gpu]) -> DevicePlan:
    """Raises UserError, with the changes that would help, if the run does not fit."""
    plan = plan_or_refuse(work, gpus)
    for note in plan.notes:
        log.warning(note)
    return plan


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
