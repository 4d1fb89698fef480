"""Context parallelism, as in DeepSpeed Ulysses (Jacobs et al., arXiv 2309.14509).

Each process runs a slice of the row through the model. Around attention an all-to-all trades "all heads of some
tokens" for "some heads of all tokens", so the attention function itself needs no change.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class RowSlice:
    """This process's part of a row of `length` tokens. The last parts are padded to the size of the first."""

    group: dist.ProcessGroup
    length: int

    @property
    def size(self) -> int:
        return math.ceil(self.length / self.group.size())

    @property
    def start(self) -> int:
        return self.group.rank() * self.size

    def of(self, per_token: Tensor) -> Tensor:
        part = per_token[self.start : self.start + self.size]
        return torch.cat([part, part.new_zeros(self.size - len(part), *part.shape[1:])])

    def attend(
        self, attention: Callable[[Tensor, Tensor, Tensor], Tensor], query: Tensor, *keys_values: Tensor
    ) -> Tensor:
        """Tensors are (tokens, heads, head size)."""
        ranks, heads = self.group.size(), query.shape[1]
        repeats = _key_repeats(heads, keys_values[0].shape[1], ranks)
        key, value = (states.repeat_interleave(repeats, dim=1) for states in keys_values)
        # Whole key heads with their query heads go to a rank. Empty ones fill up what the ranks do not divide.
        empty = -key.shape[1] % ranks
        padded = (pad(states, (0, 0, 0, empty * states.shape[1] // key.shape[1])) for states in (query, key, value))
        output = attention(*map(self._to_all_tokens, padded))

        output = pad(output, (0, 0, 0, 0, 0, ranks * self.size - self.length))
        by_rank = _all_to_all(output.unflatten(0, (ranks, -1)), self.group)
        return by_rank.transpose(0, 1).flatten(1, 2)[:, :heads]

    def _to_all_tokens(self, states: Tensor) -> Tensor:
        ranks = self.group.size()
        by_rank = _all_to_all(states.unflatten(1, (ranks, -1)).transpose(0, 1), self.group)
        return by_rank.flatten(0, 1)[: self.length]

    def combine(self, values: Tensor, is_ours: Tensor) -> Tensor:
        """All ranks' values in one tensor. The gradient flows back to ours alone, so the ranks' gradients add up."""
        ours = values.new_zeros(len(is_ours), *values.shape[1:]).index_put((is_ours,), values)
        total = ours.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (ours - ours.detach())


def _key_repeats(heads: int, key_heads: int, ranks: int) -> int:
    """How often to repeat each key head so that the busiest rank has the fewest heads."""
    shared_by = heads // key_heads
    choices = (repeats for repeats in range(1, shared_by + 1) if shared_by % repeats == 0)
    return min(choices, key=lambda repeats: math.ceil(key_heads * repeats / ranks) * (shared_by // repeats + 1))


class _AllToAll(torch.autograd.Function):
    """Send part i of the first axis to rank i. It is its own transpose."""

    @staticmethod
    def forward(context: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, context.group), None


_all_to_all: Callable[[Tensor, dist.ProcessGroup], Tensor] = _AllToAll.apply
