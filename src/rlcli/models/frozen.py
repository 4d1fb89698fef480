"""The policy as the built-in sampler runs it: without FSDP's hooks, and with copies of its linear layers.

The copies are faster, since the adapter is merged in and they need no gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from rlcli.models.head import Head
from rlcli.models.lora import ADAPTER
from rlcli.models.onednn import frozen_linear
from rlcli.models.policy import Policy

COPY_SHARE_OF_MEMORY = 0.15


class _Frozen(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight = merged = layer.weight.detach()  # A few models read `weight` for its type.
        self.bias = None if layer.bias is None else layer.bias.detach()
        if hasattr(layer, "lora_A"):
            down, up = (matrices[ADAPTER].weight for matrices in (layer.lora_A, layer.lora_B))
            merged = torch.addmm(merged, up, down, alpha=layer.scaling[ADAPTER])
        self._apply_to = frozen_linear(merged, self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._apply_to(inputs)


@contextmanager
def frozen_for_sampling(policy: Policy) -> Iterator[Head]:
    """Swap the layers for copies, leaving their own weights unchanged. Yields the head to use meanwhile.

    Only in float32: merged in bfloat16, a small update would be rounded away. Not on a GPU, whose plan has no room.
    """
    places = list(_plain_layers(policy.decoder))
    size = sum(layer.weight.nbytes for layer in [policy.head.layer, *(layer for _, _, layer in places)])
    hardware = policy.hardware
    fits = policy.world.size * size <= COPY_SHARE_OF_MEMORY * hardware.memory_bytes
    if hardware.dtype != torch.float32 or hardware.device.type == "cuda" or not policy.shares_prompts or not fits:
        yield policy.head
        return
    try:
        for parent, name, layer in places:
            setattr(parent, name, _Frozen(layer))
        yield replace(policy.head, layer=_Frozen(policy.head.layer)) if _is_plain(policy.head.layer) else policy.head
    finally:
        for parent, name, layer in places:
            setattr(parent, name, layer)


@contextmanager
def without_fsdp_hooks(policy: Policy) -> Iterator[None]:
    """With all weights gathered, the hooks only make FSDP's streams wait for ours, which would fail a CUDA graph."""
    units = [module for module in policy.modules() if isinstance(module, FSDPModule)]
    tables = [hooks for unit in units for hooks in (unit._forward_pre_hooks, unit._forward_hooks)]
    copies = [dict(hooks) for hooks in tables]
    try:
        for hooks in tables:
            for key in [key for key, hook in hooks.items() if hook.__module__.startswith("torch.distributed.fsdp")]:
                del hooks[key]
        yield
    finally:
        for hooks, before in zip(tables, copies, strict=True):
            in_order = before | hooks
            hooks.clear()
            hooks.update(in_order)


def _plain_layers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for name, layer in parent.named_children():
        if _is_plain(layer):
            yield parent, name, layer
        elif not isinstance(layer, lora.LoraLayer | ModulesToSaveWrapper):  # Those read their parts' weights.
            yield from _plain_layers(layer)


def _is_plain(layer: nn.Module) -> bool:
    """Subclasses of Linear, such as quantised layers and routers, compute something else. So does DoRA."""
    if isinstance(layer, lora.Linear) and not layer.use_dora[ADAPTER]:
        layer = layer.base_layer
    return type(layer) is nn.Linear
