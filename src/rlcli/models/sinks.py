"""Attention sinks, as gpt-oss has them: each head's softmax has one more score, whose value is zero."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

HEAD_ALIGNMENT = 8  # Fused kernels take only head sizes that are multiples of this.


def with_sink_as_key(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For kernels that take a mask. Tensors are (1, heads, tokens, head size).

    A new first key has a 1 in a new dimension, where each query holds its head's sink. The mask must show that key.
    """
    column = (sinks / scale).to(query.dtype)[:, None, None].expand(*query.shape[:-1], 1)
    query = pad(torch.cat([query, column], dim=-1), (0, HEAD_ALIGNMENT - 1))
    key, value = (pad(states, (0, HEAD_ALIGNMENT, 1, 0)) for states in (key, value))
    key[:, :, 0, -HEAD_ALIGNMENT] = 1
    return query, key, value


class _SinkAttention(torch.autograd.Function):
    """For flash kernels, whose windows would hide such a key. Tensors are (tokens, heads, head size).

    A sink scales the output by sigmoid(lse - sink), where lse is the log of the softmax's sum. Autograd cannot be left
    to that product, since flash kernels pass no gradient through their lse. But their backward pass rebuilds the
    softmax from the lse and the output that it is given, so it is exact if both include the sink.
    """

    @staticmethod
    def forward(context: Any, flash: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> Tensor:
        output, lse = flash.forward(query, key, value)
        total = torch.logaddexp(lse, sinks.float())
        scaled: Tensor = (output * (lse - total).exp()[..., None]).to(query.dtype)
        context.flash = flash
        context.save_for_backward(query, key, value, sinks, scaled, total)
        return scaled

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, total = context.saved_tensors
        gradients = context.flash.backward(gradient.contiguous(), query, key, value, output, total)
        share = (sinks.float() - total).exp()
        of_sinks = -(share * (gradient.float() * output).sum(-1)).sum(0)
        return None, *gradients, of_sinks.to(sinks.dtype)


sink_attention: Callable[[Any, Tensor, Tensor, Tensor, Tensor], Tensor] = _SinkAttention.apply


class VarlenFlash:
    """Torch's FlashAttention over sequences laid end to end, with the lse as (tokens, heads)."""

    def __init__(self, layout: tuple[Tensor, Tensor, int, int], scale: float, window: int | None) -> None:
        self._layout = layout
        left = window - 1 if window else -1
        self._options = {"scale": scale, "window_size_left": left, "window_size_right": 0}

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        attention = torch.ops.aten._flash_attention_forward
        output, lse, *self._random, _ = attention(query, key, value, *self._layout, 0.0, True, False, **self._options)
        return output, lse.T

    def backward(self, gradient: Tensor, *saved: Tensor) -> Any:
        *states, lse = saved
        arguments = gradient, *states, lse.T.contiguous(), *self._layout, 0.0, True, *self._random
        return torch.ops.aten._flash_attention_backward(*arguments, **self._options)
