"""A row: prompts and their completions end to end, with each prompt computed once.

tokens      p0 p1 p2 | a0 a1 | b0 b1 b2        a has 3 tokens and b has 4. A completion's last token
positions    0  1  2 |  3  4 |  3  4  5        predicts nothing, so it is only a target.
keys of a   p0 p1 p2   a0 a1
keys of b   p0 p1 p2           b0 b1 b2
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlcli.models.kernels import Sequences
from rlcli.types import Image


class Segment(NamedTuple):
    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]
    images: Sequence[Image] = ()


class PlacedPrompt(NamedTuple):
    ids: Sequence[int]
    images: Sequence[Image]
    start: int  # Its place in the row.
    end: int  # Where its last completion ends.
    longest: int  # The tokens of its longest rollout, itself included.


@dataclass(frozen=True)
class Row:
    ids: Tensor
    positions: Tensor
    sequences: Sequences
    key_index: Tensor  # The keys of every sequence, as places in the row.
    targets: Tensor  # Every completion token, in order.
    predictors: Tensor  # For each target, the place in the row that predicts it.
    real_length: int  # Without padding.
    prompts: list[PlacedPrompt]
    parents: list[int]  # For each sequence, the one that it goes on from, or -1.
    candidates: Tensor | None = None  # For each target, the tokens that it was drawn from, filled up with -1.
    likeliest: Tensor | None = None  # For each target, other tokens to score in its place, filled up likewise.

    def in_chunks(self, size: int) -> tuple[Sequences, Tensor]:
        """The sequences and their keys, cut at every multiple of `size` positions, which no token sees across."""
        sequences = replace(self.sequences, query_lengths=[], key_lengths=[], _masks={})
        keys = []
        for queries, own in zip(self.sequences.query_lengths, self._keys_by_sequence(), strict=True):
            first_query = len(own) - queries
            for start in range(first_query - first_query % size, len(own), size):
                keys.append(chunk := own[start : start + size])
                sequences.query_lengths.append(start + len(chunk) - max(start, first_query))
                sequences.key_lengths.append(len(chunk))
        return sequences, torch.cat(keys)

    def with_history(self, reach: int) -> tuple[Tensor, Tensor]:
        """Places in the row that list each sequence after the `reach` tokens before it, and where its own stand there.

        The place after the row's end stands for what comes before a prompt.
        """
        lengths, device = self.sequences.query_lengths, self.ids.device
        sources = [
            pad(keys, (reach, 0), value=len(self.ids))[-(queries + reach) :]
            for queries, keys in zip(lengths, self._keys_by_sequence(), strict=True)
        ]
        shifts = torch.tensor([reach * number for number, length in enumerate(lengths, 1) for _ in range(length)])
        return torch.cat(sources), (torch.arange(len(self.ids)) + shifts).to(device)

    def _keys_by_sequence(self) -> Sequence[Tensor]:
        return torch.split(self.key_index, self.sequences.key_lengths)


@dataclass(frozen=True)
class Tokens:
    """All that the decoder reads. The first axis of each tensor is the tokens."""

    ids: Tensor
    positions: Tensor
    is_long: Tensor | None = None  # Under LongRoPE, whether the token's rollout is.
    axes: Tensor | None = None  # Positions in time, height and width, which rotary embeddings then use.
    is_image: Tensor | None = None
    features: Tensor | None = None  # Of images, and zeros for text.
    # Each run of image tokens in the whole row, after the place where its prompt starts.
    image_spans: list[tuple[int, range]] = field(default_factory=list)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tokens":
        tensors = {name: function(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]


def build_row(segments: Sequence[Segment], device: torch.device, multiple_of: int | None = None) -> Row:
    """With `multiple_of`, tokens and targets are both padded to one length, so that it alone decides all shapes."""
    ids: list[int] = []
    positions: list[int] = []
    key_index: list[int] = []
    targets: list[int] = []
    predictors: list[int] = []
    parents: list[int] = []
    prompts: list[PlacedPrompt] = []
    sequences = Sequences([], [], device, are_padded=bool(multiple_of))

    def add_sequence(tokens: Sequence[int], context: range = range(0), parent: int = -1) -> range:
        places = range(len(ids), len(ids) + len(tokens))
        if tokens:
            ids.extend(tokens)
            positions.extend(range(len(context), len(context) + len(tokens)))
            key_index.extend([*context, *places])
            parents.append(parent)
            sequences.query_lengths.append(len(tokens))
            sequences.key_lengths.append(len(context) + len(tokens))
        return places

    for prompt, completions, images in segments:
        number, prompt_places = len(parents), add_sequence(prompt)
        for completion in completions:
            predictors.extend([prompt_places[-1], *add_sequence(completion[:-1], prompt_places, number)])
            targets.extend(completion)
        longest = len(prompt) + max(map(len, completions), default=1)
        prompts.append(PlacedPrompt(prompt, images, prompt_places.start, len(ids), longest))
    real_length = len(ids)
    if multiple_of:
        length = multiple_of * math.ceil(max(len(ids), len(targets)) / multiple_of)
        add_sequence([0] * (length - len(ids)))
        for padded in (targets, predictors):
            padded.extend([0] * (length - len(padded)))

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    layout = tensor(key_index), tensor(targets), tensor(predictors), real_length, prompts, parents
    return Row(tensor(ids), tensor(positions), sequences, *layout)
