"""The loss of one pass, as the config composes it. docs/algorithms.md has the formulas."""

from collections.abc import Callable

from torch import Tensor

from rlcli.algorithm import loss
from rlcli.algorithm.correction import sampler_correction
from rlcli.config.schema import Config
from rlcli.models.head import TokenScores
from rlcli.training.passes import Pass

Measure = Callable[[str, Tensor], None]  # Takes a metric's name, and its value for each token.


class Objective:
    def __init__(self, config: Config) -> None:
        self.beta = config.trl.beta
        self._settings = config.trl
        self._corrects_all = bool(config.trl.use_vllm) and config.corrects_sampler

    def corrects(self, is_lagging: bool) -> bool:
        return self._corrects_all or is_lagging

    def compare_with_sampler(self, one: Pass, scores: TokenScores, is_lagging: bool, measure: Measure) -> None:
        settings, log_ratio = self._settings, scores.candidate_logprobs.detach() - one.sampler_logprobs
        measure("sampler/logprob_gap", log_ratio.abs())
        if self.corrects(is_lagging):
            log_ratio = log_ratio if self._corrects_all else log_ratio.where(one.is_stale, 0.0)
            bounds = settings.vllm_importance_sampling_clip_min, settings.vllm_importance_sampling_clip_max
            correction = sampler_correction(log_ratio, one.rollout_of, settings.vllm_importance_sampling_mode, *bounds)
            one.correction = correction
            measure("sampling/importance_sampling_ratio/mean", correction)
            measure("sampler/signal_lost", (1 - correction).clamp(min=0))

    def loss(self, one: Pass, scores: TokenScores, trained_tokens: int, measure: Measure) -> Tensor:
        """`trained_tokens` counts the whole update, on all processes."""
        assert one.old_logprobs is not None
        settings, logprobs = self._settings, scores.logprobs
        ratio = loss.policy_ratio(logprobs, one.old_logprobs)
        measure("entropy", scores.entropy)
        measure("policy/ratio", ratio)
        measure("policy/approx_kl", loss.kl_estimate(one.old_logprobs, logprobs))

        token_loss = self._policy_term(one, logprobs, ratio, measure) * one.correction
        if one.reference_logprobs is not None:
            kl = loss.kl_estimate(logprobs, one.reference_logprobs)
            measure("policy/reference_kl", kl)
            kl = kl * ratio if settings.use_bias_correction_kl else kl
            measure("kl", kl)
            token_loss = token_loss + self.beta * kl
        total = (token_loss * one.weights).sum()
        if settings.entropy_coef:
            total = total - settings.entropy_coef * scores.entropy.where(one.weights > 0, 0.0).sum() / trained_tokens
        return total

    def _policy_term(self, one: Pass, logprobs: Tensor, ratio: Tensor, measure: Measure) -> Tensor:
        assert one.old_logprobs is not None
        settings, advantages = self._settings, one.advantages
        if settings.importance_sampling_level == "sequence":
            ratio = loss.sequence_ratio(logprobs, one.old_logprobs, one.rollout_of, one.is_sampled)
        if settings.loss_type == "sapo":
            return loss.sapo_loss(ratio, advantages, settings.sapo_temperature_pos, settings.sapo_temperature_neg)
        if settings.loss_type == "cispo":
            measure("cispo_clip_ratio", (ratio > settings.upper_epsilon) & (advantages > 0))
            return loss.cispo_loss(ratio, logprobs, advantages, settings.upper_epsilon)
        token_loss = loss.clipped_policy_loss(ratio, advantages, settings.epsilon, settings.upper_epsilon)
        measure("clip_ratio/region_mean", token_loss > -ratio * advantages)
        return token_loss
