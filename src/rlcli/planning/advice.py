"""When a run does not fit, find the single changes with which it would, by planning each of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlcli.config.specs import Layout
from rlcli.planning.gpus import Gpu, copies_of
from rlcli.planning.plan import DevicePlan, DoesNotFit
from rlcli.planning.planner import plan_devices
from rlcli.planning.workload import CONFIG_KEYS, RunningServer, Workload
from rlcli.system.errors import UserError

USUAL_RANK = 16
MORE_GPUS = (2, 4, 8, 16, 32, 64)
SHORTEST_COMPLETION = 128

Change = tuple[str, Workload, Sequence[Gpu]]


def plan_or_refuse(work: Workload, gpus: Sequence[Gpu]) -> DevicePlan:
    try:
        return plan_devices(work, gpus)
    except DoesNotFit as obstacle:
        raise UserError(f"The run does not fit. {obstacle}\n{_advice(work, gpus)}") from None


def _advice(work: Workload, gpus: Sequence[Gpu]) -> str:
    """Each kind of change is a series from mild to drastic, and gives the first that fits."""
    kinds = [[change] for change in _settings(work, gpus)]
    for changes in (_fewer_trainers, _sharding, _adapters, _shorter_completions, _more_gpus):
        kinds.append(list(changes(work, gpus)))
    fitting = []
    for series in kinds:
        fitting += [text for text, changed, its_gpus in series if _fits(changed, its_gpus)][:1]
    if not fitting:
        return "No single change makes it fit. Use a smaller model, or an adapter with `fsdp_config` on larger GPUs."
    return "\n".join(["Any one of these changes makes it fit:", *(f"- {text}" for text in fitting)])


def _fits(work: Workload, gpus: Sequence[Gpu]) -> bool:
    try:
        plan_devices(work, gpus)
    except DoesNotFit:
        return False
    return True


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
    adapted = work if work.model.adapter else replace(work, model=work.model.with_lora(USUAL_RANK))
    if not work.model.adapter:
        yield "train an adapter, with `adapter: lora`", adapted, gpus
    if not work.is_quantised:
        yield "train an adapter on 4-bit weights, with `adapter: qlora`", replace(adapted, is_quantised=True), gpus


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
