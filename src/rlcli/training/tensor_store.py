"""The tensors of a checkpoint, through torch.distributed.checkpoint. Every process writes and reads its own shards."""

import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from rlcli.models.policy import Policy
from rlcli.system.errors import UserError, first_line
from rlcli.training.learner import Learner


class TensorStore:
    """Keys are `weights/<parameter>`, `reference/<parameter>` and `optimizer/<parameter>/<slot>`."""

    def __init__(self, policy: Policy, learner: Learner | None) -> None:
        """Without a learner it can only load weights."""
        self._parameters = policy.trained_parameters()
        self._optimizer = learner.optimizer if learner else None
        self._reference = learner.reference.weights if learner and learner.reference else {}
        self._world = policy.world

    def save(self, folder: Path, with_optimizer: bool) -> str | None:
        """Returns why it failed, if it did. All processes learn of a failure, and can go on together."""
        tensors = self._weights() | {f"reference/{name}": tensor for name, tensor in self._reference.items()}
        if self._optimizer and with_optimizer:
            tensors |= {f"optimizer/{name}/{slot}": value for (name, slot), value in self._optimizer.state().items()}
        try:
            self._run(dcp.save, tensors, folder)
        except dcp.CheckpointException as failure:
            error, _ = next(iter(failure.failures.values()))
            # torch's writer reports a full disk as an "unexpected pos".
            return "a write failed" if isinstance(error, RuntimeError) else first_line(error)
        return None

    def load(self, folder: Path, with_optimizer: bool) -> None:
        stored: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = self._weights()
        _check_fit(tensors, stored, folder)
        # If the earlier run had no reference, ours stays the policy as that run began.
        tensors |= {key: t for name, t in self._reference.items() if (key := f"reference/{name}") in stored}
        slots: dict[tuple[str, str], Tensor] = {}
        for key, entry in stored.items():
            if self._optimizer and with_optimizer and key.startswith("optimizer/"):
                _, name, slot = key.split("/")
                tensors[key] = slots[name, slot] = self._optimizer.blank_state(name, entry.size, entry.properties.dtype)
        self._run(dcp.load, tensors, folder)
        if self._optimizer:
            self._optimizer.load_state(slots)

    def _weights(self) -> dict[str, Tensor]:
        return {f"weights/{name}": parameter.detach() for name, parameter in self._parameters.items()}

    def _run(self, operation: Any, tensors: dict[str, Tensor], folder: Path) -> None:
        with warnings.catch_warnings(action="ignore"):  # It warns when there is only one process.
            operation(
                tensors, checkpoint_id=folder, process_group=self._world.control_group, no_dist=self._world.size == 1
            )


def _check_fit(weights: dict[str, Tensor], stored: dict[str, Any], folder: Path) -> None:
    ours = {key: tuple(tensor.shape) for key, tensor in weights.items()}
    theirs = {key: tuple(entry.size) for key, entry in stored.items() if key.startswith("weights/")}
    if differing := sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)):
        key = differing[0]
        raise UserError(
            f"{folder} trained other weights than this config does: `{key.removeprefix('weights/')}` is "
            f"{theirs.get(key, 'absent')} there and {ours.get(key, 'absent')} here. "
            "Use the model and adapter settings that are in its state.json."
        )
