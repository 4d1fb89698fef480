"""The loss is a sum over tokens: weight x (correction x policy term + beta x KL term).

The weights are fixed for a whole update before it is cut into rows, so no cut can change the gradient.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlcli.config.specs import CorrectionMode, LossType

# The KL gradient is a difference of two terms of size exp(bound). At 10 that is still exact to 0.01 in float32.
MAX_EXPONENT = 10.0
MAX_KL_ERROR = 0.2


def token_weights(trained_lengths: Sequence[int], loss_type: LossType, max_length: int) -> list[float]:
    """The weight of one token of each completion in an update. A masked completion has length 0.

    `grpo`: arXiv 2402.03300. `dr_grpo`: arXiv 2503.20783. `dapo`, and `bnpo` over an update: arXiv 2503.14476.
    """
    completions, tokens = len(trained_lengths), sum(trained_lengths)

    def denominator(length: int) -> int:
        match loss_type:
            case "dapo" | "bnpo" | "cispo":
                return tokens
            case "grpo" | "sapo":
                return completions * length
            case "dr_grpo":
                return completions * max_length

    return [1 / denominator(length) if length else 0.0 for length in trained_lengths]


def policy_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return _bounded(logprobs - old_logprobs).exp()


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, epsilon_low: float, epsilon_high: float) -> Tensor:
    """PPO's clipped surrogate (Schulman et al., arXiv 1707.06347), with DAPO's separate upper bound."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - epsilon_low, 1 + epsilon_high) * advantages)


def sequence_ratio(logprobs: Tensor, old_logprobs: Tensor, sample_of: Tensor, is_trained: Tensor) -> Tensor:
    """For each token, the geometric mean of its completion's ratios (Zheng et al., GSPO, arXiv 2507.18071)."""
    log_ratio, zeros = (logprobs - old_logprobs).where(is_trained, 0.0), torch.zeros_like(logprobs)
    totals, counts = (zeros.index_add(0, sample_of, values) for values in (log_ratio, is_trained.to(zeros.dtype)))
    return _bounded(totals / counts.clamp(min=1))[sample_of].exp()


def cispo_loss(ratio: Tensor, logprobs: Tensor, advantages: Tensor, cap: float) -> Tensor:
    """The ratio is a capped weight, so that no token loses its gradient (MiniMax-M1, arXiv 2506.13585)."""
    return -ratio.detach().clamp(max=cap) * advantages * logprobs


def sapo_loss(ratio: Tensor, advantages: Tensor, positive: float, negative: float) -> Tensor:
    """A smooth gate in place of the clip (Gao et al., SAPO, arXiv 2511.20347)."""
    temperature = torch.where(advantages > 0, positive, negative)
    return -4 / temperature * torch.sigmoid(temperature * (ratio - 1)) * advantages


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of KL(policy, reference), as in DeepSeekMath (arXiv 2402.03300)."""
    difference = _bounded(reference_logprobs - logprobs)
    return difference.expm1() - difference


def adapted_beta(beta: float, kl: float, completions: int, target: float, horizon: float) -> float:
    """The controller of Ziegler et al. (arXiv 1909.08593). However short the horizon, beta stays positive."""
    error = min(max(kl / target - 1, -MAX_KL_ERROR), MAX_KL_ERROR)
    factor = 1 + error * completions / horizon
    return beta * (factor if factor > 0 else 0.5)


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
