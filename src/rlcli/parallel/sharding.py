"""FSDP2: sharding a model, and the few things that differ for a sharded tensor."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlcli.config.specs import ShardingSpec


def shard(
    root: nn.Module,
    blocks: Iterable[nn.Module],
    float32_layers: Iterable[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype,
    settings: ShardingSpec,
) -> None:
    """Shard each block, and all else with the root. Quantised weights are not sharded: FSDP cannot unpack them.

    FSDP gathers a unit's weights in one type, so layers that must compute in float32 become units of their own.
    """
    is_cpu = mesh.device_type == "cpu"
    options: dict[str, Any] = {
        "mesh": mesh,
        "reshard_after_forward": settings.reshard_after_forward,
        "offload_policy": CPUOffloadPolicy(pin_memory=not is_cpu) if settings.offload_params else OffloadPolicy(),
        "ignored_params": {parameter for parameter in root.parameters() if not parameter.is_floating_point()},
    }
    for modules, gathered_dtype in ((float32_layers, torch.float32), ([*blocks, root], dtype)):
        precision = MixedPrecisionPolicy(gathered_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in modules:
            fully_shard(module, mp_policy=precision, **options)
    for unit in _units(root):
        # Token weights already divide by the whole update, so ranks must add their gradients, not average them.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


def _units(root: nn.Module) -> list[FSDPModule]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def reshard(root: nn.Module) -> None:
    """Drop gathered copies, which a forward pass may have kept and a change to the shards would leave stale."""
    for unit in _units(root):
        unit.reshard()


@contextmanager
def gathered(root: nn.Module, settings: ShardingSpec) -> Iterator[None]:
    """Hold all weights on this process, so that it can run forward passes without the others."""
    for unit in _units(root):
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    try:
        yield
    finally:
        for unit in _units(root):
            unit.set_reshard_after_forward(settings.reshard_after_forward, recurse=False)
            unit.reshard()


def local(tensor: Tensor) -> Tensor:
    """This process's part, as a view."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """All of a tensor. For a sharded one this is a collective."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def fill(target: Tensor, source: Tensor) -> None:
    """Copy this process's rows of `source` into `target`, reading no others."""
    part = local(target)
    if isinstance(target, DTensor):
        mesh = target.device_mesh["shard"]
        start = mesh.get_local_rank() * math.ceil(len(source) / mesh.size())
        source = source[start : start + len(part)]
    part.copy_(source)
