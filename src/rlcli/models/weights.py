"""The policy's weights under the names of its checkpoint files. The policy itself is never changed."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from rlcli.models.policy import Policy
from rlcli.parallel.sharding import full_tensor

ADAPTER = "default"
SHARD_BYTES = 2**31


@torch.no_grad()
def checkpoint_weights(
    policy: Policy, dtype: torch.dtype, merged: bool = True, without: str | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Every weight, gathered one layer at a time, with the adapter merged into a copy or left out.

    A tied head is listed beside its embeddings. Without it vLLM reports success and keeps the old head.
    """
    model, device = policy.causal_lm, policy.hardware.device
    # By layer: transformers fuses some weights on loading, and unfusing all at once would double them.
    for _, layer in groupby(_weights(model, "", merged), key=lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
        converted = {n: t.to(device, dtype if t.is_floating_point() else t.dtype) for n, t in layer if n != without}
        yield from revert_weight_conversion(model, converted).items()


@torch.no_grad()
def adapter_weights(policy: Policy, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """The matrices of a plain adapter. Its scale is multiplied into B, so that they are rounded only once."""
    modules: Iterator[tuple[str, Any]] = policy.causal_lm.named_modules()
    layers = [(name, layer) for name, layer in modules if hasattr(layer, "lora_A")]
    for name, layer in layers:
        down, up = (full_tensor(layer.get_parameter(f"{side}.{ADAPTER}.weight")) for side in ("lora_A", "lora_B"))
        yield f"{name}.lora_A.weight", down.to(dtype, copy=True)
        yield f"{name}.lora_B.weight", (up * layer.scaling[ADAPTER]).to(dtype)


def _weights(module: Any, prefix: str, merged: bool) -> Iterator[tuple[str, Tensor]]:
    if isinstance(module, ModulesToSaveWrapper):
        yield from _weights(module.modules_to_save[ADAPTER] if merged else module.original_module, prefix, merged)
    elif isinstance(module, LoraLayer):
        layer, adapted = _gathered_copy(module), prefix + getattr(module, "parameter_name", "weight")
        for name, tensor in _weights(layer.base_layer, prefix, merged):
            yield name, tensor.float() + layer.get_delta_weight(ADAPTER) if merged and name == adapted else tensor
    else:
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, dequantize_module_weight(module) if _is_quantised(tensor) else full_tensor(tensor)
        for name, child in module.named_children():
            yield from _weights(child, f"{prefix}{name}.", merged)


def _gathered_copy(layer: Any) -> Any:
    """A layer with whole weights in place of shards. Weights that were whole already are shared, not copied."""
    weights = {id(p): p if _is_quantised(p) else nn.Parameter(full_tensor(p), False) for p in layer.parameters()}
    return copy.deepcopy(layer, weights)


def _is_quantised(tensor: Tensor) -> bool:
    return hasattr(tensor, "quant_state")


def has_plain_adapter(model: Any, max_rank: int) -> bool:
    """Whether all that is trained is LoRA on inner linear layers, which vLLM can load as an adapter."""
    head = model.get_output_embeddings()
    if not isinstance(model, PeftModel) or isinstance(head, LoraLayer):
        return False
    return all(
        isinstance(module, LoraLayer)
        and isinstance(module.base_layer, nn.Linear | Conv1D)
        and module.r[ADAPTER] <= max_rank
        for module in model.modules()
        if isinstance(module, LoraLayer | ModulesToSaveWrapper)
    )


def save_shards(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write safetensors files as transformers names them, holding only one shard in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    names: list[list[str]] = []
    size = 0
    for shard in _in_shards(weights):
        save_file(shard, folder / f"{len(names)}.part", metadata={"format": "pt"})
        names.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    files = [f"model-{number:05}-of-{len(names):05}.safetensors" for number in range(1, len(names) + 1)]
    for number, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / f"{number}.part").rename(folder / file)
    if len(files) > 1:
        places = {name: file for file, held in zip(files, names, strict=True) for name in held}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _in_shards(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in weights:
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    yield shard
