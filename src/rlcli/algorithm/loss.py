"""The loss is a sum over tokens: weight x (correction x policy term + beta x KL term).

The weights are fixed for a whole update before it is cut into rows, so no cut can change the gradient.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlcli.config.specs import CorrectionMode, Loss

# The KL gradient is a difference of two terms of size exp(bound). At 10 that is still exact to 0.01 in float32.
MAX_EXPONENT = 10.0
LEAST_VESPO_RATIO = 1e-8


def token_weights(trained_lengths: Sequence[int], loss_type: Loss, max_length: int) -> list[float]:
    """The weight of one token of each completion in an update. A masked completion has length 0.

    `grpo`: arXiv 2402.03300. `dr_grpo`: arXiv 2503.20783. `dapo`, and `bnpo` over an update: arXiv 2503.14476.
    `luspo`: arXiv 2602.05261.
    """
    completions, tokens = len(trained_lengths), sum(trained_lengths)

    def denominator(length: int) -> int:
        match loss_type:
            case "dapo" | "bnpo" | "cispo" | "vespo" | "dppo" | "score_centering" | "supervised":
                return tokens
            case "grpo" | "sapo":
                return completions * length
            case "dr_grpo":
                return completions * max_length
            case "luspo":
                return completions

    return [1 / denominator(length) if length else 0.0 for length in trained_lengths]


def policy_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return _bounded(logprobs - old_logprobs).exp()


def clipped_policy_loss(
    ratio: Tensor, advantages: Tensor, epsilon_low: float, epsilon_high: float, cap: float | None = None
) -> Tensor:
    """PPO's clipped surrogate (Schulman et al., arXiv 1707.06347), with DAPO's separate upper bound.

    Under a negative advantage PPO lets the ratio grow without bound, which `cap` prevents.
    """
    clipped = ratio.clamp(1 - epsilon_low, 1 + epsilon_high)
    return -torch.minimum(ratio.clamp(max=cap or math.inf) * advantages, clipped * advantages)


def completion_sum(values: Tensor, sample_of: Tensor, is_trained: Tensor) -> Tensor:
    """For each token, the sum over the trained tokens of its completion."""
    return torch.zeros_like(values).index_add(0, sample_of, values.where(is_trained, 0.0))[sample_of]


def completion_mean(values: Tensor, sample_of: Tensor, is_trained: Tensor) -> Tensor:
    counts = completion_sum(torch.ones_like(values), sample_of, is_trained)
    return completion_sum(values, sample_of, is_trained) / counts.clamp(min=1)


def sequence_ratio(logprobs: Tensor, old_logprobs: Tensor, sample_of: Tensor, is_trained: Tensor) -> Tensor:
    """For each token, the geometric mean of its completion's ratios (Zheng et al., GSPO, arXiv 2507.18071)."""
    return _bounded(completion_mean(logprobs - old_logprobs, sample_of, is_trained)).exp()


def cispo_loss(ratio: Tensor, logprobs: Tensor, advantages: Tensor, cap: float) -> Tensor:
    """The ratio is a capped weight, so that no token loses its gradient (MiniMax-M1, arXiv 2506.13585)."""
    return -ratio.detach().clamp(max=cap) * advantages * logprobs


def sapo_loss(ratio: Tensor, advantages: Tensor, positive: float, negative: float) -> Tensor:
    """A smooth gate in place of the clip (Gao et al., SAPO, arXiv 2511.20347)."""
    temperature = torch.where(advantages > 0, positive, negative)
    return -4 / temperature * torch.sigmoid(temperature * (ratio - 1)) * advantages


def vespo_weight(log_ratio: Tensor, power: Tensor, decay: Tensor) -> Tensor:
    """w^k exp(lambda (1 - w)) for a whole completion's ratio w. It is 1 at w = 1 (VESPO, arXiv 2602.10693)."""
    log_ratio = log_ratio.detach().clamp(math.log(LEAST_VESPO_RATIO), MAX_EXPONENT)
    return (power * log_ratio + decay * (1 - log_ratio.exp())).exp()


def has_moved_too_far(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, most_down: float, most_up: float
) -> Tensor:
    """DPPO's trust region, which bounds the change in a probability and not its ratio (arXiv 2602.04879)."""
    change = logprobs.exp() - sampler_logprobs.exp()
    return torch.where(advantages > 0, change > most_up, change < -most_down)


def expected_score(logprobs_TK: Tensor, sampler_logprobs_TK: Tensor, lowest: float, highest: float) -> Tensor:
    """Its gradient is the sampler's expectation of the masked, weighted score (score centering, arXiv 2609.20807).

    K are the sampler's likeliest tokens, filled up with a log-prob of minus infinity. Weighted by its ratio, a token's
    score counts with the policy's own probability. The other tokens are kept or masked together, and since all
    scores cancel under the policy, theirs are minus those of the K.
    """
    with torch.no_grad():
        sampler_TK = sampler_logprobs_TK.exp()
        policy_TK = logprobs_TK.exp().where(sampler_TK > 0, 0.0)
        is_kept_TK = (lowest * sampler_TK <= policy_TK) & (policy_TK <= highest * sampler_TK)
        policy_rest_T, sampler_rest_T = (1 - policy_TK.sum(-1)).clamp(min=0), (1 - sampler_TK.sum(-1)).clamp(min=0)
        is_rest_kept_T = (lowest * sampler_rest_T <= policy_rest_T) & (policy_rest_T <= highest * sampler_rest_T)
        is_rest_kept_T &= sampler_rest_T > 0
        coefficients_TK = policy_TK * (is_kept_TK.float() - is_rest_kept_T.float()[:, None])
    return (coefficients_TK * logprobs_TK).sum(-1)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy, reference), as in DeepSeekMath (arXiv 2402.03300)."""
    difference = _bounded(reference_logprobs - logprobs)
    return difference.expm1() - difference


def _bounded(exponent: Tensor) -> Tensor:
    """Cap the value but keep the gradient. A plain clamp would turn the KL gradient the wrong way."""
    exponent = exponent.float()
    return exponent.detach().clamp(max=MAX_EXPONENT) + (exponent - exponent.detach())


def sampler_correction(
    log_ratio: Tensor, sample_of: Tensor, mode: CorrectionMode, lowest: float | None, highest: float
) -> Tensor:
    """Each token's factor, from trainer minus sampler log-probs. Where those are NaN, the ratio is 1."""
    log_ratio = log_ratio.nan_to_num(0.0)
    if mode.startswith("sequence"):
        log_ratio = torch.zeros_like(log_ratio).index_add(0, sample_of, log_ratio)[sample_of]
    ratio = log_ratio.clamp(max=math.log(highest) + MAX_EXPONENT).exp()
    bounded = ratio.clamp(lowest, highest)
    return bounded if mode.endswith("truncate") else ratio.masked_fill(ratio != bounded, 0.0)
