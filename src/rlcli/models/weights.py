"""The policy's whole weights, under the names of its checkpoint files. The policy itself is never changed."""

import copy
import gc
import json
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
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

from rlcli.models.anatomy import tower_parameters
from rlcli.models.lora import ADAPTER
from rlcli.models.policy import Policy
from rlcli.models.rows import Segment, build_row
from rlcli.parallel.sharding import full_tensor
from rlcli.types import ModelInput

SHARD_BYTES = 2**31


def has_plain_adapter(model: Any, max_rank: int) -> bool:
    """Whether all that is trained is LoRA on inner linear layers, which vLLM can load as an adapter."""
    head = model.get_output_embeddings()
    if not isinstance(model, PeftModel) or isinstance(head, LoraLayer):
        return False
    # For most models vLLM would load an adapter of the vision tower, and then not apply it.
    if any(parameter.requires_grad for parameter in tower_parameters(model.get_base_model())):
        return False
    if any(map(_is_half_applied, model.modules())):
        return False
    return all(
        isinstance(module, LoraLayer)
        and isinstance(module.base_layer, nn.Linear | Conv1D)
        and module.r[ADAPTER] <= max_rank
        and not module.use_dora[ADAPTER]
        for module in model.modules()
        if isinstance(module, LoraLayer | ModulesToSaveWrapper)
    )


def _is_half_applied(attention: nn.Module) -> bool:
    """vLLM uses these layers' weights in two places, and their adapters in one. The sync's proof would not see it.

    It decodes with copies of MLA's `kv_b_proj`. Where Gemma 4's values are its keys, it has a second `k_proj` for them.
    """
    has_no_values = getattr(attention, "v_proj", "") is None
    return isinstance(getattr(attention, "k_proj" if has_no_values else "kv_b_proj", None), LoraLayer)


class GatheredPolicy:
    """The policy seen as one model, however it is sharded. Every process must take part in each method."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def use_long_frequencies(self) -> None:
        """Under LongRoPE, for short rollouts too."""
        self.policy.longest_short_input = 0

    def logprobs(self, prompt: Sequence[int], completion: Sequence[int]) -> list[float]:
        row = build_row([Segment(prompt, [completion])], self.policy.hardware.device)
        return self.policy.logprobs(row, temperature=1.0).tolist()

    def next_token_logprobs(self, prompt: ModelInput, tokens: Sequence[int]) -> list[float]:
        row = build_row(
            [Segment(prompt.ids, [[token] for token in tokens], prompt.images)], self.policy.hardware.device
        )
        return self.policy.logprobs(row, temperature=1.0).tolist()

    @torch.no_grad()
    def weights(
        self, dtype: torch.dtype, merged: bool = True, without: str | None = None, on_host: bool = False
    ) -> Generator[tuple[str, Tensor], None, None]:
        """Every weight, gathered one layer at a time, with the adapter merged into a copy or left out.

        A tied head is listed beside its embeddings. Without it vLLM reports success and keeps the old head.
        """
        model, device = self.policy.causal_lm, "cpu" if on_host else self.policy.hardware.device
        wanted = ((name, tensor) for name, tensor in _weights(model, "", merged) if name != without)
        # By layer: transformers fuses some weights on loading, and unfusing all at once would double them.
        for _, layer in groupby(wanted, key=lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
            converted = {n: t.to(device, dtype if t.is_floating_point() else t.dtype) for n, t in layer}
            yield from revert_weight_conversion(model, converted).items()

    @torch.no_grad()
    def adapter_weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """The matrices of a plain adapter. Its scale is multiplied into B, so that they are rounded only once."""
        matrices = {}
        for name, layer in self.policy.causal_lm.named_modules():
            if hasattr(layer, "lora_A"):
                down, up = full_tensor(layer.lora_A[ADAPTER].weight), full_tensor(layer.lora_B[ADAPTER].weight)
                matrices[f"{name}.lora_A.weight"] = down.to(dtype, copy=True)
                matrices[f"{name}.lora_B.weight"] = (up * layer.scaling[ADAPTER]).to(dtype)
        return matrices

    def free_cache(self) -> None:
        """Hand the memory that torch keeps for reuse back to the device, where another process needs it."""
        gc.collect()
        torch.accelerator.empty_cache()
        self.policy.world.gather(None)  # The leader must not go on until every process has done so.

    def save_adapter(self, folder: Path, with_embeddings: bool = False) -> None:
        model, lm = self.policy.model, self.policy.causal_lm
        layers = [lm.get_input_embeddings(), lm.get_output_embeddings()] if with_embeddings else []
        layers = [layer for layer in layers if not isinstance(layer, ModulesToSaveWrapper)]  # Those are saved anyway.
        embeddings = {id(parameter) for layer in layers for parameter in layer.parameters()}
        state = {
            name: full_tensor(parameter)
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if parameter.requires_grad or id(parameter) in embeddings
        }
        if self.policy.world.is_leader:
            state = {name: tensor.clone() for name, tensor in state.items()}  # safetensors refuses tied tensors.
            model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=bool(layers))


def _weights(module: Any, prefix: str, merged: bool) -> Iterator[tuple[str, Tensor]]:
    if isinstance(module, ModulesToSaveWrapper):
        yield from _weights(module.modules_to_save[ADAPTER] if merged else module.original_module, prefix, merged)
    elif isinstance(module, LoraLayer):
        layer = _gathered_copy(module)
        adapted = prefix + getattr(module, "parameter_name", "weight")
        for name, tensor in _weights(layer.base_layer, prefix, merged):
            if merged and name == adapted:
                yield name, _merged(layer, tensor.float())
            else:
                yield name, tensor
    else:
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, dequantize_module_weight(module) if _is_quantised(tensor) else full_tensor(tensor)
        for name, child in module.named_children():
            yield from _weights(child, f"{prefix}{name}.", merged)


def _merged(layer: Any, weight: Tensor) -> Tensor:
    if ADAPTER in layer.lora_variant:  # DoRA.
        merged: Tensor = layer.lora_variant[ADAPTER].merge_safe(layer, ADAPTER, weight)
        return merged
    change: Tensor = layer.get_delta_weight(ADAPTER)
    return weight + change


def _gathered_copy(layer: Any) -> Any:
    """A layer with whole weights in place of shards. Weights that were whole already are shared, not copied."""
    weights = {id(p): p if _is_quantised(p) else nn.Parameter(full_tensor(p), False) for p in layer.parameters()}
    return copy.deepcopy(layer, weights)


def _is_quantised(tensor: Tensor) -> bool:
    return hasattr(tensor, "quant_state")


def save_shards(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write safetensors files as transformers names them, holding only one shard in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    names: list[list[str]] = []
    size = 0
    for shard in _in_shards(weights):
        save_file(shard, folder / f"{len(names)}.part", metadata={"format": "pt"})
        names.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    if len(names) == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, held in enumerate(names):
        file = f"model-{number + 1:05}-of-{len(names):05}.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        weight_map |= dict.fromkeys(held, file)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _in_shards(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in weights:
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            yield shard
            shard.clear()  # The caller still refers to it, so a new one would keep two in memory.
        shard[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
    yield shard
