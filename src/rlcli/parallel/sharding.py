"""FSDP2: sharding a model, when its weights and gradients travel, and what differs for a sharded tensor."""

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


class Sharding:
    """When a model's weights are gathered and its gradients reduced. Of a model on one process, it does nothing."""

    def __init__(self, units: Iterable[FSDPModule] = (), settings: ShardingSpec | None = None) -> None:
        self._units = list(units)
        self._settings = settings or ShardingSpec()
        self._is_keeping_weights = False

    @contextmanager
    def updating(self) -> Iterator[None]:
        """If the plan has room, weights stay gathered within this until they change. Afterwards none is."""
        self._is_keeping_weights = self._settings.kept.gathered_weights
        if self._is_keeping_weights:
            _set_reshard_after_forward(self._units, False)
        try:
            yield
        finally:
            self._is_keeping_weights = False
            _set_reshard_after_forward(self._units, self._settings.reshard_after_forward)
            self.reshard()

    def before_backward(self, is_last_row: bool) -> None:
        """An update's last row reduces all that the others have left unreduced, and leaves no weight gathered.

        So the optimiser and `zero_grad` find shards alone, and the next forward pass gathers the new weights.
        """
        settings = self._settings
        for unit in self._units:
            # FSDP adds unreduced gradients up in its `reduce_dtype`, which is float32.
            unit.set_requires_gradient_sync(is_last_row or not settings.kept.gradients, recurse=False)
            # Replicas can add their shards up at the end with no more memory, but FSDP does not offload those.
            if not settings.offload_params:
                unit.set_requires_all_reduce(is_last_row, recurse=False)
            unit.set_reshard_after_backward(is_last_row or not self._is_keeping_weights, recurse=False)

    def after_scoring(self) -> None:
        """Frees what a backward pass would have freed."""
        if not self._is_keeping_weights:
            self.reshard()

    def reshard(self) -> None:
        """Drop gathered copies, which a change to the shards would leave stale."""
        for unit in self._units:
            unit.reshard()


def shard(
    root: nn.Module,
    blocks: Iterable[nn.Module],
    float32_layers: Iterable[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype,
    settings: ShardingSpec,
) -> Sharding:
    """Shard each block, and all else with the root.

    FSDP gathers a unit's weights in one type, so layers that must compute in float32 become units of their own.
    """
    is_cpu = mesh.device_type == "cpu"
    options: dict[str, Any] = {
        "mesh": mesh,
        "offload_policy": CPUOffloadPolicy(pin_memory=not is_cpu) if settings.offload_params else OffloadPolicy(),
        "ignored_params": {parameter for parameter in root.parameters() if _stays_whole(parameter, settings)},
    }
    for modules, gathered_dtype in ((float32_layers, torch.float32), ([*blocks, root], dtype)):
        precision = MixedPrecisionPolicy(gathered_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in modules:
            fully_shard(module, mp_policy=precision, **options)
    units = _units(root)
    _set_reshard_after_forward(units, settings.reshard_after_forward)
    for unit in units:
        # Token weights already divide by the whole update, so ranks must add their gradients, not average them.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    return Sharding(units, settings)


def _stays_whole(parameter: nn.Parameter, settings: ShardingSpec) -> bool:
    is_quantised = not parameter.is_floating_point()  # FSDP cannot unpack those.
    return is_quantised or (settings.kept.frozen_weights and not parameter.requires_grad)


def _units(root: nn.Module) -> list[FSDPModule]:
    """The root comes first."""
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def _set_reshard_after_forward(units: list[FSDPModule], reshards: bool) -> None:
    """The root never does, as the backward pass begins with its head, and would gather it again at once."""
    for unit in units:
        unit.set_reshard_after_forward(reshards and unit is not units[0], recurse=False)


@contextmanager
def gathered(root: nn.Module, settings: ShardingSpec) -> Iterator[None]:
    """Hold all weights on this process, so that it can run forward passes without the others."""
    units = _units(root)
    _set_reshard_after_forward(units, False)
    for unit in units:
        unit.unshard()
    try:
        yield
    finally:
        _set_reshard_after_forward(units, settings.reshard_after_forward)
        for unit in units:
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
