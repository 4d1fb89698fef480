"""Fit the trainer, and the built-in sampler, into the room that they are given on a GPU."""

import math
from bisect import bisect_right

from rlcli.planning import memory
from rlcli.planning.plan import DoesNotFit, Gpu, Rows, as_sum, gigabytes
from rlcli.planning.workload import Workload
from rlcli.sampling.builtin import sizes

# The rest of a GPU is left for the allocator's fragments.
USABLE_SHARE = 0.97
# What the planner is free to size gets this share of its room, as the formulas may be 15% short.
COMFORTABLE_SHARE = 0.85
# Longer rows are no faster, unless samples need them to share a prefix.
EFFICIENT_GPU_ROW = 8192
# Most of a prompt may be common to all groups, and each row computes that again. So a row is this many prompts long.
PROMPTS_PER_GPU_ROW, PROMPTS_PER_CPU_ROW = 10, 3
SHORTEST_CPU_ROW, LONGEST_CPU_ROW = 640, 2048


def usable_bytes(gpu: Gpu) -> int:
    return int(USABLE_SHARE * gpu.total_bytes)


def cpu_rows(work: Workload) -> Rows:
    """Short rows take little memory, and a CPU is nearly as fast on them."""
    usual = work.layout.context * min(max(PROMPTS_PER_CPU_ROW * work.prompt_length, SHORTEST_CPU_ROW), LONGEST_CPU_ROW)
    pack_length = work.choices.pack_length or max(usual, work.rollout_length)
    return Rows(pack_length, bool(work.choices.gradient_checkpointing))


def update_bytes(work: Workload, rows: Rows) -> int:
    """The tensors of one process. An evaluation has no update, so there it is what the process holds anyway."""
    return sum((memory.update(work, rows) if work.trains else memory.resident(work)).values())


def comfortable_bytes(work: Workload, rows: Rows) -> int:
    """As `update_bytes`, with a margin on the activations."""
    activations = memory.update(work, rows)["activations"] if work.trains else 0
    return update_bytes(work, rows) + math.ceil(activations * (1 / COMFORTABLE_SHARE - 1))


def frugal_rows(work: Workload, length: int) -> Rows:
    """Rows of this length with checkpointing, as far as the user leaves that open."""
    return Rows(work.choices.pack_length or length, work.choices.gradient_checkpointing is not False)


def choose_rows(work: Workload, room: int) -> Rows | None:
    """Rows that hold a whole group, so that its prompt is computed once. None if not even one rollout fits.

    Checkpointing costs a forward pass, so it is used only if a group does not fit without.
    """
    choices = work.choices
    shortest = wanted = longest = choices.pack_length or work.rollout_length
    if work.model.shares_prompts and not choices.pack_length:
        wanted = max(work.group_length, shortest)
        sharing = min(PROMPTS_PER_GPU_ROW * work.prompt_length, work.step_length)
        longest = max(wanted, sharing, EFFICIENT_GPU_ROW * work.layout.context)

    def longest_that_fits(checkpointing: bool) -> int:
        lengths = range(shortest, longest + 1)
        count = bisect_right(lengths, room, key=lambda length: comfortable_bytes(work, Rows(length, checkpointing)))
        return shortest + count - 1

    if not choices.gradient_checkpointing and (length := longest_that_fits(False)) >= wanted:
        return Rows(length, False)
    rows = frugal_rows(work, shortest)
    if update_bytes(work, rows) > room:
        return None
    return rows._replace(pack_length=max(shortest, longest_that_fits(rows.gradient_checkpointing)))


def update_too_large(work: Workload, gpu: Gpu, others: dict[str, int]) -> DoesNotFit:
    rows = frugal_rows(work, work.rollout_length)
    if not work.trains:
        return too_large("The model", memory.resident(work) | others, gpu)
    checkpointing = "with" if rows.gradient_checkpointing else "without"
    subject = f"An update on rows of {rows.pack_length:,} tokens, {checkpointing} gradient checkpointing,"
    return too_large(subject, memory.update(work, rows) | others, gpu)


def too_large(subject: str, parts: dict[str, int], gpu: Gpu) -> DoesNotFit:
    return DoesNotFit(
        f"{subject} needs {as_sum(parts)} on GPU {gpu.name}, "
        f"which has {gigabytes(usable_bytes(gpu))} usable of {gigabytes(gpu.total_bytes)}."
    )


def wave_bytes(work: Workload, groups: int) -> int:
    """What the built-in sampler needs to generate so many groups at once."""
    # A model with stock attention copies its prompt's cache for every completion.
    group_size = work.group_size if work.model.shares_prompts else 1
    completions = groups * work.group_size
    cache = sizes.Sizes(
        completions=completions,
        prompts=completions // group_size,
        group_size=group_size,
        prefix_length=0,
        prompt_length=sizes.aligned(work.prompt_length),
        completion_length=sizes.aligned(work.completion_length),
    )
    return sizes.wave_bytes(work.model.shape, work.width, cache)


def choose_wave(work: Workload, room: int) -> int:
    """The built-in sampler's budget: as much of the room as it can use, and the bytes of at least one group."""
    least = wave_bytes(work, groups=1)
    if not work.model.shares_prompts:
        return least
    most = wave_bytes(work, math.ceil(sizes.MAX_COMPLETIONS_AT_ONCE / work.group_size)) * (1 + sizes.SPARE_SHARE)
    return max(least, int(min(most, COMFORTABLE_SHARE * room)))
