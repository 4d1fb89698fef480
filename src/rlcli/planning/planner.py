"""Decide who samples where, and how the memory of each GPU is divided.

A step has two phases. While sampling, the trainer holds its weights and its optimiser's state, and the sampler has the
rest. During the update, the trainer adds gradients and activations, and a server on the same GPU sleeps, unless there
is room for both.

When a run does not fit, the single changes with which it would are found by planning each of them.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from rlcli.config.specs import Layout
from rlcli.planning import memory, serving, traffic, training
from rlcli.planning.plan import DevicePlan, DoesNotFit, Gpu, GpuPlan, Rows, Use, copies_of
from rlcli.planning.workload import CONFIG_KEYS, RunningServer, Workload
from rlcli.sampling.vllm.command import ServerPlan
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)

LARGEST_SHARE = 0.9  # Of a GPU's memory, for vLLM.
USUAL_RANK = 16
MORE_GPUS = (2, 4, 8, 16, 32, 64)
SHORTEST_COMPLETION = 128

Change = tuple[str, Workload, Sequence[Gpu]]


def plan_devices(work: Workload, gpus: Sequence[Gpu]) -> DevicePlan:
    """With no GPUs the plan is for a CPU, whose memory is not divided. Raises DoesNotFit."""
    plan = _divide(work, gpus)
    if work.layout.processes == 1 or not work.trains:
        return plan
    return traffic.with_least_traffic(work, plan, lambda keeping: _divide(keeping, gpus))


def _divide(work: Workload, gpus: Sequence[Gpu]) -> DevicePlan:
    if not gpus:
        return _on_cpu(work)
    if work.running_server:
        return _beside_running_server(work, gpus, work.running_server)
    if work.choices.use_vllm is False:
        return _with_builtin_sampler(work, gpus)
    try:
        return _with_vllm(work, gpus)
    except DoesNotFit as obstacle:
        if work.choices.demand_vllm or work.needs_server:
            raise
        plan = _with_builtin_sampler(work, gpus)
        note = f"vLLM does not fit, so the built-in sampler is used, which is several times slower. {obstacle}"
        return replace(plan, warning=note)


def _on_cpu(work: Workload) -> DevicePlan:
    rows = training.cpu_rows(work)
    plan = DevicePlan(rows, memory.update(work, rows), uses_vllm=bool(work.choices.use_vllm or work.running_server))
    if work.running_server or not plan.uses_vllm:
        return plan
    server = serving.bare_server(work, [])
    return replace(plan, server=server, route=_route(work, server))


def _with_builtin_sampler(work: Workload, gpus: Sequence[Gpu]) -> DevicePlan:
    rows = _fit_update(work, gpus, vllm_bytes={})
    held = memory.resident(work) | {"sampler's weights": memory.sampler_weights(work)}
    tightest = min(gpus[: work.trainers], key=lambda gpu: _room(work, gpus, gpu))
    room, one_group = _room(work, gpus, tightest) - sum(held.values()), training.wave_bytes(work, groups=1)
    if one_group > room:
        parts = held | {"cache": one_group} | _overhead(work, gpus, tightest)
        raise training.too_large("Sampling one group", parts, tightest)
    wave = training.choose_wave(work, room)
    gpu_plans = _gpu_plans(work, gpus, rows, sum(held.values()) + wave, awake={}, during_update={})
    return DevicePlan(rows, memory.update(work, rows), uses_vllm=False, wave_bytes=wave, gpus=gpu_plans)


def _beside_running_server(work: Workload, gpus: Sequence[Gpu], running: RunningServer) -> DevicePlan:
    is_shared = any(gpu.name in running.gpus for gpu in gpus[: work.trainers])
    sleeps = is_shared and running.sleeps and _may_sleep(work)
    server = replace(
        serving.bare_server(work, gpus),
        gpus=running.gpus,
        memory_share=running.memory_share,
        is_shared=is_shared,
        sleeps=sleeps,
    )
    return replace(_around(work, gpus, server), server=None, route=None)


def _with_vllm(work: Workload, gpus: Sequence[Gpu]) -> DevicePlan:
    if (split := work.choices.tensor_parallel_size) and work.model.shape.heads % split:
        raise DoesNotFit(
            f"`vllm.tensor_parallel_size` is {split}, which does not divide the model's "
            f"{work.model.shape.heads} attention heads."
        )
    obstacles = []
    for pool in serving.pools(work, gpus):
        cramped: list[tuple[int, DevicePlan]] = []
        for layout in serving.layouts(work, pool, gpus[: work.trainers]):
            try:
                plan = _with_layout(work, gpus, layout)
            except DoesNotFit as obstacle:
                obstacles.append(obstacle)
                continue
            assert plan.server
            if serving.has_ample_cache(work, plan.server):
                return plan
            cramped.append((plan.server.cache_tokens * layout.data_parallel_size, plan))
        if cramped:
            return max(cramped, key=lambda tokens_and_plan: tokens_and_plan[0])[1]
    raise obstacles[-1]  # The last layout has the most room.


def _with_layout(work: Workload, gpus: Sequence[Gpu], server: ServerPlan) -> DevicePlan:
    """A server on the trainer's GPUs sleeps, unless staying awake costs neither of them anything."""
    if server.is_shared and not _may_sleep(work):
        return _awake(work, gpus, server)
    # With GPUs of its own, or asleep during the update, it can have all that is free while sampling.
    share = work.choices.memory_share or _share_beside(work, gpus, server, _held_while_sampling(work, server))
    plan = _around(work, gpus, serving.with_share(work, replace(server, sleeps=server.is_shared), gpus, share))
    if server.is_shared and work.choices.sleeps is None:
        with suppress(DoesNotFit):
            awake = _awake(work, gpus, server)
            assert awake.server
            wanted = work.choices.memory_share or serving.share_for_a_step(work, server, gpus)
            if awake.rows == plan.rows and awake.server.memory_share >= wanted:
                return awake
    return plan


def _may_sleep(work: Workload) -> bool:
    return work.trains and work.choices.sleeps is not False and not work.samples_during_update


def _awake(work: Workload, gpus: Sequence[Gpu], server: ServerPlan) -> DevicePlan:
    """The trainer keeps room for checkpointed rows of a group, or else a rollout. The server gets a step's cache."""

    def beside(row_length: int) -> DevicePlan:
        update = training.comfortable_bytes(work, training.frugal_rows(work, row_length))
        free = _share_beside(work, gpus, server, max(update, _held_while_sampling(work, server)))
        share = work.choices.memory_share or min(free, serving.share_for_a_step(work, server, gpus))
        return _around(work, gpus, serving.with_share(work, server, gpus, share))

    with suppress(DoesNotFit):
        return beside(work.group_length)
    return beside(work.rollout_length)


def _share_beside(work: Workload, gpus: Sequence[Gpu], server: ServerPlan, trainer_bytes: int) -> float:
    """The largest share that all of the server's GPUs can give."""
    shares = []
    for gpu in gpus:
        if gpu.name in server.gpus:
            has_trainer = gpu in gpus[: work.trainers]
            room = _room(work, gpus, gpu) - trainer_bytes if has_trainer else training.usable_bytes(gpu)
            shares.append(math.floor(100 * (room - memory.server_extra(work, server)) / gpu.total_bytes) / 100)
    return max(0.0, min(*shares, LARGEST_SHARE))


def _around(work: Workload, gpus: Sequence[Gpu], server: ServerPlan) -> DevicePlan:
    """Fit the trainer around a server whose share is settled."""
    extra = memory.server_extra(work, server)
    awake = {gpu.name: int(server.memory_share * gpu.total_bytes) + extra for gpu in gpus if gpu.name in server.gpus}
    during_update = dict.fromkeys(awake, memory.server_asleep(server)) if server.sleeps else awake
    rows = _fit_update(work, gpus, during_update)
    held = _held_while_sampling(work, server)
    for gpu in gpus[: work.trainers]:
        if held + awake.get(gpu.name, 0) > _room(work, gpus, gpu):
            parts = {"trainer": held, "vLLM": awake.get(gpu.name, 0)} | _overhead(work, gpus, gpu)
            raise training.too_large(f"Sampling, with a share of {server.memory_share} for vLLM,", parts, gpu)
    for gpu in gpus[work.trainers :]:
        if awake.get(gpu.name, 0) > gpu.total_bytes and not work.running_server:
            parts = {"its share": awake[gpu.name] - extra, "CUDA and sync buffers": extra}
            raise training.too_large(f"vLLM, with a share of {server.memory_share},", parts, gpu)
    return DevicePlan(
        rows=rows,
        trainer_memory=memory.update(work, rows),
        uses_vllm=True,
        server=server,
        route=_route(work, server),
        vllm_sleeps=server.sleeps,
        gpus=_gpu_plans(work, gpus, rows, held, awake, during_update),
    )


def _fit_update(work: Workload, gpus: Sequence[Gpu], vllm_bytes: dict[str, int]) -> Rows:
    def room(gpu: Gpu) -> int:
        return _room(work, gpus, gpu) - vllm_bytes.get(gpu.name, 0)

    if not work.trainers:  # A server that has these GPUs to itself.
        return training.frugal_rows(work, work.rollout_length)
    tightest = min(gpus[: work.trainers], key=room)
    if rows := training.choose_rows(work, room(tightest)):
        return rows
    others = {"vLLM": vllm_bytes.get(tightest.name, 0)} | _overhead(work, gpus, tightest)
    raise training.update_too_large(work, tightest, others)


def _gpu_plans(
    work: Workload, gpus: Sequence[Gpu], rows: Rows, sampling: int, awake: dict[str, int], during_update: dict[str, int]
) -> list[GpuPlan]:
    """`sampling` is the bytes of a trainer's tensors in that phase. The two dictionaries give vLLM's bytes by GPU."""
    plans = []
    for index, gpu in enumerate(gpus):
        trainer_sampling = trainer_update = 0
        if index < work.trainers:
            overhead = sum(_overhead(work, gpus, gpu).values())
            trainer_sampling, trainer_update = sampling + overhead, training.update_bytes(work, rows) + overhead
        sampling_use = Use(trainer_sampling, awake.get(gpu.name, 0))
        plans.append(GpuPlan(gpu, sampling_use, Use(trainer_update, during_update.get(gpu.name, 0))))
    return plans


def _held_while_sampling(work: Workload, server: ServerPlan) -> int:
    return sum(memory.resident(work).values()) + memory.sync_buffers(work, server)


def _overhead(work: Workload, gpus: Sequence[Gpu], gpu: Gpu) -> dict[str, int]:
    return {"CUDA": memory.trainer_overhead(work), "reward models": work.reward_bytes if gpu is gpus[0] else 0}


def _room(work: Workload, gpus: Sequence[Gpu], gpu: Gpu) -> int:
    """What a trainer's GPU has for the trainer's tensors and for vLLM."""
    return training.usable_bytes(gpu) - sum(_overhead(work, gpus, gpu).values())


def _route(work: Workload, server: ServerPlan) -> str:
    if server.loads_adapters:
        return "the adapter alone, through shared memory"
    # NCCL cannot join two processes on one GPU.
    uses_nccl = server.gpus and not server.is_shared and work.can_use_nccl
    return f"{'merged' if work.model.adapter else 'full'} weights, through {'NCCL' if uses_nccl else 'shared memory'}"


def plan_or_refuse(work: Workload, gpus: Sequence[Gpu]) -> DevicePlan:
    try:
        plan = plan_devices(work, gpus)
    except DoesNotFit as obstacle:
        raise UserError(f"The run does not fit. {obstacle}\n{_advice(work, gpus)}") from None
    if plan.warning:
        log.warning(plan.warning)
    return plan


def _advice(work: Workload, gpus: Sequence[Gpu]) -> str:
    """Each kind of change is a series from mild to drastic, and gives the first that fits."""
    kinds: list[Iterable[Change]] = [[change] for change in _settings(work, gpus)]
    kinds += [kind(work, gpus) for kind in (_fewer_trainers, _sharding, _adapters, _shorter_completions, _more_gpus)]
    fitting = []
    for series in kinds:
        for text, changed_work, changed_gpus in series:
            with suppress(DoesNotFit):
                plan_devices(changed_work, changed_gpus)
                fitting.append(f"- {text}")
                break
    if not fitting:
        return "No single change makes it fit. Use a smaller model, or an adapter with `fsdp_config` on larger GPUs."
    return "\n".join(["Any one of these changes makes it fit:", *fitting])


def _settings(work: Workload, gpus: Sequence[Gpu]) -> Iterator[Change]:
    for name, key in CONFIG_KEYS.items():
        if getattr(work.choices, name) is not None:
            choices = replace(work.choices, **{name: None})
            yield f"remove `{key}`, so that rlcli chooses it", replace(work, choices=choices), gpus
    if work.running_server and work.running_server != RunningServer():
        yield "stop `rlcli vllm-serve`, so that the run starts its own server", replace(work, running_server=None), gpus
    if work.samples_during_update:
        yield "remove `rollout.async_steps`, so that vLLM can sleep", replace(work, samples_during_update=False), gpus
    if work.server_context:
        yield "remove `vllm.max_model_len`", replace(work, server_context=None), gpus


def _fewer_trainers(work: Workload, gpus: Sequence[Gpu]) -> Iterator[Change]:
    layout = work.layout
    is_partly_sharded = 1 < layout.shards < layout.processes  # The config's own sizes then limit the counts.
    if is_partly_sharded or work.trainers != layout.processes:
        return
    for count in range(layout.processes - layout.context, 0, -layout.context):
        fewer = replace(work, layout=Layout(count, min(layout.shards, count), layout.context), trainers=count)
        yield f"train on fewer of the GPUs, with `--num-processes {count}`", fewer, gpus


def _sharding(work: Workload, gpus: Sequence[Gpu]) -> Iterator[Change]:
    processes = work.layout.processes
    sharded = replace(work, layout=replace(work.layout, shards=processes))
    if work.layout.shards < processes:
        yield "shard the weights over all GPUs, with `fsdp_config: {}`", sharded, gpus
    if processes > 1 and not work.offloads:
        yield "set `fsdp_config: {offload_params: true}`", replace(sharded, offloads=True), gpus


def _adapters(work: Workload, gpus: Sequence[Gpu]) -> Iterator[Change]:
    if not work.trains:
        return
    if not work.model.adapter:
        work = replace(work, model=work.model.with_lora(USUAL_RANK))
        yield "train an adapter, with `adapter: lora`", work, gpus
    if not work.is_quantised:
        yield "train an adapter on 4-bit weights, with `adapter: qlora`", replace(work, is_quantised=True), gpus


def _shorter_completions(work: Workload, gpus: Sequence[Gpu]) -> Iterator[Change]:
    length = work.completion_length // 2
    while length >= SHORTEST_COMPLETION:
        yield f"lower `trl.max_completion_length` to {length}", replace(work, completion_length=length), gpus
        length //= 2


def _more_gpus(work: Workload, gpus: Sequence[Gpu]) -> Iterator[Change]:
    context = work.layout.context
    with_fsdp = "" if work.layout.shards > 1 else ", with `fsdp_config: {}`"
    for count in MORE_GPUS:
        if work.trains and count > work.layout.processes and count % context == 0:
            spread = replace(work, layout=Layout(count, count, context), trainers=count)
            yield f"train on {count} GPUs{with_fsdp}", spread, copies_of(gpus[0], count)
