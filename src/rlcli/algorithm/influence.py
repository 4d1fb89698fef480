"""What drives an update: which reward, and whether the choice between GRPO and GDPO matters."""

import torch
from torch import Tensor

from rlcli.algorithm.advantages import STD_FLOOR, centred, gdpo_scores, grpo_advantages, sample_std, weighted_total
from rlcli.config.specs import RewardScale

TIE = 1e-3  # In standard deviations. Wider than what STD_FLOOR makes of a true tie.


def reward_shares(rewards_PGK: Tensor, weights_K: Tensor, is_gdpo: bool, scale: RewardScale) -> Tensor:
    """An advantage is a sum of one term per reward. This is each reward's share of their absolute values, or NaN."""
    total_PG = weighted_total(rewards_PGK, weights_K)
    if is_gdpo:
        terms_PGK = centred(rewards_PGK) / (sample_std(rewards_PGK, dim=1) + STD_FLOOR)
    else:  # In GRPO's sum a missing reward counts as 0, unless all are missing.
        terms_PGK = centred(rewards_PGK.nan_to_num(0.0).masked_fill(total_PG.isnan()[..., None], torch.nan))
        if scale == "group":
            terms_PGK = terms_PGK / (sample_std(total_PG, dim=1)[..., None] + STD_FLOOR)
    sizes_K = (terms_PGK * weights_K).abs().nansum((0, 1))
    return sizes_K / sizes_K.sum()


def ranked_differently(rewards_PGK: Tensor, weights_K: Tensor) -> Tensor:
    """For each group, whether GRPO and GDPO would order some pair of its completions differently."""

    def order(values_PG: Tensor) -> Tensor:
        gaps_PGG = (values_PG[:, :, None] - values_PG[:, None, :]).nan_to_num(0.0)
        return gaps_PGG.sign() * (gaps_PGG.abs() > TIE)

    by_gdpo = gdpo_scores(rewards_PGK, weights_K) / weights_K.abs().max()
    by_grpo = grpo_advantages(rewards_PGK, weights_K, "group").masked_fill(by_gdpo.isnan(), torch.nan)
    return (order(by_grpo) != order(by_gdpo)).flatten(1).any(1)
