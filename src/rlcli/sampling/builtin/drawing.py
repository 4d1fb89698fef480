"""Choose the next token of every unfinished completion."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rlcli.config.specs import SamplingSpec
from rlcli.sampling.protocol import Request
from rlcli.system.errors import RunError
from rlcli.types import Likeliest


class TokenDrawer:
    """Each completion has its own stream of random numbers, so it does not depend on its neighbours."""

    def __init__(
        self, requests: Sequence[Request], spec: SamplingSpec, device: torch.device, banned: Sequence[int] = ()
    ) -> None:
        self._banned = torch.tensor(banned, device=device) if banned else None
        self._spec = spec
        self._prompts = [request.prompt.ids for request in requests]
        streams = [np.random.default_rng([request.seed, request.number]) for request in requests]
        uniforms = np.stack([stream.random(spec.max_completion_length) for stream in streams])
        self._uniforms = torch.from_numpy(uniforms).to(device)
        self._seen: Tensor | None = None
        # In vLLM's order, so that both samplers draw from the same distribution.
        self._cuts = [
            *([MinPLogitsWarper(spec.min_p)] if spec.min_p > 0 else []),
            *([TopKLogitsWarper(spec.top_k)] if spec.top_k > 0 else []),
            *([TopPLogitsWarper(spec.top_p)] if spec.top_p < 1 else []),
        ]

    def draw(self, logits: Tensor, completions: list[int], position: int) -> tuple[list[int], list[float]]:
        """One token per row of logits, and its log-prob before any cut or penalty, as the trainer sees it."""
        temperature = self._spec.temperature
        rows = torch.tensor(completions, device=logits.device)
        logprobs = scores = (logits / temperature).log_softmax(-1)
        if self._spec.repetition_penalty != 1:
            scores = self._penalised(logits, rows) / temperature
        if self._banned is not None:
            scores = scores.index_fill(-1, self._banned, -torch.inf)
        for cut in self._cuts:
            scores = cut(None, scores)

        probabilities = logprobs.exp() if scores is logprobs else scores.softmax(-1)
        cumulative = probabilities.cumsum(-1, dtype=torch.float64)  # Float32 would round unlikely tokens away.
        thresholds = self._uniforms[rows, position, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, thresholds, right=True).clamp(max=logits.shape[-1] - 1)
        if self._seen is not None:
            self._seen[rows, tokens[:, 0]] = True

        chosen: list[float] = logprobs.gather(-1, tokens)[:, 0].tolist()
        if np.isnan(chosen).any():
            raise RunError("The model's logits are not finite. If it has diverged, lower `learning_rate`.")
        return tokens[:, 0].tolist(), chosen

    def likeliest(self, logits: Tensor) -> list[Likeliest]:
        """For each row of logits. These log-probs too are from before any cut or penalty."""
        logprobs, tokens = (logits / self._spec.temperature).log_softmax(-1).topk(self._spec.likeliest)
        return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), logprobs.tolist(), strict=True)]

    def _penalised(self, logits: Tensor, rows: Tensor) -> Tensor:
        """The repetition penalty of Keskar et al. (CTRL, arXiv 1909.05858)."""
        if self._seen is None:
            self._seen = logits.new_zeros(len(self._prompts), logits.shape[-1], dtype=torch.bool)
            for seen, prompt in zip(self._seen, self._prompts, strict=True):
                seen[prompt] = True
        penalty = self._spec.repetition_penalty
        return torch.where(self._seen[rows], torch.where(logits > 0, logits / penalty, logits * penalty), logits)
