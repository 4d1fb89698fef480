"""A pack of samples as tensors: the row that the model reads, and what the loss needs for each of its targets."""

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
    needs_correction: Tensor
    likeliest_logprobs: Tensor | None  # The sampler's, of the row's `likeliest`.
    teacher_logprobs: Tensor  # NaN where there are none.

    # The learner fills these in, with the weights that the step began with.
    reference_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    correction: Tensor | float = 1.0  # The bounded importance ratio between the trainer and the sampler.
    sampler_log_ratio: Tensor | float = 0.0  # The old log-probs less the sampler's, or 0 where it gave none.
    has_high_entropy: Tensor | bool = True  # Under `top_entropy_quantile`, as of the update's start.


def make_micro_batch(pack: Pack, device: torch.device, multiple_of: int | None = None) -> MicroBatch:
    """An empty pack becomes a row of no weight, since a process with nothing to do must still join the collectives."""
    pack = pack or [[blank_sample(1, 1)]]
    samples = [sample for piece in pack for sample in piece]
    segments = [
        Segment(sample.prompt.ids, [sample.ids], sample.prompt.images, joins_previous=number > 0)
        for piece in pack
        for number, sample in enumerate(piece)
    ]
    is_sampled = np.concatenate([sample.is_sampled for sample in samples])
    # What tools wrote needs no score. Blank samples have no sampled token, and are scored whole.
    has_tool_output = is_sampled.any() and not is_sampled.all()
    row = build_row(segments, device, multiple_of, np.flatnonzero(is_sampled) if has_tool_output else None)

    def joined(arrays: Iterable[NDArray[Any]], padding: float = 0) -> Tensor:
        values = np.concatenate(list(arrays))
        return torch.tensor(np.pad(values, (0, len(row.targets) - len(values)), constant_values=padding), device=device)

    likeliest = likeliest_logprobs = None
    if any(sample.likeliest for sample in samples):
        likeliest, likeliest_logprobs = _likeliest(samples, row)
    return MicroBatch(
        row=replace(row, candidates=_candidates(samples, row), likeliest=likeliest),
        sample_of=joined(np.full(len(sample.ids), number) for number, sample in enumerate(samples)),
        is_sampled=joined([is_sampled]),
        advantages=joined(sample.advantages for sample in samples),
        weights=joined(sample.weights for sample in samples),
        sampler_logprobs=joined((sample.sampler_logprobs for sample in samples), padding=math.nan),
        needs_correction=joined(sample.needs_correction for sample in samples),
        likeliest_logprobs=likeliest_logprobs,
        teacher_logprobs=joined(map(_teacher_logprobs, samples), padding=math.nan),
    )


def _teacher_logprobs(sample: Sample) -> NDArray[Any]:
    if sample.teacher_logprobs is None:
        return np.full(len(sample.ids), math.nan, dtype=np.float32)
    return sample.teacher_logprobs


def _likeliest(samples: list[Sample], row: Row) -> tuple[Tensor, Tensor]:
    """The sampler's likeliest tokens for each target, and its log-probs of them."""
    places = [pairs for sample in samples for pairs in sample.likeliest or [[]] * len(sample.ids)]
    places += [[]] * (len(row.targets) - len(places))
    width = max(map(len, places))
    table = torch.tensor([[*pairs, *[(-1, -math.inf)] * (width - len(pairs))] for pairs in places])
    tokens, logprobs = table.to(row.targets.device).unbind(-1)  # Float32 is exact for any vocabulary's ids.
    return tokens.long(), logprobs


def _candidates(samples: list[Sample], row: Row) -> Tensor | None:
    if not any(sample.candidates for sample in samples):
        return None
    sets = [tokens for sample in samples for tokens in sample.candidates or [[]] * len(sample.ids)]
    sets += [[]] * (len(row.targets) - len(sets))
    # A token without candidates has no sampler's log-prob either, so it can stand in for them itself.
    sets = [tokens or [target] for tokens, target in zip(sets, row.targets.tolist(), strict=True)]
    width = 2 ** math.ceil(math.log2(max(map(len, sets))))
    return torch.tensor([tokens + [-1] * (width - len(tokens)) for tokens in sets], device=row.targets.device)
