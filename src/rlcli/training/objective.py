"""The loss: a policy term for each token, and any other terms that the config turns on.

To add a loss, write its formula in `algorithm/loss.py`, and give it a case in `_policy_loss`. docs/extending.md
has the steps, and docs/algorithms.md the mathematics.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from rlcli.algorithm import loss as formulas
from rlcli.config.specs import LossSpec
from rlcli.models.head import TokenScores
from rlcli.parallel.world import World
from rlcli.training.packing import MicroBatch
from rlcli.types import Metrics

Term = Callable[[MicroBatch, TokenScores, int], Tensor]


class Objective:
    def __init__(self, spec: LossSpec, router_coefficient: float, world: World) -> None:
        self.beta = spec.beta
        self.router_coefficient = router_coefficient
        self.tally = TokenTally(world)
        self._spec = spec
        self._context_size = world.layout.context
        # These teach something even where every advantage is 0, so with any of them the learner skips no sample.
        weighted: list[tuple[float, Term]] = [
            (spec.beta, self._kl_penalty),
            (spec.entropy_coef, self._entropy_bonus),
            (router_coefficient, self._router_loss),
        ]
        self.other_terms = [term for weight, term in weighted if weight]

    def loss(self, batch: MicroBatch, scores: TokenScores, trained_tokens: int) -> Tensor:
        """This micro-batch's part of the loss. `trained_tokens` counts the whole update, on all processes."""
        token_losses = self._policy_loss(batch, scores) * batch.correction
        loss = (token_losses * batch.weights).sum()
        for term in self.other_terms:
            loss = loss + term(batch, scores, trained_tokens)
        return loss

    def _policy_loss(self, batch: MicroBatch, scores: TokenScores) -> Tensor:
        assert batch.old_logprobs is not None
        spec, logprobs, advantages = self._spec, scores.logprobs, batch.advantages
        ratio = formulas.policy_ratio(logprobs, batch.old_logprobs)
        self.tally.add("entropy", scores.entropy, batch)
        self.tally.add("policy/ratio", ratio, batch)
        self.tally.add("policy/approx_kl", formulas.kl_estimate(batch.old_logprobs, logprobs), batch)
        if spec.importance_sampling_level == "sequence":
            ratio = formulas.sequence_ratio(logprobs, batch.old_logprobs, batch.sample_of, batch.is_sampled)

        match spec.loss_type:
            case "dapo" | "grpo" | "dr_grpo" | "bnpo":  # These differ only in the weights of their tokens.
                losses = formulas.clipped_policy_loss(ratio, advantages, spec.epsilon, spec.upper_epsilon)
                self.tally.add("clip_ratio/region_mean", losses > -ratio * advantages, batch)
                return losses
            case "cispo":
                self.tally.add("cispo_clip_ratio", (ratio > spec.upper_epsilon) & (advantages > 0), batch)
                return formulas.cispo_loss(ratio, logprobs, advantages, spec.upper_epsilon)
            case "sapo":
                return formulas.sapo_loss(ratio, advantages, spec.sapo_temperature_pos, spec.sapo_temperature_neg)

    def _kl_penalty(self, batch: MicroBatch, scores: TokenScores, trained_tokens: int) -> Tensor:
        assert batch.reference_logprobs is not None and batch.old_logprobs is not None
        kl = formulas.kl_estimate(scores.logprobs, batch.reference_logprobs)
        self.tally.add("policy/reference_kl", kl, batch)
        if self._spec.use_bias_correction_kl:
            kl = kl * formulas.policy_ratio(scores.logprobs, batch.old_logprobs)
        self.tally.add("kl", kl, batch)
        return self.beta * (kl * batch.weights).sum()

    def _entropy_bonus(self, batch: MicroBatch, scores: TokenScores, trained_tokens: int) -> Tensor:
        return -self._spec.entropy_coef * scores.entropy.where(batch.weights > 0, 0.0).sum() / trained_tokens

    def _router_loss(self, batch: MicroBatch, scores: TokenScores, trained_tokens: int) -> Tensor:
        assert scores.router_loss is not None
        self.tally.add("aux_loss", scores.router_loss.expand_as(batch.weights), batch)
        loss = self.router_coefficient * scores.router_loss * (batch.weights > 0).sum() / trained_tokens
        # Ranks that share a row each balance their own slice of it, so their gradients must average, not add.
        return loss.detach() + (loss - loss.detach()) / self._context_size

    def correct_for_sampler(self, batch: MicroBatch, scores: TokenScores, corrects: bool) -> None:
        """Measure how far the sampler's log-probs are from the trainer's, and set the off-policy correction."""
        log_ratio = scores.candidate_logprobs.detach() - batch.sampler_logprobs
        self.tally.add("sampler/logprob_gap", log_ratio.abs(), batch)
        if corrects:
            log_ratio = log_ratio.where(batch.needs_correction, 0.0)
            mode, bounds = self._spec.correction_mode, self._spec.correction_bounds
            correction = formulas.sampler_correction(log_ratio, batch.sample_of, mode, *bounds)
            self.tally.add("sampling/importance_sampling_ratio/mean", correction, batch)
            self.tally.add("sampler/signal_lost", (1 - correction).clamp(min=0), batch)
            batch.correction = correction


class TokenTally:
    """Means over the sampled tokens of a step, on all processes."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._recent: dict[str, Tensor] = {}  # A sum and a count each, on the device until they are needed.
        self._totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def add(self, name: str, values: Tensor, batch: MicroBatch) -> None:
        """NaN values are left out."""
        values = values.detach().float()
        counts = batch.is_sampled & ~values.isnan()
        self._recent[name] = self._recent.get(name, 0) + torch.stack([values.where(counts, 0.0).sum(), counts.sum()])

    def end_update(self) -> Metrics:
        """The means of what all processes have added since the last update."""
        recent: dict[str, Tensor] = {}
        for theirs in self._world.gather({name: pair.cpu().double() for name, pair in self._recent.items()}):
            for name, pair in theirs.items():
                recent[name] = recent.get(name, 0) + pair
                self._totals[name] += pair
        self._recent = {}
        return _means(recent)

    def end_step(self) -> Metrics:
        means = _means(self._totals)
        self._totals.clear()
        return means


def _means(pairs: dict[str, Tensor]) -> Metrics:
    return {name: (total / count).item() for name, (total, count) in pairs.items() if count}
