"""The attention kernels. Each computes causal attention over sequences laid end to end.

If a sequence has more keys than queries, its queries line up with its last keys, as in flash-attn. A flash kernel hands
a layer that it cannot run to the next best, so that a few odd layers do not slow the whole model down.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import distributions
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from rlcli.models.hardware import Hardware
from rlcli.models.recomputing import recomputable
from rlcli.models.sinks import VarlenFlash, sink_attention, with_sink_as_key

HOPPER = 9  # The compute capability of an H100.
WIDEST_FLASH_HEAD = 256
MASK_ALIGNMENT = 16  # CUDA's memory-efficient kernel copies a mask, in every layer, unless its rows are aligned.


@dataclass(frozen=True)
class LayerOptions:
    scale: float
    window: int | None = None  # A token sees this many tokens, itself included.
    softcap: float | None = None
    chunk: int | None = None  # A token sees none before the last multiple of this position.
    sinks: Tensor | None = None  # One score for each head.
    sees_whole_images: bool = False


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


def causal_mask(
    queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device, looks_ahead: bool = False
) -> Tensor:
    positions = torch.arange(keys, device=device)
    distance = positions[-queries:, None] - positions
    is_hidden = distance >= (window or keys)
    if not looks_ahead:
        is_hidden |= distance < 0
    aligned = torch.zeros(queries, MASK_ALIGNMENT * math.ceil(keys / MASK_ALIGNMENT), dtype=dtype, device=device)
    return aligned[:, :keys].masked_fill_(is_hidden, -torch.inf)


# Queries, keys and values are (tokens, heads, head size). Keys and values may have fewer heads.
Kernel = Callable[[Tensor, Tensor, Tensor, Sequences, LayerOptions], Tensor]


def available_kernels(hardware: Hardware, allow_flash: bool) -> list[Kernel]:
    """The kernels that may run here, fastest first."""
    if not allow_flash or hardware.device.type != "cuda" or hardware.dtype != torch.bfloat16:
        return [sdpa_kernel]
    generation, _ = torch.cuda.get_device_capability(hardware.device)
    # By the names under which they are installed, as versions 2 and 4 share a Python package.
    packages = [
        ("flash_attn_3", flash_attn_3_kernel, generation == HOPPER),
        ("flash_attn_4", flash_attn_4_kernel, generation >= HOPPER),
        ("flash_attn", flash_attn_kernel, True),
    ]
    installed: list[Kernel] = [kernel for name, kernel, suits in packages if suits and any(distributions(name=name))]
    return [*installed, torch_varlen_kernel, sdpa_kernel]


def flash_attn_kernel(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: LayerOptions) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return _flash_attn(flash_attn_varlen_func, -1, query, key, value, sequences, options)


def flash_attn_3_kernel(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: LayerOptions
) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    return _flash_attn(flash_attn_varlen_func, -1, query, key, value, sequences, options)


def flash_attn_4_kernel(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: LayerOptions
) -> Tensor:
    from flash_attn.cute import flash_attn_varlen_func

    def without_lse(*states: Tensor, **settings: Any) -> Any:
        return flash_attn_varlen_func(*states, **settings)[0]

    return _flash_attn(without_lse, None, query, key, value, sequences, options)


def _flash_attn(
    attention: Callable[..., Tensor],
    unlimited: int | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    options: LayerOptions,
) -> Tensor:
    """The versions order their arguments differently, and each has its own value for an `unlimited` window."""
    if options.sinks is not None or not _suits_flash(query, value):
        return torch_varlen_kernel(query, key, value, sequences, options)
    names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    output = attention(
        query,
        key,
        _as_wide_as(key, value),
        **dict(zip(names, sequences.varlen_arguments, strict=True)),
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else (unlimited, unlimited),
        softcap=options.softcap or 0.0,
    )
    return output[..., : value.shape[-1]]


def torch_varlen_kernel(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: LayerOptions
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if options.softcap or not _suits_flash(query, value):
        return sdpa_kernel(query, key, value, sequences, options)
    width, value = value.shape[-1], _as_wide_as(key, value)
    if options.sinks is not None:
        flash = VarlenFlash(sequences.varlen_arguments, options.scale, options.window)
        return sink_attention(flash, query, key, value, options.sinks)[..., :width]
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        attention = partial(varlen_attn, enable_gqa=True)
    else:
        attention = partial(varlen_attn)
        key, value = for_every_head(query, key, value)
    window = (options.window - 1 if options.window else -1, 0)
    output = attention(query, key, value, *sequences.varlen_arguments, scale=options.scale, window_size=window)
    assert isinstance(output, Tensor)
    return output[..., :width]


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    return value.shape[-1] <= query.shape[-1] <= WIDEST_FLASH_HEAD


def _as_wide_as(key: Tensor, value: Tensor) -> Tensor:
    """Under multi-head latent attention (MLA) values are narrower than keys, which fused kernels do not take."""
    missing = key.shape[-1] - value.shape[-1]
    return pad(value, (0, missing)) if missing > 0 else value


def sdpa_kernel(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: LayerOptions) -> Tensor:
    """Runs on any device, one sequence at a time."""
    queries = query.split(sequences.query_lengths)
    keys, values = key.split(sequences.key_lengths), value.split(sequences.key_lengths)
    outputs = []
    for sequence in zip(queries, keys, values, strict=True):
        q, k, v = (states.transpose(0, 1).unsqueeze(0) for states in sequence)
        query_length, key_length = q.shape[2], k.shape[2]
        is_plain = key_length <= (options.window or key_length) and not options.softcap and options.sinks is None
        if is_plain and query_length == key_length:
            output = _sdpa(q, k, v, None, options.scale)
        elif is_plain and q.is_cuda:  # There the kernels line queries up with the last keys themselves.
            output = _sdpa(q, k, v, causal_lower_right(query_length, key_length), options.scale)
        else:
            output = _masked(q, k, v, sequences.mask(query_length, key_length, options.window, q.dtype), options)
        outputs.append(output.squeeze(0).transpose(0, 1))
    return recomputable(lambda *parts: torch.cat(parts), *outputs)  # The kernel keeps each output anyway.


def dense_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: LayerOptions) -> Tensor:
    """The whole row under one mask. It does more arithmetic, but no shape depends on where the sequences end."""
    q, k, v = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
    return _masked(q, k, v, mask, options).squeeze(0).transpose(0, 1)


def _masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: LayerOptions) -> Tensor:
    if options.softcap:
        key, value = for_every_head(query, key, value)
        scores = soft_cap(query @ key.mT * options.scale, options.softcap) + mask
        return softmax_with_sinks(scores, options.sinks).to(value.dtype) @ value
    if options.sinks is None:
        return _sdpa(query, key, value, mask, options.scale)
    states = with_sink_as_key(query, key, value, options.sinks, options.scale)
    return _sdpa(*states, pad(mask, (1, 0)), options.scale)[..., : value.shape[-1]]


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Scores are (batch, heads, queries, keys). The sinks are by head, or by head and query."""
    if sinks is None:
        return scores.softmax(-1, dtype=torch.float32)
    column = sinks.float().view(scores.shape[1], -1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores.float(), column], dim=-1).softmax(-1)[..., :-1]


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Causal, if there is no mask."""
    # Shared key heads would send CUDA to its math kernel, which holds the scores of all pairs of tokens.
    if query.is_cuda:
        key, value = for_every_head(query, key, value)
    output = scaled_dot_product_attention(
        query, key, _as_wide_as(key, value), mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
    )
    return output[..., : value.shape[-1]]


def for_every_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values with as many heads as the queries. Heads are the second axis."""
    repeats = query.shape[1] // key.shape[1]
    if repeats == 1:
        return key, value
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(scores / cap) if cap else scores
