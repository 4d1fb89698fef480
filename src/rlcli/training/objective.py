"""The loss: a policy term for each token, and any other terms that the config turns on.

To add a loss, write its formula in `algorithm/loss.py`, and give it a case in `_policy_loss`. docs/extending.md
has the steps, and docs/algorithms.md the mathematics.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rlcli.algorithm import loss as formulas
from rlcli.algorithm.controllers import EntropyControl
from rlcli.config.specs import LossSpec
from rlcli.models.head import TokenScores
from rlcli.parallel.world import World
from rlcli.training.micro_batch import MicroBatch
from rlcli.training.tally import TokenTally


class TokenCounts(NamedTuple):
    """Of a whole update, on all processes."""

    trained: int
    high_entropy: int  # Those of them that `top_entropy_quantile` keeps.


Term = Callable[[MicroBatch, TokenScores, TokenCounts], Tensor]


class Objective:
    def __init__(self, spec: LossSpec, router_coefficient: float, world: World) -> None:
        self.beta = spec.beta
        self.entropy = EntropyControl(spec.entropy_coef, spec.adaptive_entropy)
        self.router_coefficient = router_coefficient
        self.tally = TokenTally(world)
        self._spec = spec
        self._context_size = world.layout.context
        # These teach something even where every advantage is 0, so with any of them the learner skips no sample.
        switches: list[tuple[object, Term]] = [
            (spec.beta, self._kl_penalty),
            (spec.entropy_coef or spec.adaptive_entropy, self._entropy_bonus),
            (spec.loss_type == "dppo" and spec.dppo_kl_coef, self._sampler_penalty),
            (router_coefficient, self._router_loss),
        ]
        self.other_terms = [term for is_on, term in switches if is_on]

    def loss(self, batch: MicroBatch, scores: TokenScores, counts: TokenCounts) -> Tensor:
        """This micro-batch's part of the loss."""
        self.tally.add("entropy", scores.entropy, batch)
        token_losses = self._policy_loss(batch, scores) * batch.has_high_entropy
        if self._spec.off_policy_mask_threshold is not None:
            token_losses = token_losses * ~self._is_off_policy(batch, scores, self._spec.off_policy_mask_threshold)
        loss = (token_losses * batch.weights).sum()
        for term in self.other_terms:
            loss = loss + term(batch, scores, counts)
        return loss

    def _policy_loss(self, batch: MicroBatch, scores: TokenScores) -> Tensor:
        spec, logprobs, advantages = self._spec, scores.logprobs, batch.advantages
        match spec.loss_type:
            case "dapo" | "grpo" | "dr_grpo" | "bnpo" | "luspo":  # These differ only in the weights of their tokens.
                ratio = self._ratio(batch, scores)
                losses = formulas.clipped_policy_loss(ratio, advantages, spec.epsilon, spec.upper_epsilon, spec.delta)
                self.tally.add("clip_ratio/region_mean", losses != -ratio * advantages, batch)
                return losses * batch.correction
            case "cispo":
                ratio = self._ratio(batch, scores)
                self.tally.add("cispo_clip_ratio", (ratio > spec.upper_epsilon) & (advantages > 0), batch)
                return formulas.cispo_loss(ratio, logprobs, advantages, spec.upper_epsilon) * batch.correction
            case "sapo":
                temperatures = spec.sapo_temperature_pos, spec.sapo_temperature_neg
                return formulas.sapo_loss(self._ratio(batch, scores), advantages, *temperatures) * batch.correction
            case "vespo":
                return self._vespo_loss(batch, scores)
            case "dppo":
                return self._dppo_loss(batch, scores)
            case "score_centering":
                return self._centred_loss(batch, scores)
            case "supervised":
                return -logprobs

    def measure_drift(self, batch: MicroBatch, scores: TokenScores) -> None:
        """How far the step's earlier updates have moved the policy."""
        assert batch.old_logprobs is not None
        self.tally.add("policy/ratio", formulas.policy_ratio(scores.logprobs, batch.old_logprobs), batch)
        self.tally.add("policy/approx_kl", formulas.kl_estimate(batch.old_logprobs, scores.logprobs), batch)

    def _ratio(self, batch: MicroBatch, scores: TokenScores) -> Tensor:
        assert batch.old_logprobs is not None
        if self._spec.importance_sampling_level == "sequence":
            return formulas.sequence_ratio(scores.logprobs, batch.old_logprobs, batch.sample_of, batch.is_sampled)
        return formulas.policy_ratio(scores.logprobs, batch.old_logprobs)

    def _vespo_loss(self, batch: MicroBatch, scores: TokenScores) -> Tensor:
        """The correction for the sampler is part of the completion's ratio. A token that it masks leaves both."""
        assert batch.old_logprobs is not None
        spec, correction = self._spec, batch.correction * torch.ones_like(batch.weights)
        is_kept = batch.is_sampled & (correction > 0)
        log_ratio = scores.logprobs.detach() - batch.old_logprobs + correction.log()
        is_negative = batch.advantages < 0
        weight = formulas.vespo_weight(
            formulas.completion_sum(log_ratio, batch.sample_of, is_kept),
            power=torch.where(is_negative, spec.vespo_k_neg, spec.vespo_k_pos),
            decay=torch.where(is_negative, spec.vespo_lambda_neg, spec.vespo_lambda_pos),
        )
        self.tally.add("vespo/weight", weight, batch)
        return -weight * batch.advantages * scores.logprobs * is_kept

    def _dppo_loss(self, batch: MicroBatch, scores: TokenScores) -> Tensor:
        sampler_logprobs, bounds = _sampler_logprobs(batch), (self._spec.epsilon, self._spec.upper_epsilon)
        is_dropped = formulas.has_moved_too_far(scores.logprobs, sampler_logprobs, batch.advantages, *bounds)
        self.tally.add("policy/dropped_tokens", is_dropped, batch)
        return -formulas.policy_ratio(scores.logprobs, sampler_logprobs) * batch.advantages * ~is_dropped

    def _centred_loss(self, batch: MicroBatch, scores: TokenScores) -> Tensor:
        lowest, highest = self._spec.score_centering_min, self._spec.score_centering_max
        ratio = formulas.policy_ratio(scores.logprobs.detach(), _sampler_logprobs(batch))
        is_dropped = (ratio < lowest) | (ratio > highest)
        self.tally.add("policy/dropped_tokens", is_dropped, batch)
        score = ratio * ~is_dropped * scores.logprobs
        if scores.likeliest_logprobs is not None and batch.likeliest_logprobs is not None:
            score = score - formulas.expected_score(
                scores.likeliest_logprobs, batch.likeliest_logprobs, lowest, highest
            )
        return -batch.advantages * score

    def _is_off_policy(self, batch: MicroBatch, scores: TokenScores, threshold: float) -> Tensor:
        """A bad completion that the policy has already left behind would only push it further (DeepSeek-V3.2)."""
        fall = _sampler_logprobs(batch) - scores.logprobs.detach()
        is_masked = (batch.advantages < 0) & (
            formulas.completion_mean(fall, batch.sample_of, batch.is_sampled) > threshold
        )
        self.tally.add("policy/off_policy_tokens", is_masked, batch)
        return is_masked

    def _sampler_penalty(self, batch: MicroBatch, scores: TokenScores, counts: TokenCounts) -> Tensor:
        return self._spec.dppo_kl_coef * ((scores.logprobs - _sampler_logprobs(batch)).square() * batch.weights).sum()

    def _kl_penalty(self, batch: MicroBatch, scores: TokenScores, counts: TokenCounts) -> Tensor:
        assert batch.reference_logprobs is not None and batch.old_logprobs is not None
        kl = formulas.kl_estimate(scores.logprobs, batch.reference_logprobs)
        self.tally.add("policy/reference_kl", kl, batch)
        if self._spec.use_bias_correction_kl:
            kl = kl * formulas.policy_ratio(scores.logprobs, batch.old_logprobs)
        self.tally.add("kl", kl, batch)
        return self.beta * (kl * batch.weights).sum()

    def _entropy_bonus(self, batch: MicroBatch, scores: TokenScores, counts: TokenCounts) -> Tensor:
        is_counted = (batch.weights > 0) & batch.has_high_entropy
        self.tally.add("policy/bonus_entropy", scores.entropy.where(is_counted, math.nan), batch)
        return -self.entropy.weight * scores.entropy.where(is_counted, 0.0).sum() / counts.high_entropy

    def _router_loss(self, batch: MicroBatch, scores: TokenScores, counts: TokenCounts) -> Tensor:
        assert scores.router_loss is not None
        self.tally.add("aux_loss", scores.router_loss.expand_as(batch.weights), batch)
        loss = self.router_coefficient * scores.router_loss * (batch.weights > 0).sum() / counts.trained
        # Ranks that share a row each balance their own slice of it, so their gradients must average, not add.
        return loss.detach() + (loss - loss.detach()) / self._context_size

    def take_first_scores(self, batch: MicroBatch, scores: TokenScores, corrects: bool) -> None:
        """Set what stays the same in all of a step's updates, from the scores of its starting weights."""
        self._correct_for_sampler(batch, scores, corrects)
        if self._spec.teacher_weight:
            gap = batch.teacher_logprobs - scores.logprobs.detach()
            self.tally.add("teacher/kl", -gap, batch)
            batch.advantages = batch.advantages + self._spec.teacher_weight * gap.nan_to_num(0.0) * batch.is_sampled

    def _correct_for_sampler(self, batch: MicroBatch, scores: TokenScores, corrects: bool) -> None:
        """Measure how far the sampler's log-probs are from the trainer's, and set the off-policy correction."""
        log_ratio = scores.candidate_logprobs.detach() - batch.sampler_logprobs
        self.tally.add("sampler/logprob_gap", log_ratio.abs(), batch)
        batch.sampler_log_ratio = log_ratio.nan_to_num(0.0)
        if corrects and not self._spec.has_own_correction:
            log_ratio = log_ratio.where(batch.needs_correction, 0.0)
            mode, bounds = self._spec.correction_mode, self._spec.correction_bounds
            correction = formulas.sampler_correction(log_ratio, batch.sample_of, mode, *bounds)
            self.tally.add("sampling/importance_sampling_ratio/mean", correction, batch)
            self.tally.add("sampler/signal_lost", (1 - correction).clamp(min=0), batch)
            batch.correction = correction


def _sampler_logprobs(batch: MicroBatch) -> Tensor:
    """Over the whole vocabulary, as the trainer's are. Where the sampler gave none, the old ones stand in."""
    assert batch.old_logprobs is not None
    return batch.old_logprobs - batch.sampler_log_ratio
