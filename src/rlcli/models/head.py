"""From hidden states to logits or log-probs, with whatever scale and cap the model puts on them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import PreTrainedModel
from trl.kernels import ChunkedLogProbFunction

from rlcli.models.attention import soft_cap

CPU_VOCABULARY_CHUNK = 1024  # Small enough to stay in the cache.
GPU_VOCABULARY_CHUNK = 16384


class TokenScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    candidate_logprobs: Tensor  # Normalised over the tokens that top-k or top-p left, like the sampler's. No gradient.
    router_loss: Tensor | None = None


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
        self, hidden: Tensor, targets: Tensor, temperature: float, candidates: Tensor | None = None
    ) -> TokenScores:
        """Log-probs of the targets, without ever holding the logits of the whole vocabulary."""
        chunk = CPU_VOCABULARY_CHUNK if hidden.is_cpu else GPU_VOCABULARY_CHUNK
        arguments = hidden, self._weight(), self.layer.bias, targets, temperature, chunk, self.softcap, self.scale
        logprobs, entropy, *_ = ChunkedLogProbFunction.apply(*arguments, ("entropy",))
        if candidates is None:
            return TokenScores(logprobs, entropy, logprobs.detach())
        with torch.no_grad():
            return TokenScores(logprobs, entropy, ChunkedLogProbFunction.apply(*arguments, (), candidates)[0])

    def _weight(self) -> Tensor:
        layer = self.layer
        weight: Tensor = layer.weight
        if isinstance(layer, LoraLayer) and not layer.disable_adapters:
            for adapter in layer.active_adapters:
                weight = weight + self.layer.get_delta_weight(adapter)
        return weight
