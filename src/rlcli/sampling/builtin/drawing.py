"""Choose the next token of every running completion, on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rlcli.config.specs import SamplingSpec
from rlcli.sampling.builtin.tensors import Moves, upload
from rlcli.sampling.protocol import Request

BLOCK = 128  # Tokens of the vocabulary. The sizes of most vocabularies are multiples of this.


class TokenDrawer:
    """Each completion has its own stream of random numbers, so it does not depend on its neighbours."""

    def __init__(
        self, spec: SamplingSpec, slots: int, vocabulary: int, device: torch.device, banned: Sequence[int] = ()
    ) -> None:
        self._spec = spec
        self._device = device
        self._banned = upload(np.array(banned), device) if banned else None
        self._streams: list[np.random.Generator] = []
        self._seen = None
        if spec.repetition_penalty != 1:
            self._seen = torch.zeros(slots, vocabulary, dtype=torch.bool, device=device)
        # In vLLM's order, so that both samplers draw from the same distribution.
        self._cuts = [
            *([MinPLogitsWarper(spec.min_p)] if spec.min_p > 0 else []),
            *([TopKLogitsWarper(spec.top_k)] if spec.top_k > 0 else []),
            *([TopPLogitsWarper(spec.top_p)] if spec.top_p < 1 else []),
        ]

    def add(self, request: Request) -> None:
        """It takes the first free slot."""
        if self._seen is not None:
            prompt = upload(np.array(request.prompt.ids), self._device)
            self._seen[len(self._streams)].zero_().index_fill_(0, prompt, True)
        self._streams.append(np.random.default_rng([request.seed, request.number]))

    def keep(self, slots: list[int]) -> None:
        self._streams = [self._streams[slot] for slot in slots]
        if self._seen is not None:
            Moves(slots, self._device).apply([self._seen])

    def uniforms(self, steps: int) -> Tensor:
        """The next random numbers of each completion, as (steps, completions)."""
        return upload(np.stack([stream.random(steps) for stream in self._streams], axis=1), self._device)

    def draw(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """For each row of logits: its token and the likeliest ones, as (rows, tokens, 2), each with its log-prob.

        The log-probs are from before any cut or penalty, as the trainer sees them. Float32 holds every id exactly, so
        the host gets all of this in one read. Drawing changes nothing: `remember` does that.
        """
        logprobs = scores = self._tempered(logits).log_softmax(-1)
        if self._seen is not None:
            scores = self._tempered(self._penalised(logits, self._seen[: len(logits)]))
        if self._banned is not None:
            scores = scores.index_fill(-1, self._banned, -torch.inf)
        for cut in self._cuts:
            scores = cut(None, scores)

        tokens = _invert(logprobs.exp() if scores is logprobs else scores.softmax(-1), uniforms)
        if self._spec.likeliest:
            tokens = torch.cat([tokens, logprobs.topk(self._spec.likeliest).indices], dim=1)
        return torch.stack([tokens.float(), logprobs.gather(-1, tokens)], dim=-1)

    def remember(self, tokens: Tensor) -> None:
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], True)

    def _tempered(self, logits: Tensor) -> Tensor:
        return logits if self._spec.temperature == 1 else logits / self._spec.temperature

    def _penalised(self, logits: Tensor, seen: Tensor) -> Tensor:
        """The repetition penalty of Keskar et al. (CTRL, arXiv 1909.05858)."""
        penalty = self._spec.repetition_penalty
        return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def _invert(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """The token at which each row's running sum passes that share of its total, as a column.

    The sum is in float64, since float32 would round unlikely tokens away. Over a whole vocabulary that is
    slow, so it finds a block of tokens first, and then the token within that block.
    """
    rows, vocabulary = probabilities.shape
    if vocabulary % BLOCK:
        probabilities = pad(probabilities, (0, -vocabulary % BLOCK))
    blocks = probabilities.view(rows, -1, BLOCK)
    block, shares = _locate(blocks.sum(-1), uniforms[:, None])
    place, _ = _locate(blocks.gather(1, block[..., None].expand(-1, -1, BLOCK))[:, 0], shares)
    return (block * BLOCK + place).clamp(max=vocabulary - 1)


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in which each row's share of its total ends, and how far into that weight, again as a share."""
    weights = weights.double()
    sums = weights.cumsum(-1)
    thresholds = shares * sums[:, -1:]
    found = torch.searchsorted(sums, thresholds, right=True).clamp(max=weights.shape[1] - 1)
    return found, (1 - (sums.gather(1, found) - thresholds) / weights.gather(1, found)).clamp(min=0)
