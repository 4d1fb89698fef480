"""Advantages from rewards. Suffixes name the axes: P prompts, G completions per prompt, K rewards.

A missing reward is NaN, and is left out of every mean, deviation and sum. Each prompt has its dataset's weights.
"""

import torch
from torch import Tensor

from rlcli.config.specs import RewardScale

STD_FLOOR = 1e-4
ROUNDING_NOISE = 1e-12  # Relative. Differences this small, as between 0.1 + 0.2 and 0.3, are no signal.
TIE = 1e-3  # In standard deviations. Wider than what STD_FLOOR makes of a true tie.
PAIRING_BLOCK = 16  # Completions that are paired with all others at once, so that memory is linear in the group.


def weighted_total(rewards_PGK: Tensor, weights_P1K: Tensor) -> Tensor:
    """The weighted sum of each completion's rewards, or NaN if it has none."""
    unscored_PG = rewards_PGK.isnan().all(-1)
    return (rewards_PGK * weights_P1K).nansum(-1).masked_fill(unscored_PG, torch.nan)


def with_unknowns_as_average(rewards_PGK: Tensor, is_unknown_K: Tensor) -> Tensor:
    """In a sum a missing reward counts as 0. These get their group's mean instead, so they neither help nor harm."""
    is_missing_PGK = rewards_PGK.isnan()
    is_filled_PGK = is_missing_PGK & is_unknown_K & ~is_missing_PGK.all(-1, keepdim=True)
    return torch.where(is_filled_PGK, rewards_PGK.nanmean(dim=1, keepdim=True), rewards_PGK)


def grpo_advantages(rewards_PGK: Tensor, weights_P1K: Tensor, scale: RewardScale) -> Tensor:
    """Sum the rewards, then normalise in the group (Shao et al., DeepSeekMath, arXiv 2402.03300)."""
    total_PG = weighted_total(rewards_PGK, weights_P1K)
    return (centred(total_PG) / _divisor(total_PG, scale)).nan_to_num(0.0)


def _divisor(total_PG: Tensor, scale: RewardScale) -> Tensor:
    match scale:
        case "group":
            return sample_std(total_PG, dim=1) + STD_FLOOR
        case "batch":
            return sample_std(total_PG, dim=(0, 1)) + STD_FLOOR
        case "mean":  # MaxRL (arXiv 2602.02710), under which a rare success counts for more.
            return total_PG.nanmean(dim=1, keepdim=True) + STD_FLOOR
        case "none":
            return total_PG.new_ones(1, 1)


def gdpo_scores(rewards_PGK: Tensor, weights_P1K: Tensor) -> Tensor:
    """Normalise each reward in the group, then sum (Liu et al., GDPO, arXiv 2601.05242)."""
    normalised_PGK = centred(rewards_PGK) / (sample_std(rewards_PGK, dim=1) + STD_FLOOR)
    scores_PG = weighted_total(normalised_PGK, weights_P1K)
    return scores_PG.masked_fill(scores_PG.abs() <= ROUNDING_NOISE * weights_P1K.abs().sum(-1), 0.0)


def gdpo_advantages(rewards_PGK: Tensor, weights_P1K: Tensor) -> Tensor:
    """GDPO's scores, normalised over the step. Their mean is already 0, as it is in every group."""
    scores_PG = gdpo_scores(rewards_PGK, weights_P1K)
    return (scores_PG / (sample_std(scores_PG, dim=(0, 1)) + STD_FLOOR)).nan_to_num(0.0)


def discounted(advantage: float, tokens: int, discount: float) -> Tensor:
    """As in ReaLHF (Mei et al., arXiv 2406.14088), the reward sits on the last token. Tool output takes no time."""
    tokens_after = torch.arange(tokens - 1, -1, -1, dtype=torch.float64)
    return advantage * discount**tokens_after


def normalised_over_tokens(advantages: Tensor, is_trained: Tensor) -> Tensor:
    trained = advantages[is_trained]
    if len(trained) < 2:
        return torch.zeros_like(advantages)
    return (advantages - trained.mean()) / (trained.std() + STD_FLOOR) * is_trained


def centred(values: Tensor) -> Tensor:
    """Subtract the group's mean, so that equal values become exact zeros."""
    mean = values.nanmean(dim=1, keepdim=True)
    deviations = values - mean
    return deviations.masked_fill(deviations.abs() <= ROUNDING_NOISE * mean.abs(), 0.0)


def sample_std(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """The sample standard deviation, and 0 for fewer than two values."""
    count = values.isnan().logical_not().sum(dim, keepdim=True)
    squares = (values - values.nanmean(dim, keepdim=True)).square().nansum(dim, keepdim=True)
    return (squares / (count - 1).clamp(min=1)).sqrt()


def reward_shares(rewards_PGK: Tensor, weights_P1K: Tensor, is_gdpo: bool, scale: RewardScale) -> Tensor:
    """An advantage is a sum of one term per reward. This is each reward's share of their absolute values, or NaN."""
    total_PG = weighted_total(rewards_PGK, weights_P1K)
    if is_gdpo:
        terms_PGK = centred(rewards_PGK) / (sample_std(rewards_PGK, dim=1) + STD_FLOOR)
    else:  # In GRPO's sum a missing reward counts as 0, unless all are missing.
        terms_PGK = centred(rewards_PGK.nan_to_num(0.0).masked_fill(total_PG.isnan()[..., None], torch.nan))
        terms_PGK = terms_PGK / _divisor(total_PG, scale)[..., None]
    sizes_K = (terms_PGK * weights_P1K).abs().nansum((0, 1))
    return sizes_K / sizes_K.sum()


def ranked_differently(rewards_PGK: Tensor, weights_P1K: Tensor) -> Tensor:
    """For each group, whether GRPO and GDPO would order some pair of its completions differently."""

    def order(values_PG: Tensor, start: int) -> Tensor:
        gaps_PBG = (values_PG[:, start : start + PAIRING_BLOCK, None] - values_PG[:, None, :]).nan_to_num(0.0)
        return gaps_PBG.sign() * (gaps_PBG.abs() > TIE)

    by_gdpo = gdpo_scores(rewards_PGK, weights_P1K) / weights_P1K.abs().amax(-1)
    by_grpo = grpo_advantages(rewards_PGK, weights_P1K, "group").masked_fill(by_gdpo.isnan(), torch.nan)
    differs_P = torch.zeros(len(rewards_PGK), dtype=torch.bool)
    for start in range(0, rewards_PGK.shape[1], PAIRING_BLOCK):
        differs_P |= (order(by_grpo, start) != order(by_gdpo, start)).flatten(1).any(1)
    return differs_P
