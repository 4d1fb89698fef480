"""The tensors of a checkpoint, through torch.distributed.checkpoint. Every process writes and reads its own shards."""

import warnings
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from rlcli.models.anatomy import name_in_whole_model, towers
from rlcli.models.lora import STORED_PREFIX
from rlcli.models.policy import Policy
from rlcli.storage.checkpoint_folders import Checksums
from rlcli.system.errors import UserError
from rlcli.training.learner import Learner
from rlcli.training.tensor_writer import TensorWriter

PUBLISHED_NAMES_FORMAT = 3

Shapes = dict[str, tuple[int, ...]]


class TensorStore:
    """Keys are `optimizer/<parameter>/<slot>`, and `<parameter>` under `weights/`, `reference/` and `teacher/`."""

    def __init__(self, policy: Policy, learner: Learner | None) -> None:
        """Without a learner it can only load weights."""
        self._parameters = policy.trained_parameters()
        self._optimizer = learner.optimizer if learner else None
        self._snapshots = learner.snapshots if learner else {}
        self._policy = policy
        self._world = policy.world
        self._writer = TensorWriter(policy.world) if learner else None

    def save(self, folder: Path, with_optimizer: bool) -> Future[Checksums]:
        """Returns once training can go on, which may be before the files are written."""
        assert self._optimizer and self._writer
        tensors = self._weights()
        for kind, snapshot in self._snapshots.items():
            tensors |= {f"{kind}/{name}": tensor for name, tensor in snapshot.weights.items()}
        if with_optimizer:
            tensors |= {f"optimizer/{name}/{slot}": value for (name, slot), value in self._optimizer.state().items()}
        return self._writer.write(tensors, folder)

    def load(self, folder: Path, stored_format: int, with_optimizer: bool) -> None:
        stored: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        shapes = {key.split("/")[1]: tuple(entry.size) for key, entry in stored.items() if key.startswith("weights/")}
        ours = {name: tuple(parameter.shape) for name, parameter in self._parameters.items()}
        names = {name: name for name in shapes}
        if stored_format < PUBLISHED_NAMES_FORMAT:
            names = self._migrated_names(shapes)
            # Some experts and routers had no adapter then. Theirs starts now, at no change.
            ours = {name: shape for name, shape in ours.items() if name in names.values() or not _is_expert_lora(name)}
        _check_fit(ours, {new: shapes[old] for old, new in names.items()}, folder)

        tensors: dict[str, Tensor] = {}
        slots: dict[tuple[str, str], Tensor] = {}
        for key, entry in stored.items():
            kind, stored_name, *slot = key.split("/")
            if (name := names.get(stored_name)) is None:
                continue
            if kind == "weights":
                tensors[key] = self._parameters[name].detach()
            # If the earlier run had no such copy, ours stays the policy as that run began.
            elif kind in self._snapshots:
                tensors[key] = self._snapshots[kind].weights[name]
            elif kind == "optimizer" and self._optimizer and with_optimizer:
                blank = self._optimizer.blank_state(name, entry.size, entry.properties.dtype)
                tensors[key] = slots[name, slot[0]] = blank
        with warnings.catch_warnings(action="ignore"):  # It warns when there is only one process.
            group, is_alone = self._world.control_group, self._world.size == 1
            dcp.load(tensors, checkpoint_id=folder, process_group=group, no_dist=is_alone)
        if self._optimizer:
            self._optimizer.load_state(slots)

    def _migrated_names(self, stored: Iterable[str]) -> dict[str, str]:
        """Earlier formats may name a multimodal model's weights as its language model alone does.

        Or they hold its towers too, which those runs never changed, as they had no images.
        """
        prefix = STORED_PREFIX if self._policy.has_adapter else ""
        model = self._policy.causal_lm
        names = {name: prefix + name_in_whole_model(model, name.removeprefix(prefix)) for name in stored}
        in_towers = tuple(f"{prefix}{tower}." for tower in towers(model))
        return {old: new for old, new in names.items() if new in self._parameters or not new.startswith(in_towers)}

    def _weights(self) -> dict[str, Tensor]:
        return {f"weights/{name}": parameter.detach() for name, parameter in self._parameters.items()}


def stored_kinds(folder: Path) -> set[str]:
    """Such as `weights` and `reference`."""
    return {key.partition("/")[0] for key in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata}


def _is_expert_lora(name: str) -> bool:
    return ".lora_" in name and (".experts." in name or ".gate." in name)


def _check_fit(ours: Shapes, theirs: Shapes, folder: Path) -> None:
    if differing := sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)):
        key = differing[0]
        raise UserError(
            f"{folder} trained other weights than this config does: `{key}` is "
            f"{theirs.get(key, 'absent')} there and {ours.get(key, 'absent')} here. "
            "Use the model and adapter settings that are in its state.json."
        )
