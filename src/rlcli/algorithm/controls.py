"""The stability controls of ReaLHF (Mei et al., arXiv 2406.14088)."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rlcli.algorithm.advantages import STD_FLOOR

MAX_KL_ERROR = 0.2


def cut_by_tokens(lengths: Sequence[int], parts: int) -> list[int]:
    """Each completion's minibatch. They stay in order, so that a cut splits at most one group."""
    total, numbers = sum(lengths), [0]
    for index, end in enumerate(list(accumulate(lengths))[1:], 1):
        by_middle = (2 * end - lengths[index]) * parts // max(2 * total, 1)
        leaves_none_empty = parts - (len(lengths) - index)
        numbers.append(min(max(by_middle, leaves_none_empty, numbers[-1]), numbers[-1] + 1, parts - 1))
    return numbers[: len(lengths)]


def discounted(advantage: float, tokens: int, discount: float) -> Tensor:
    """The reward sits on the last sampled token. Tool output takes no time."""
    tokens_after = torch.arange(tokens - 1, -1, -1, dtype=torch.float64)
    return advantage * discount**tokens_after


def normalised_over_tokens(advantages: Tensor, is_trained: Tensor) -> Tensor:
    trained = advantages[is_trained]
    if len(trained) < 2:
        return torch.zeros_like(advantages)
    return (advantages - trained.mean()) / (trained.std() + STD_FLOOR) * is_trained


def adapted_beta(beta: float, kl: float, completions: int, target: float, horizon: float) -> float:
    """The controller of Ziegler et al. (arXiv 1909.08593). However short the horizon, beta stays positive."""
    error = min(max(kl / target - 1, -MAX_KL_ERROR), MAX_KL_ERROR)
    factor = 1 + error * completions / horizon
    return beta * (factor if factor > 0 else 0.5)
