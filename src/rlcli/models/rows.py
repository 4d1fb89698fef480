"""A row: prompts and their completions end to end, with each prompt computed once.

tokens      p0 p1 p2 | a0 a1 | b0 b1 b2        a has 3 tokens and b has 4. A completion's last token
positions    0  1  2 |  3  4 |  3  4  5        predicts nothing, so it is only a target.
keys of a   p0 p1 p2   a0 a1
keys of b   p0 p1 p2           b0 b1 b2
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlcli.models.attention import Kernel, LayerOptions, Sequences, causal_mask, dense_kernel, sdpa_kernel


class Segment(NamedTuple):
    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Row:
    ids: Tensor
    positions: Tensor
    sequences: Sequences
    key_index: Tensor  # The keys of every sequence, as places in the row.
    targets: Tensor  # Every completion token, in order.
    predictors: Tensor  # For each target, the place in the row that predicts it.
    real_length: int  # Without padding.
    candidates: Tensor | None = None  # For each target, the tokens that it was drawn from, filled up with -1.
    _dense_masks: dict[int | None, Tensor] = field(default_factory=dict)

    def for_one_pass(self) -> "Row":
        """A view whose masks go when the pass is over. A step holds all its rows, and masks are quadratic."""
        return replace(self, sequences=replace(self.sequences, _masks={}), _dense_masks={})

    def attend(
        self, kernel: Kernel, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions
    ) -> Tensor:
        if self.sequences.are_padded and kernel is sdpa_kernel:
            return dense_kernel(query, key, value, self._dense_mask(options.window, query.dtype), options)
        key, value = key.index_select(0, self.key_index), value.index_select(0, self.key_index)
        return kernel(query, key, value, self.sequences, options)

    def _dense_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Built on the host, where a new shape costs nothing, and shared by all layers."""
        if window not in self._dense_masks:
            mask = torch.full((len(self.ids), len(self.ids)), -torch.inf, dtype=dtype)
            keys = self.key_index.cpu().split(self.sequences.key_lengths)
            for queries, own in zip(mask.split(self.sequences.query_lengths), keys, strict=True):
                queries[:, own] = causal_mask(len(queries), len(own), window, dtype, mask.device)
            self._dense_masks[window] = mask.to(self.ids.device)
        return self._dense_masks[window]


def build_row(segments: Sequence[Segment], device: torch.device, multiple_of: int | None = None) -> Row:
    """With `multiple_of`, tokens and targets are both padded to one length, so that it alone decides all shapes."""
    ids: list[int] = []
    positions: list[int] = []
    key_index: list[int] = []
    targets: list[int] = []
    predictors: list[int] = []
    sequences = Sequences([], [], device, are_padded=bool(multiple_of))

    def add_sequence(tokens: Sequence[int], context: range) -> range:
        places = range(len(ids), len(ids) + len(tokens))
        if tokens:
            ids.extend(tokens)
            positions.extend(range(len(context), len(context) + len(tokens)))
            key_index.extend([*context, *places])
            sequences.query_lengths.append(len(tokens))
            sequences.key_lengths.append(len(context) + len(tokens))
        return places

    for prompt, completions in segments:
        prompt_places = add_sequence(prompt, context=range(0))
        for completion in completions:
            predictors.extend([prompt_places[-1], *add_sequence(completion[:-1], context=prompt_places)])
            targets.extend(completion)
    real_length = len(ids)
    if multiple_of:
        length = multiple_of * math.ceil(max(len(ids), len(targets)) / multiple_of)
        add_sequence([0] * (length - len(ids)), context=range(0))
        for padded in (targets, predictors):
            padded.extend([0] * (length - len(padded)))

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    return Row(
        tensor(ids), tensor(positions), sequences, tensor(key_index), tensor(targets), tensor(predictors), real_length
    )
