"""An evaluation's scores with their uncertainty, and pass@k."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rlcli.reporting.metrics import Scores, own_rewards, without_missing
from rlcli.types import Batch

RESAMPLES = 2000
TOTAL = "weighted total"


def summarise(batch: Batch, threshold: float) -> dict[str, dict[str, Any]]:
    if not batch.groups:
        return {}
    samples = len(batch.groups[0].episodes)
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    summary = {}
    for name, scores in _scores_by_reward(batch).items():
        pass_rates = {k: pass_at(k, scores, threshold) for k in sizes if name != TOTAL}
        summary[name] = estimate([fmean(group) for group in scores if group]) | {"pass_at": pass_rates}
    return summary


def difference(batch: Batch, base: Batch) -> dict[str, dict[str, Any]]:
    """The difference is taken prompt by prompt, which cancels how hard each prompt is."""
    ours, theirs = _scores_by_reward(batch), _scores_by_reward(base)
    return {
        name: estimate([fmean(a) - fmean(b) for a, b in zip(ours[name], theirs[name], strict=True) if a and b])
        for name in ours
        if name in theirs  # An environment may name a reward only when it is earned.
    }


def _scores_by_reward(batch: Batch) -> dict[str, Scores]:
    names = own_rewards(batch.groups)
    if len(names) > 1:
        names.append(TOTAL)
    return {
        name: without_missing([e.rewards.get(name, e.total_reward) for e in group.episodes] for group in batch.groups)
        for name in names
    }


def estimate(values: Sequence[float]) -> dict[str, Any]:
    """The mean, and its 95% interval by the percentile bootstrap."""
    if len(values) < 2:
        return {"mean": fmean(values) if values else None, "interval": None}
    generator, sample = np.random.default_rng(0), np.asarray(values)
    means = [generator.choice(sample, len(sample)).mean() for _ in range(RESAMPLES)]
    return {"mean": fmean(values), "interval": np.percentile(means, [2.5, 97.5]).tolist()}


def pass_at(k: int, scores: Scores, threshold: float) -> float | None:
    """The chance that one of k samples passes, without bias (Chen et al., arXiv 2107.03374)."""
    failures = [(sum(score < threshold for score in some), len(some)) for some in scores if len(some) >= k]
    return fmean(1 - math.comb(failed, k) / math.comb(count, k) for failed, count in failures) if failures else None
