"""The one attention function that rlcli registers with transformers.

It does no arithmetic. It reads from the layer which kind of attention that is. Each forward pass brings a `Mixer` that
knows which token sees which: a packed row when training or prefilling, a key-value cache when decoding.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from rlcli.models.kernels import LayerOptions

IMPLEMENTATION = "rlcli"

# A hybrid model's layers, on a batch of plain sequences: (batch, tokens, ...). A scan also takes and gives a state.
Convolve = Callable[[Tensor], Tensor]
Scan = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]


class Mixer(Protocol):
    """All the ways in which a layer lets a token see earlier ones. The first axis of each tensor is the tokens."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """Tensors are (tokens, heads, head size). Keys and values may have fewer heads."""

    def convolve(self, convolve: Convolve, inputs: Tensor, reach: int) -> Tensor:
        """A token sees `reach` earlier ones."""

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor: ...


def use_own_attention(decoder: Any) -> None:
    """The towers of a multimodal model keep their stock attention."""
    decoder.set_attn_implementation(IMPLEMENTATION)
    for layer in decoder.modules():
        # Llama 4 would scale queries by their place in the row, and not by their position.
        if getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope:
            layer.attn_temperature_tuning, layer.scales_by_position = False, True


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    mixer: Mixer,
    positions: Tensor,
    **settings: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or settings.get("position_bias") is not None:
        raise ValueError("its attention has biases or a mask of its own")
    if getattr(layer, "scales_by_position", False):
        query = query * (1 + layer.attn_scale * torch.log1p((positions[:, None] + 1) // layer.floor_scale))
    # Under autocast, norms and rotary embeddings leave queries and keys in float32.
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    output = mixer.attend(layer, query, key, value, _options(layer, query.shape[-1], settings))
    return output.unsqueeze(0).contiguous(), None


def _options(layer: Any, head_size: int, settings: dict[str, Any]) -> LayerOptions:
    """Some of these are only in the mask, which transformers does not build for us. They come from the config."""
    config: Any = getattr(layer, "config", None)
    kind = config.layer_types[layer.layer_idx] if getattr(config, "layer_types", None) else None
    window = settings.get("sliding_window")
    if "sliding_window" not in settings and kind in (None, "sliding_attention"):
        window = getattr(config, "sliding_window", None) or None
    sees_whole_images = getattr(config, "model_type", None) == "gemma3_text"
    if getattr(config, "use_bidirectional_attention", None) == "vision":  # Gemma 4, in its sliding layers.
        sees_whole_images = window is not None
    return LayerOptions(
        scale=settings.get("scaling") or head_size**-0.5,
        window=window,
        softcap=settings.get("softcap"),
        chunk=config.attention_chunk_size if kind == "chunked_attention" else None,
        sinks=settings.get("s_aux"),
        sees_whole_images=sees_whole_images,
    )


AttentionInterface.register(IMPLEMENTATION, _attention)
