"""Correct for a sampler whose log-probs differ from the trainer's, with TRL's four ways to bound the ratio."""

import math

import torch
from torch import Tensor

from rlcli.algorithm.loss import MAX_EXPONENT
from rlcli.config.specs import CorrectionMode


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
