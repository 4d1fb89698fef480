"""Scores of an evaluation with their uncertainty. Prompts are the units, as a prompt's completions are alike."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rlcli.types import Batch

RESAMPLES = 2000
TOTAL = "weighted total"

Scores = list[list[float]]  # Of one reward, by prompt, without the missing ones.


def scores_by_reward(batch: Batch) -> dict[str, Scores]:
    def collect(name: str) -> Scores:
        values = [[e.rewards.get(name, e.total_reward) for e in group.episodes] for group in batch.groups]
        return [[value for value in some if value is not None] for some in values]

    names = list(batch.episodes[0].rewards)
    if len(names) > 1:
        names.append(TOTAL)
    return {name: collect(name) for name in names}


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


def summarise(batch: Batch, threshold: float) -> dict[str, dict[str, Any]]:
    samples = len(batch.groups[0].episodes)
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        name: estimate([fmean(some) for some in scores if some])
        | {"pass_at": {} if name == TOTAL else {k: pass_at(k, scores, threshold) for k in sizes}}
        for name, scores in scores_by_reward(batch).items()
    }


def difference(batch: Batch, base: Batch) -> dict[str, dict[str, Any]]:
    """Prompt by prompt, which cancels how hard each is."""
    ours, theirs = scores_by_reward(batch), scores_by_reward(base)
    return {
        name: estimate([fmean(a) - fmean(b) for a, b in zip(ours[name], theirs[name], strict=True) if a and b])
        for name in ours
    }
