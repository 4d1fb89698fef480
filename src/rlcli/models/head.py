"""From a model's outputs to scores: log-probs with any scale and cap, and a mixture of experts' balancing loss."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from trl.kernels import ChunkedLogProbFunction

from rlcli.models.kernels import soft_cap
from rlcli.system.errors import UserError

CPU_VOCABULARY_CHUNK = 1024  # Small enough to stay in the cache.
GPU_VOCABULARY_CHUNK = 16384


class TokenScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    candidate_logprobs: Tensor  # Normalised over the tokens that top-k or top-p left, like the sampler's. No gradient.
    router_loss: Tensor | None = None
    likeliest_logprobs: Tensor | None = None  # Of the row's `likeliest`.


@dataclass(frozen=True)
class Head:
    layer: Any  # A Linear, perhaps inside one of peft's wrappers.
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head":
        config = model.config.get_text_config()

        def first_set(*names: str) -> float | None:
            return next((value for name in names if (value := getattr(config, name, None))), None)

        scale = first_set("logit_scale", "lm_head_multiplier", "output_multiplier") or 1.0
        if scaling := first_set("logits_scaling"):
            scale = scaling if config.model_type == "hyperclovax" else 1 / scaling
        softcap = first_set("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        return cls(model.get_output_embeddings(), scale, softcap)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.layer(hidden).float()
        return soft_cap(logits if self.scale == 1 else logits * self.scale, self.softcap)

    def score(
        self,
        hidden: Tensor,
        targets: Tensor,
        temperature: float,
        candidates: Tensor | None = None,
        likeliest: Tensor | None = None,
    ) -> TokenScores:
        """Log-probs of the targets, without ever holding the logits of the whole vocabulary."""
        layer, weight = self.layer, self.layer.weight
        if isinstance(layer, LoraLayer) and not layer.disable_adapters:
            for adapter in layer.active_adapters:
                weight = weight + self.layer.get_delta_weight(adapter)
        chunk = CPU_VOCABULARY_CHUNK if hidden.is_cpu else GPU_VOCABULARY_CHUNK
        arguments = hidden, weight, self.layer.bias, targets, temperature, chunk, self.softcap, self.scale
        logprobs, entropy, *_, of_likeliest = ChunkedLogProbFunction.apply(*arguments, ("entropy",), None, likeliest)
        among_candidates = logprobs.detach()
        if candidates is not None:
            with torch.no_grad():
                among_candidates = ChunkedLogProbFunction.apply(*arguments, (), candidates)[0]
        return TokenScores(logprobs, entropy, among_candidates, likeliest_logprobs=of_likeliest)


def router_coefficient(model: Any, asked: float | None) -> float:
    config = model.config.get_text_config()
    if hasattr(config, "output_router_logits") and _balancing_loss_function(model):
        default = getattr(config, "router_aux_loss_coef", None) or 0.0
        return default if asked is None else asked
    if asked:
        raise UserError(f"`trl.router_aux_loss_coef`: {type(model).__name__} has no load-balancing loss. Remove it.")
    return 0.0


def router_loss(model: Any, logits_by_layer: Sequence[Tensor], tokens: int) -> Tensor:
    """Over the row's first `tokens`, which leaves out any padding."""
    config: PreTrainedConfig = model.config.get_text_config()
    logits = tuple(layer.flatten(0, -2)[: max(tokens, 1)] for layer in logits_by_layer)
    loss: Tensor = _balancing_loss_function(model)(logits, logits[0].shape[-1], config.num_experts_per_tok)
    return loss


def _balancing_loss_function(model: nn.Module) -> Any:
    return getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
