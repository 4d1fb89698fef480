"""LongRoPE, which has one set of frequencies for short inputs and another for long ones.

transformers chooses by the greatest position in a pass, so a long rollout would change all others in its row. Here each
token gets the set that its own rollout would get alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedConfig


def longest_short_input(config: PreTrainedConfig) -> int | None:
    """None for a model whose positions do not depend on the length of its input."""
    settings = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if settings.get("rope_type") != "longrope":
        return None
    return int(settings["original_max_position_embeddings"])


@contextmanager
def frequencies_by_token(decoder: nn.Module, is_long: Tensor | None) -> Iterator[None]:
    with ExitStack() as hooks:
        if is_long is not None:
            rotary = decoder.get_submodule("rotary_emb")
            hooks.enter_context(rotary.register_forward_hook(partial(_choose, is_long), with_kwargs=True))
        yield


def _choose(is_long: Tensor, rotary: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], _: Any) -> Any:
    """The module is made to give each set in turn, by positions that stay below its switch or pass it."""
    states, positions = (*args, *kwargs.values())
    switch = rotary.config.rope_parameters["original_max_position_embeddings"]
    short = rotary.forward(states, positions.clamp(max=switch - 1))
    long = rotary.forward(states, pad(positions, (0, 1), value=switch))
    return tuple(torch.where(is_long[:, None], ours[:, :-1], other) for ours, other in zip(long, short, strict=True))
