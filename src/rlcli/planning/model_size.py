"""Count a model's parameters from its config alone."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from rlcli.config.code_paths import is_model_path
from rlcli.config.specs import ModelSpec, RewardsSpec
from rlcli.models.lora import add_adapter
from rlcli.models.probe import is_hybrid
from rlcli.models.router import router_coefficient
from rlcli.models.shape import Shape
from rlcli.models.weights import has_plain_adapter
from rlcli.system.errors import UserError, first_line

LARGEST_SERVED_RANK = 512  # vLLM's limit.


@dataclass(frozen=True)
class ModelSize:
    """Sizes are numbers of parameters."""

    shape: Shape
    base: int  # Without any adapter.
    embeddings: int  # With the head.
    linear: int  # The weights of the inner linear layers, which are all that QLoRA quantises.
    linear_widths: int  # Their inputs and outputs together, which is the size of a LoRA of rank 1.
    largest: int  # Of one tensor.
    adapter: int = 0
    has_plain_adapter: bool = False  # vLLM can load it as an adapter.
    shares_prompts: bool = True

    @property
    def block(self) -> int:
        """Of one decoder layer."""
        return (self.base - self.embeddings) // self.shape.layers

    @property
    def sent(self) -> int:
        """Of a full sync, which lists a tied head beside its embeddings."""
        return self.base - self.embeddings + max(self.embeddings, 2 * self.shape.vocabulary * self.shape.hidden)

    def with_lora(self, rank: int) -> "ModelSize":
        return replace(self, adapter=rank * self.linear_widths, has_plain_adapter=True)


def measure_model(spec: ModelSpec, model_config: PreTrainedConfig, router_weight: float | None = None) -> ModelSize:
    """Builds the model and its adapter without memory, which also shows whether the LoRA targets exist."""
    with torch.device("meta"):
        try:
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(model_config), trust_remote_code=spec.trust_remote_code
            )
        except (ValueError, ImportError) as error:
            raise UserError(f"`base_model`: {first_line(error)}. Use a causal language model.") from None
        router_coefficient(model, router_weight)
        head = model.get_output_embeddings()
        outer_layers = [layer for layer in (model.get_input_embeddings(), head) if layer]
        matrices = [m.weight for m in model.modules() if isinstance(m, nn.Linear | Conv1D) and m is not head]
        size = ModelSize(
            shape=Shape.of(model_config),
            base=_count(model.parameters()),
            embeddings=_count(nn.ModuleList(outer_layers).parameters()),
            linear=_count(matrices),
            linear_widths=sum(sum(matrix.shape) for matrix in matrices),
            largest=max(parameter.numel() for parameter in model.parameters()),
            shares_prompts=not is_hybrid(model_config),
        )
        if not spec.lora:
            return size
        adapted = add_adapter(model, spec, with_weights=False)
    trained = _count(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    return replace(size, adapter=trained, has_plain_adapter=has_plain_adapter(adapted, LARGEST_SERVED_RANK))


def reward_model_bytes(spec: RewardsSpec) -> int:
    """What one process needs for the weights of all the config's reward models. They load in their files' type."""
    total = 0
    for reward in spec.functions:
        if not is_model_path(reward.path, reward.search):
            continue
        options = {"trust_remote_code": spec.trust_remote_code}
        model_config = AutoConfig.from_pretrained(reward.search.locate(reward.path), **options)
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(model_config, **options)
        total += sum(parameter.nbytes for parameter in model.parameters())
    return total


def _count(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
