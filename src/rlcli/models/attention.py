"""The one attention function that rlcli registers with transformers, and the kernels behind it.

That function does no arithmetic. Each forward pass brings an `Attend` that knows which token sees which: a packed row
when training or prefilling, a key-value cache when decoding. A kernel computes causal attention over sequences laid
end to end. If a sequence has more keys than queries, its queries line up with its last keys, as in flash-attn.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rlcli.models.hardware import Hardware

IMPLEMENTATION = "rlcli"

WIDEST_FLASH_HEAD = 256
MASK_ALIGNMENT = 16  # CUDA's memory-efficient kernel copies a mask, in every layer, unless its rows are aligned.


@dataclass(frozen=True)
class LayerOptions:
    scale: float
    window: int | None = None  # A token sees this many tokens, itself included.
    softcap: float | None = None


# Queries, keys and values are (tokens, heads, head size). Keys and values may have fewer heads.
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, LayerOptions], Tensor]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or any(kwargs.get(name) is not None for name in ("s_aux", "position_bias")):
        raise ValueError("its attention has sinks, biases or a mask of its own")
    window = kwargs.get("sliding_window")
    if "sliding_window" not in kwargs:
        # Some models put their window only into the mask, which transformers does not build for us.
        config = getattr(module, "config", None)
        layer_types = getattr(config, "layer_types", None)
        if not layer_types or layer_types[module.layer_idx] == "sliding_attention":
            window = getattr(config, "sliding_window", None) or None
    options = LayerOptions(scaling or query.shape[-1] ** -0.5, window, softcap)
    # Under autocast, norms and rotary embeddings leave queries and keys in float32.
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    return attend(module, query, key, value, options).unsqueeze(0).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)


@dataclass(frozen=True)
class Sequences:
    query_lengths: list[int]
    key_lengths: list[int]
    device: torch.device
    are_padded: bool = False
    _masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)

    @cached_property
    def varlen_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        """Where the queries and the keys of each sequence start, and the greatest number of each."""
        query_starts, key_starts = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device)
            for lengths in (self.query_lengths, self.key_lengths)
        )
        return query_starts, key_starts, max(self.query_lengths), max(self.key_lengths)

    def mask(self, queries: int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """An additive mask, kept so that all layers of a pass share one copy."""
        if (queries, keys, window) not in self._masks:
            self._masks[queries, keys, window] = causal_mask(queries, keys, window, dtype, self.device)
        return self._masks[queries, keys, window]


def causal_mask(queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    positions = torch.arange(keys, device=device)
    distance = positions[-queries:, None] - positions
    is_hidden = (distance < 0) | (distance >= (window or keys))
    aligned = torch.zeros(queries, MASK_ALIGNMENT * math.ceil(keys / MASK_ALIGNMENT), dtype=dtype, device=device)
    return aligned[:, :keys].masked_fill_(is_hidden, -torch.inf)


Kernel = Callable[[Tensor, Tensor, Tensor, Sequences, LayerOptions], Tensor]


def available_kernels(hardware: Hardware, allow_flash: bool) -> list[Kernel]:
    """The kernels that may run here, fastest first."""
    if not allow_flash or hardware.device.type != "cuda" or hardware.dtype != torch.bfloat16:
        return [sdpa_kernel]
    if find_spec("flash_attn"):
        return [flash_attn_kernel, torch_varlen_kernel, sdpa_kernel]
    return [torch_varlen_kernel, sdpa_kernel]


def flash_attn_kernel(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: LayerOptions) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    if not _suits_flash(query, value):
        return sdpa_kernel(query, key, value, sequences, options)
    output: Tensor = flash_attn_varlen_func(
        query,
        key,
        value,
        *sequences.varlen_arguments,
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else (-1, -1),
        softcap=options.softcap or 0.0,
    )
    return output


def torch_varlen_kernel(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: LayerOptions
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if options.softcap:
        raise ValueError("torch's varlen kernel has no soft cap")
    if not _suits_flash(query, value):
        return sdpa_kernel(query, key, value, sequences, options)
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        attention = partial(varlen_attn, enable_gqa=True)
    else:
        attention = partial(varlen_attn)
        key, value = _for_every_head(query, key, value)
    window = (options.window - 1 if options.window else -1, 0)
    output = attention(query, key, value, *sequences.varlen_arguments, scale=options.scale, window_size=window)
    assert isinstance(output, Tensor)
    return output


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    """Asked of each layer, so that a few with odd heads do not take a whole model off the flash kernel."""
    return query.shape[-1] == value.shape[-1] <= WIDEST_FLASH_HEAD


def sdpa_kernel(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: LayerOptions) -> Tensor:
    """Runs on any device, one sequence at a time."""
    queries = query.split(sequences.query_lengths)
    keys, values = key.split(sequences.key_lengths), value.split(sequences.key_lengths)
    outputs = []
    for sequence in zip(queries, keys, values, strict=True):
        q, k, v = (states.transpose(0, 1).unsqueeze(0) for states in sequence)
        query_length, key_length = q.shape[2], k.shape[2]
        is_plain = key_length <= (options.window or key_length) and not options.softcap
        if is_plain and query_length == key_length:
            output = _sdpa(q, k, v, None, options.scale)
        elif is_plain and q.is_cuda:  # There the kernels line queries up with the last keys themselves.
            output = _sdpa(q, k, v, causal_lower_right(query_length, key_length), options.scale)
        else:
            output = _masked(q, k, v, sequences.mask(query_length, key_length, options.window, q.dtype), options)
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def dense_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: LayerOptions) -> Tensor:
    """The whole row under one mask. It does more arithmetic, but no shape depends on where the sequences end."""
    q, k, v = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
    return _masked(q, k, v, mask, options).squeeze(0).transpose(0, 1)


def _masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: LayerOptions) -> Tensor:
    if not options.softcap:
        return _sdpa(query, key, value, mask, options.scale)
    key, value = _for_every_head(query, key, value)
    scores = soft_cap(query @ key.mT * options.scale, options.softcap) + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Causal, if there is no mask."""
    # Shared key heads would send CUDA to its math kernel, which holds the scores of all pairs of tokens.
    if query.is_cuda:
        key, value = _for_every_head(query, key, value)
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
    )


def _for_every_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values with as many heads as the queries. Heads are the second axis."""
    repeats = query.shape[1] // key.shape[1]
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(scores / cap) if cap else scores
