"""Checksums of weights, which the trainer and vLLM's workers both compute. It imports only torch.

vLLM fuses, splits, transposes and pads the tensors that it is sent. So a checksum is a sum over the elements, which
none of that changes, and checksums are compared for a whole part of the model, such as one layer's attention.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**24
MODULUS = 2**64
TOWER = re.compile(r"\b(vision_tower|vision_model|visual|audio_tower)\.")

Checksums = dict[str, int]


def checksum(tensor: Tensor) -> int:
    """The sum of the cubes of the elements' bits. In a plain sum, one step up and one step down would cancel."""
    integers = torch.int32 if tensor.itemsize == 4 else torch.int16
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for chunk in tensor.detach().reshape(-1).split(CHUNK_ELEMENTS):
        bits = (chunk + 0.0).view(integers).long()  # Adding zero turns -0 into 0.
        total += bits.mul_(bits * bits).sum()
    return int(total) % MODULUS


def part_of(name: str) -> str:
    """As in `layers.3.mlp` or `embed_tokens`. The prefix is left out, as vLLM has its own."""
    if tower := TOWER.search(name):  # Its layers have the same names as the language model's.
        return tower[1]
    if in_layer := re.search(r"\w+\.\d+\.\w+", name):
        return in_layer[0].replace(".attn", ".self_attn")  # vLLM renames gpt-oss's.
    return name.replace(".base_layer", "").split(".")[-2:][0]


def by_part(checksums: Iterable[tuple[str, int]]) -> Checksums:
    totals: Counter[str] = Counter()
    for name, value in checksums:
        totals[part_of(name)] += value
    return {part: total % MODULUS for part, total in totals.items()}


class WorkerChecksums:
    """vLLM mixes this class into its workers."""

    model_runner: Any
    model_config: Any

    def rlcli_checksums(self, adapter: int | None) -> dict[str, str] | None:
        """By tensor, of the base model or of an adapter. As text, since vLLM's messages hold no 64-bit integers."""
        try:
            tensors = _base(self.model_runner.get_model()) if adapter is None else _adapter(self.model_runner, adapter)
            dtype = self.model_config.dtype
            return {name: str(checksum(tensor.to(dtype))) for name, tensor in tensors if tensor.is_floating_point()}
        except Exception as error:  # This reads vLLM's internals. With no checksums, the trainer proves a sync without.
            print(f"rlcli cannot read this worker's weights: {error!r}", flush=True)
            return None

    @torch.no_grad()
    def rlcli_load_in_place(self, values: str) -> None:
        """For small vectors, given as JSON by their names."""
        vectors = [(name, torch.tensor(numbers)) for name, numbers in json.loads(values).items()]
        self.model_runner.get_model().load_weights(vectors)


def _base(model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in module.named_parameters(recurse=False):
            is_packed = hasattr(module, "cpu_linear") and (tensor.numel() == 0 or "lm_head" in prefix)
            yield f"{prefix}.{name}", _unpacked(module) if name == "weight" and is_packed else tensor


def _unpacked(layer: Any) -> Tensor:
    """On a CPU, vLLM keeps a linear layer's weights inside its kernel. Their product with the identity is exact."""
    inputs = getattr(layer, "input_size_per_partition", None) or getattr(layer, "input_size", None)
    identity = torch.eye(inputs or layer.embedding_dim, dtype=layer.weight.dtype)
    weights: Tensor = layer.cpu_linear(identity, layer.weight, None)
    return weights


def _adapter(runner: Any, number: int) -> Iterator[tuple[str, Tensor]]:
    """From the slot that the kernels read."""
    manager = runner.lora_manager._adapter_manager
    if number not in manager.lora_index_to_id:
        return
    slot = manager.lora_index_to_id.index(number)
    for prefix, layer in manager.modules.items():
        for side in ("lora_a_stacked", "lora_b_stacked"):
            stacks = getattr(layer, side, ())
            for index, stack in enumerate([stacks] if isinstance(stacks, Tensor) else stacks):
                yield f"{prefix}.{side}_{index}", stack[slot]
