"""Spend the memory that a plan leaves over on less traffic between the training processes.

Left to itself, FSDP gathers the weights and reduces the gradients for every row. Each thing that a process could keep
instead is tried in turn, and is kept if the run's rows and its sampler are about as good as they would be without.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from rlcli.planning import serving, training
from rlcli.planning.plan import DevicePlan, DoesNotFit, Traffic
from rlcli.planning.workload import Workload

# Rows that fill the memory get shorter by whatever else is kept. To save traffic, they may do so by a little.
LEAST_SHARE_OF_A_ROW = 0.8
# A CPU's memory also holds the sampler, the rewards and other programs, which the plan does not count.
SHARE_OF_HOST_MEMORY = 0.5


def with_least_traffic(work: Workload, plain: DevicePlan, plan_for: Callable[[Workload], DevicePlan]) -> DevicePlan:
    """`plain` is the plan in which nothing is kept."""
    plan = plain
    for name in _worth_keeping(work):
        keeping = replace(work, kept=replace(work.kept, **{name: True}))
        with suppress(DoesNotFit):
            other = plan_for(keeping)
            takes_no_more = training.update_bytes(keeping, plan.rows) <= training.update_bytes(work, plan.rows)
            fits = takes_no_more or _has_margin(keeping, other)
            # Falling asleep takes vLLM time in every step, which only the whole model's gradients are worth.
            may_sleep = plan.vllm_sleeps or (name == "gradients" and work.trains_base)
            if other.vllm_sleeps and not may_sleep:
                continue
            if fits and _has_the_rows_of(plain, other, work) and _has_the_sampler_of(plain, other, work):
                work, plan = keeping, other
    return replace(plan, kept=work.kept, traffic=_traffic(work))


def _worth_keeping(work: Workload) -> Iterator[str]:
    """Fields of `Kept`, the most useful first."""
    if _has_traffic_in_every_row(work):
        yield "gradients"
    if work.may_keep_weights and work.frozen and not work.offloads:
        yield "frozen_weights"
    if work.may_keep_weights:
        yield "gathered_weights"


def _has_traffic_in_every_row(work: Workload) -> bool:
    """Plain replicas reduce once per update as it is. Keeping weights saves them copies within each process."""
    return work.layout.shards > 1 or work.offloads


def _has_margin(work: Workload, plan: DevicePlan) -> bool:
    """A run may fit without a margin for the formulas' errors, but is not brought that close for speed alone."""
    if not plan.gpus:
        return work.trainers * training.update_bytes(work, plan.rows) <= SHARE_OF_HOST_MEMORY * work.host_bytes
    margin = training.comfortable_bytes(work, plan.rows) - training.update_bytes(work, plan.rows)
    return all(
        one.update.trainer_bytes + one.update.vllm_bytes + margin <= training.usable_bytes(one.gpu)
        for one in plan.gpus[: work.trainers]
    )


def _has_the_rows_of(plain: DevicePlan, other: DevicePlan, work: Workload) -> bool:
    def completions_per_prompt(plan: DevicePlan) -> int:
        return min(work.group_size, (plan.rows.pack_length - work.prompt_length) // work.completion_length)

    share = LEAST_SHARE_OF_A_ROW if _has_traffic_in_every_row(work) else 1
    return (
        other.rows.gradient_checkpointing <= plain.rows.gradient_checkpointing
        and other.rows.pack_length >= share * plain.rows.pack_length
        and completions_per_prompt(other) >= completions_per_prompt(plain)
    )


def _has_the_sampler_of(plain: DevicePlan, other: DevicePlan, work: Workload) -> bool:
    if other.uses_vllm != plain.uses_vllm:
        return False
    if not (plain.server and other.server):
        return (other.wave_bytes or 0) >= (plain.wave_bytes or 0)
    if other.server.gpus != plain.server.gpus or other.server.data_parallel_size != plain.server.data_parallel_size:
        return False
    # vLLM may give up cache that a step has no use for.
    return other.server.cache_tokens >= min(plain.server.cache_tokens, serving.step_tokens(work, plain.server))


def _traffic(work: Workload) -> Traffic:
    kept = work.kept
    reduces_once = kept.gradients or not _has_traffic_in_every_row(work)
    weights = "never"
    if work.layout.shards > 1:
        weights = "update" if kept.gathered_weights else "row"
    frozen = weights if work.frozen and not kept.frozen_weights else "never"
    return Traffic("update" if reduces_once else "row", weights, frozen)
