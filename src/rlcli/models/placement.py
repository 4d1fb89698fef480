"""Bring weights from the memory-mapped checkpoint to where they are computed on, in the type they are held in."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from rlcli.config.specs import ShardingSpec
from rlcli.models.hardware import Hardware
from rlcli.models.policy import Policy
from rlcli.models.rows import Segment, build_row
from rlcli.parallel.sharding import fill, shard


def decoder_blocks(model: nn.Module) -> nn.ModuleList:
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda blocks: sum(parameter.numel() for parameter in blocks.parameters()))


def shallow_copy(model: Any, hardware: Hardware) -> Any:
    """The model on its device, with only as many blocks as it takes to have one of each kind."""
    blocks = decoder_blocks(model)
    kinds = [tuple(type(module) for module in block.modules()) for block in blocks]
    count = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    copies: dict[int, Any] = {}  # One memo for both, so that the blocks share the copied config.
    copies[id(blocks)] = copy.deepcopy(blocks[:count], copies)
    shallow = copy.deepcopy(model, copies)
    for parameter in shallow.requires_grad_(False).parameters():
        parameter.data = parameter.data.to(hardware.device, _held_dtype(parameter, model.dtype, hardware))
    _move_buffers(shallow, hardware)
    return shallow


def place(policy: Policy, stored_dtype: torch.dtype, settings: ShardingSpec) -> None:
    """With several processes each reads only its own rows of every weight, so none ever holds the whole model."""
    hardware, mesh = policy.hardware, policy.world.mesh
    sources: dict[str, Tensor] = {}
    blocks = decoder_blocks(policy)
    float32_layers = _float32_layers(blocks, stored_dtype) if hardware.dtype != torch.float32 else []
    _move_buffers(policy, hardware)
    for name, parameter in policy.named_parameters():
        if parameter.is_floating_point():  # Quantised weights are in place already.
            sources[name] = parameter.detach()
            dtype = _held_dtype(parameter, stored_dtype, hardware)
            _replace(parameter, torch.empty(parameter.shape, dtype=dtype, device="meta"))
    if mesh:
        shard(policy, blocks, float32_layers, mesh, hardware.dtype, settings)

    home = torch.device("cpu") if mesh and settings.offload_params else hardware.device
    for name, parameter in policy.named_parameters():
        if name in sources:
            _replace(parameter, torch.empty_like(parameter.detach(), device=home))
            fill(parameter, sources.pop(name))
    if mesh:  # FSDP takes the first module that runs for its root, and the sampler runs inner ones.
        policy.logprobs(build_row([Segment([0], [[0]])], hardware.device), 1.0)


def _replace(parameter: nn.Parameter, data: Tensor) -> None:
    """In place, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))


def _held_dtype(parameter: nn.Parameter, stored_dtype: torch.dtype, hardware: Hardware) -> torch.dtype:
    if not parameter.is_floating_point():
        return parameter.dtype
    # Frozen weights can be held in the compute type. Trained ones cannot: bfloat16 rounds small updates away.
    return torch.float32 if parameter.requires_grad or _needs_float32(parameter, stored_dtype) else hardware.dtype


def _needs_float32(parameter: nn.Parameter, stored_dtype: torch.dtype) -> bool:
    """transformers loads a few weights, such as routers, in float32 whatever the checkpoint's type."""
    return parameter.dtype == torch.float32 != stored_dtype


def _float32_layers(blocks: nn.ModuleList, stored_dtype: torch.dtype) -> list[nn.Module]:
    """The layers inside the blocks that have such weights, innermost first."""
    return [
        layer
        for block in blocks
        for name, layer in reversed(list(block.named_modules()))
        if name and ".lora_" not in name
        if any(_needs_float32(parameter, stored_dtype) for parameter in layer.parameters(recurse=False))
    ]


def _move_buffers(model: nn.Module, hardware: Hardware) -> None:
    for buffer in model.buffers():
        buffer.data = buffer.data.to(hardware.device)
