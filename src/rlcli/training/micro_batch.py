"""One forward and backward pass of the learner: a packed row, and what the loss needs for each of its tokens."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlcli.models.rows import Row, Segment, build_row
from rlcli.training.packing import Pack, blank_sample
from rlcli.types import Sample


@dataclass
class MicroBatch:
    row: Row
    sample_of: Tensor  # Which of the row's samples a token belongs to.
    is_sampled: Tensor  # False for tool output and padding.
    advantages: Tensor
    weights: Tensor
    sampler_logprobs: Tensor
    is_off_policy: Tensor

    # The learner measures these before the step's first update.
    reference_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    correction: Tensor | float = 1.0  # The bounded importance ratio between the trainer and the sampler.


def make_micro_batch(pack: Pack, device: torch.device, multiple_of: int | None = None) -> MicroBatch:
    """An empty pack becomes a row of no weight, since a process with nothing to do must still join the collectives."""
    pack = pack or [[blank_sample(1, 1)]]
    samples = [sample for piece in pack for sample in piece]
    segments = [Segment(piece[0].prompt.ids, [sample.ids for sample in piece]) for piece in pack]
    row = build_row(segments, device, multiple_of)

    def joined(arrays: Iterable[NDArray[Any]], padding: float = 0) -> Tensor:
        values = np.concatenate(list(arrays))
        return torch.tensor(np.pad(values, (0, len(row.targets) - len(values)), constant_values=padding), device=device)

    return MicroBatch(
        row=replace(row, candidates=_candidates(samples, row)),
        sample_of=joined(np.full(len(sample.ids), number) for number, sample in enumerate(samples)),
        is_sampled=joined(sample.is_sampled for sample in samples),
        advantages=joined(sample.advantages for sample in samples),
        weights=joined(sample.weights for sample in samples),
        sampler_logprobs=joined((sample.sampler_logprobs for sample in samples), padding=math.nan),
        is_off_policy=joined(sample.is_off_policy for sample in samples),
    )


def _candidates(samples: list[Sample], row: Row) -> Tensor | None:
    if not any(sample.candidates for sample in samples):
        return None
    sets = [tokens for sample in samples for tokens in sample.candidates or [[]] * len(sample.ids)]
    sets += [[]] * (len(row.targets) - len(sets))
    # A token without candidates has no sampler's log-prob either, so it can stand in for them itself.
    sets = [tokens or [target] for tokens, target in zip(sets, row.targets.tolist(), strict=True)]
    width = 2 ** math.ceil(math.log2(max(map(len, sets))))
    return torch.tensor([tokens + [-1] * (width - len(tokens)) for tokens in sets], device=row.targets.device)
