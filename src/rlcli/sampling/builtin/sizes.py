"""The sizes of the sampler's cache, the memory that they take, and how much of the cache one step reads."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from rlcli.models.rows import common_length
from rlcli.models.shape import Shape
from rlcli.types import ModelInput

MAX_COMPLETIONS_AT_ONCE = 256
PREFILL_TOKENS = 8192  # Prompts are prefilled in rows of this many tokens, unless one alone has more.
SHORTEST_PREFIX = 64  # A shorter one saves less than its own products cost.
ALIGNMENT = 16  # cuBLAS has its fastest kernels for such lengths.
SPARE_SHARE = 0.25  # Of the completions' cache, for more prompts than it takes to fill the slots.
BYTES_PER_LOGIT = 24  # Logits, log-probs and probabilities, and the copies that a cut makes.
BYTES_PER_SCORE = 12  # An attention score in float32, alone, joined with the others and after the softmax.

FEWEST_COMPLETIONS, FEWEST_PROMPTS, FEWEST_KEYS = 8, 4, 256  # The smallest buckets.


class Sizes(NamedTuple):
    """What the cache has room for, or the part of it that a step reads."""

    completions: int
    prompts: int
    group_size: int  # The completions that one prompt may have at a time.
    prefix_length: int  # All prompts start with these tokens, which are held once.
    prompt_length: int  # Without the prefix.
    completion_length: int

    def in_buckets(self, capacity: "Sizes") -> "Sizes":
        """Each size is rounded up to a power of two, so that few shapes occur."""
        return capacity._replace(
            completions=completions_bucket(self.completions, capacity.completions),
            prompts=_bucket(self.prompts, FEWEST_PROMPTS, capacity.prompts),
            prompt_length=_bucket(self.prompt_length, FEWEST_KEYS, capacity.prompt_length),
            completion_length=_bucket(self.completion_length, FEWEST_KEYS, capacity.completion_length),
        )


def completions_bucket(completions: int, slots: int) -> int:
    return _bucket(completions, FEWEST_COMPLETIONS, slots)


def _bucket(size: int, least: int, most: int) -> int:
    return min(max(1 << (size - 1).bit_length(), least), most)


def aligned(length: int) -> int:
    return ALIGNMENT * math.ceil(length / ALIGNMENT)


def wave_bytes(shape: Shape, width: int, sizes: Sizes) -> int:
    """The memory that a wave takes. A wave is all requests that pass through one cache."""
    completions, prompts, group_size, prefix_length, prompt_length, completion_length = sizes
    tokens = prefix_length + prompts * prompt_length + completions * completion_length
    cache = tokens * shape.cache_per_token * width + (prompts + completions) * shape.state * 4

    whole_prompt = prefix_length + prompt_length
    row = min(prompts * whole_prompt, max(PREFILL_TOKENS, whole_prompt))
    prefill = row * (3 * shape.intermediate * width + 4 * shape.hidden * 4)
    scores = max(completions, prompts * group_size) * prompt_length + completions * (prefix_length + completion_length)
    step = max(scores * shape.heads * BYTES_PER_SCORE, completions * shape.vocabulary * BYTES_PER_LOGIT)
    # The graphs keep the memory of one step to themselves.
    return cache + step + max(prefill, step)


def prefix_length(prompts: Sequence[ModelInput], longest_short_input: int | None) -> int:
    """The start that all prompts share, if it pays to hold it once. Each prompt keeps at least one token of its own."""
    lengths = [len(prompt.ids) for prompt in prompts]
    # Equal tokens have other keys if they stand for other images, or if LongRoPE takes only some prompts for long.
    if len(prompts) == 1 or any(prompt.images for prompt in prompts):
        return 0
    if longest_short_input and min(lengths) < longest_short_input <= max(lengths):
        return 0
    length = min(min(lengths) - 1, *(common_length(prompts[0].ids, prompt.ids) for prompt in prompts))
    return length - length % ALIGNMENT if length >= SHORTEST_PREFIX else 0


def fitted(whole: Sizes, shape: Shape, width: int, budget: float) -> Sizes:
    """The cache with the most slots that the budget allows, and at least one. `whole` would hold all requests."""

    def with_slots(slots: int) -> Sizes:
        prompts = math.ceil(slots * whole.prompts / whole.completions)
        # A prompt stays until its last completion ends. Without spare ones, the slots of the others would stand empty.
        affordable = int(SPARE_SHARE * slots * whole.completion_length / whole.prompt_length)
        prompts = min(prompts + min(prompts, affordable), slots, whole.prompts)
        return whole._replace(completions=slots, prompts=prompts, group_size=min(whole.group_size, slots))

    choices = range(1, min(whole.completions, MAX_COMPLETIONS_AT_ONCE) + 1)
    return with_slots(max(1, bisect_right(choices, budget, key=lambda n: wave_bytes(shape, width, with_slots(n)))))
