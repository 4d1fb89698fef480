"""Pack an update's samples into micro-batches, each of which is one forward pass. Nothing is cut or dropped.

Samples --by prompt--> Piece --fitted together--> Pack --as tensors--> MicroBatch, whose `Row` is what the model reads.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlcli.models.rows import Row, Segment, build_row
from rlcli.types import ModelInput, Sample

Piece = list[Sample]  # Samples with the same prompt, which is computed once for all of them.
Pack = list[Piece]  # What goes into one row.

# Attending to this many keys costs a token about as much as the rest of the model: 6 x a typical hidden size.
KEYS_PER_TOKEN_COST = 12_000


def row_length(piece: Piece) -> int:
    """A sample's last token predicts nothing, so it takes no place in the row."""
    return len(piece[0].prompt.ids) + sum(len(sample.ids) - 1 for sample in piece)


def cost(piece: Piece) -> float:
    prompt, lengths = len(piece[0].prompt.ids), [len(sample.ids) for sample in piece]
    pairs = prompt**2 / 2 + sum(length * (prompt + length / 2) for length in lengths)
    return row_length(piece) + pairs / KEYS_PER_TOKEN_COST


def by_prompt(samples: Iterable[Sample], is_long: Callable[[int], bool], across_groups: bool = False) -> list[Piece]:
    """Neighbours that can share their prompt. Under LongRoPE it has other keys before a long completion."""

    def is_long_sample(sample: Sample) -> bool:
        return is_long(len(sample.prompt.ids) + len(sample.ids))

    pieces = groupby(samples, key=lambda sample: (across_groups or sample.group, sample.prompt))
    by_length = (groupby(sorted(piece, key=is_long_sample), is_long_sample) for _, piece in pieces)
    return [list(alike) for kinds in by_length for _, alike in kinds]


def pack_pieces(pieces: Sequence[Piece], budget: int, ranks: int = 1) -> list[Pack]:
    """Packs of similar cost, the costliest first. Their number is a multiple of `ranks`, so some may be empty.

    A pack exceeds the budget only if it is a single sample that does.
    """
    parts = _halve_for_idle_ranks([part for piece in pieces for part in _split(piece, budget)], ranks)
    parts.sort(key=cost, reverse=True)
    fewest = sum(min(1, row_length(part) / max(budget, 1)) for part in parts)
    count = ranks * max(1, math.ceil(round(fewest, 9) / ranks))
    while (packs := _deal(parts, count, budget)) is None:
        count += ranks
    return sorted(packs, key=lambda pack: sum(map(cost, pack)), reverse=True)


def blank_sample(prompt_length: int, length: int) -> Sample:
    """One of no weight."""
    zeros, never = np.zeros(length, dtype=np.float32), np.zeros(length, dtype=bool)
    return Sample(ModelInput([0] * prompt_length), [0] * length, 0, never, zeros, zeros, zeros, never)


def fullest_pack(prompt_length: int, groups: int, group_size: int, completion_length: int, budget: int) -> Pack:
    """Made-up samples that take as much memory as any pack of a step can."""
    pack: Pack = []
    room = max(budget, prompt_length + completion_length - 1)
    while room >= prompt_length and len(pack) < groups:
        piece: Piece = []
        pack.append(piece)
        room -= prompt_length
        while not piece or (room and len(piece) < group_size):
            length = min(completion_length, room + 1)
            piece.append(blank_sample(prompt_length, length))
            room -= length - 1
    return pack


def _split(piece: Piece, budget: int) -> Iterator[Piece]:
    """A piece that is too big for one row becomes several, each with the prompt."""
    part: Piece = []
    for sample in piece:
        if part and row_length([*part, sample]) > budget:
            yield part
            part = []
        part.append(sample)
    yield part


def _halve_for_idle_ranks(pieces: list[Piece], ranks: int) -> list[Piece]:
    """Repeating a prompt is free on a rank that would otherwise wait."""
    while len(pieces) % ranks and (divisible := [index for index, piece in enumerate(pieces) if len(piece) > 1]):
        costliest = pieces.pop(max(divisible, key=lambda index: cost(pieces[index])))
        by_length = sorted(costliest, key=lambda sample: len(sample.ids))
        pieces += [by_length[0::2], by_length[1::2]]
    return pieces


def _deal(pieces: Sequence[Piece], count: int, budget: int) -> list[Pack] | None:
    """Give each piece to the cheapest pack that has room for it, or None if one finds no room."""
    packs: list[Pack] = [[] for _ in range(count)]
    lengths, costs = [0] * count, [0.0] * count
    for piece in pieces:
        length = row_length(piece)
        roomy = [index for index in range(count) if not packs[index] or lengths[index] + length <= budget]
        if not roomy:
            return None
        index = min(roomy, key=costs.__getitem__)
        packs[index].append(piece)
        lengths[index] += length
        costs[index] += cost(piece)
    return packs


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
        Segment(piece[0].prompt.ids, [sample.ids for sample in piece], piece[0].prompt.images) for piece in pack
    ]
    row = build_row(segments, device, multiple_of)

    def joined(arrays: Iterable[NDArray[Any]], padding: float = 0) -> Tensor:
        values = np.concatenate(list(arrays))
        return torch.tensor(np.pad(values, (0, len(row.targets) - len(values)), constant_values=padding), device=device)

    likeliest = likeliest_logprobs = None
    if any(sample.likeliest for sample in samples):
        likeliest, likeliest_logprobs = _likeliest(samples, row)
    return MicroBatch(
        row=replace(row, candidates=_candidates(samples, row), likeliest=likeliest),
        sample_of=joined(np.full(len(sample.ids), number) for number, sample in enumerate(samples)),
        is_sampled=joined(sample.is_sampled for sample in samples),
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
