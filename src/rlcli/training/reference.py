"""The policy as the run began, which the KL term pulls towards. It can be the teacher too."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlcli.models.policy import Policy
from rlcli.parallel.sharding import local


class Reference:
    """A copy of the trained weights alone, sharded as they are. With LoRA that is just the adapter."""

    def __init__(self, policy: Policy) -> None:
        self._parameters = policy.trained_parameters()
        self._device = policy.hardware.device
        self._sharding = policy.sharding
        self.weights = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}

    @contextmanager
    def in_place_of_policy(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def copy_policy(self) -> None:
        for name, parameter in self._parameters.items():
            local(self.weights[name]).copy_(local(parameter))

    def move_towards_policy(self, share: float) -> None:
        """As in TR-DPO (Gorbatovski et al., arXiv 2404.09656)."""
        for name, parameter in self._parameters.items():
            local(self.weights[name]).lerp_(local(parameter), share)

    def _swap(self) -> None:
        self._sharding.reshard()
        # FSDP copies offloaded shards without waiting, and a copy that is still queued must not see the swap.
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        for name, parameter in self._parameters.items():
            ours, theirs = local(self.weights[name]), local(parameter)
            spare = ours.clone()
            ours.copy_(theirs)
            theirs.copy_(spare)
