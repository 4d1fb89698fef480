"""A row: prompts and their completions as prefix trees, so that what they share is computed once.

A *path* is a prompt with one of its completions. Each path adds the tokens in which it differs from the one before,
and those form a *sequence*, which attends to the whole path. A completion's last token predicts nothing, so it is only
a target. Here a and b complete the prompt `s0 s1 p`, and c the prompt `s0 s1 q`:

tokens      s0 s1 p a0 a1 | b0 b1 | q c0
positions    0  1 2  3  4 |  3  4 | 2  3
path of a   s0 s1 p a0 a1
path of b   s0 s1 p         b0 b1
path of c   s0 s1                   q c0
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, compress, count, pairwise
from operator import ne
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from rlcli.models.kernels import Sequences
from rlcli.types import Image

Places = NDArray[np.int64]  # In a row.
NO_PLACES: Places = np.zeros(0, dtype=np.int64)


class Segment(NamedTuple):
    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]
    images: Sequence[Image] = ()
    # It goes into the tree of the segment before it. Equal tokens must then mean equal states: with images the
    # prompts must be the same, and under LongRoPE both must be long or both short.
    joins_previous: bool = False


class Tree(NamedTuple):
    prompt: Sequence[int]  # Its first one.
    images: Sequence[Image]
    start: int  # Its place in the row.
    end: int
    longest: int  # The tokens of its longest rollout, with the prompt.


class Branch(NamedTuple):
    """A run of tokens in which no path forks or ends. A recurrent layer needs its state only between these."""

    places: range
    parent: int  # The branch that it goes on from, or -1.


@dataclass(frozen=True)
class Row:
    ids: Tensor
    positions: Tensor
    sequences: Sequences
    key_index: Tensor  # The keys of every sequence, as places in the row.
    targets: Tensor  # Every completion token, in order.
    predictors: Tensor  # For each target, the place in the row that predicts it.
    real_length: int  # Without padding.
    trees: list[Tree]
    paths: list[Places]  # One for each completion, or for a segment that has none.
    candidates: Tensor | None = None  # For each target, the tokens that it was drawn from, filled up with -1.
    likeliest: Tensor | None = None  # For each target, other tokens to score in its place, filled up likewise.
    scored: Tensor | None = None  # The targets that need a score, unless all do.
    predicting: Tensor | None = None  # The places that predict one of those, unless all are computed.

    @cached_property
    def branches(self) -> list[Branch]:
        """In the row's order, so each comes after its parent."""
        before = np.full(len(self.ids), -1)
        for path in self.paths:
            before[path[1:]] = path[:-1]
        sequence_starts = list(accumulate(self.sequences.query_lengths[:-1], initial=0))
        forks_and_ends = [*before[sequence_starts], *(path[-1] for path in self.paths)]
        edges = sorted({*sequence_starts, *(int(place) + 1 for place in forks_and_ends), len(self.ids)})
        return [Branch(range(start, end), bisect_right(edges, before[start]) - 1) for start, end in pairwise(edges)]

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


def common_length(first: list[int], second: list[int]) -> int:
    """Of the start that two lists share."""
    differences = compress(count(), map(ne, first, second))
    return next(differences, min(len(first), len(second)))


class _Layout:
    """A row in the making."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[Places] = []
        self.keys: list[Places] = []
        self._last: tuple[list[int], Places] = [], NO_PLACES

    def begin_tree(self) -> None:
        self._last = [], NO_PLACES

    def add_path(self, tokens: list[int]) -> Places:
        last_tokens, last_path = self._last
        shared = common_length(last_tokens, tokens)
        own = np.arange(len(self.ids), len(self.ids) + len(tokens) - shared)
        path = np.concatenate([last_path[:shared], own])
        if len(own):
            self.ids += tokens[shared:]
            self.positions.append(np.arange(shared, len(tokens)))
            self.keys.append(path)
        self._last = tokens, path
        return path


def build_row(
    segments: Sequence[Segment], device: torch.device, multiple_of: int | None = None, scored: Places | None = None
) -> Row:
    """Paths share only with their neighbours, so sorted ones share most.

    With `multiple_of`, tokens and targets are both padded to one length, so that it alone decides all shapes.
    Otherwise, what the `scored` targets do not need is skipped.
    """
    layout = _Layout()
    trees: list[Tree] = []
    paths: list[Places] = []
    targets: list[int] = []
    predictors = [NO_PLACES]
    for prompt, completions, images, joins_previous in segments:
        if not (joins_previous and trees):
            layout.begin_tree()
            trees.append(Tree(prompt, images, len(layout.ids), len(layout.ids), 0))
        for completion in completions or [[]]:
            paths.append(layout.add_path([*prompt, *completion[:-1]]))
            if completion:
                predictors.append(paths[-1][len(prompt) - 1 :])
                targets += completion
            trees[-1] = trees[-1]._replace(end=len(layout.ids), longest=max(trees[-1].longest, len(paths[-1]) + 1))

    real_length = len(layout.ids)
    if multiple_of:
        length = multiple_of * math.ceil(max(real_length, len(targets)) / multiple_of)
        layout.begin_tree()
        layout.add_path([0] * (length - real_length))
        predictors.append(np.zeros(length - len(targets), dtype=np.int64))
        targets += [0] * (length - len(targets))

    def tensor(values: list[int] | Places) -> Tensor:
        return torch.tensor(np.asarray(values, dtype=np.int64), device=device)

    query_lengths, key_lengths = list(map(len, layout.positions)), list(map(len, layout.keys))
    row = Row(
        ids=tensor(layout.ids),
        positions=tensor(np.concatenate(layout.positions)),
        sequences=Sequences(query_lengths, key_lengths, device, are_padded=bool(multiple_of)),
        key_index=tensor(np.concatenate(layout.keys)),
        targets=tensor(targets),
        predictors=tensor(np.concatenate(predictors)),
        real_length=real_length,
        trees=trees,
        paths=paths,
    )
    if multiple_of or not targets:
        return row
    needed = np.concatenate(predictors)
    if scored is not None:
        row, needed = replace(row, scored=tensor(scored)), needed[scored]
    return replace(row, predicting=tensor(np.unique(needed)))
