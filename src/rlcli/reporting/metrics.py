"""Figures that describe a batch, under TRL's names, and an evaluation's scores with their uncertainty."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from rlcli.types import Batch, Metrics, Observations

RESAMPLES = 2000
TOTAL = "weighted total"

Scores = list[list[float]]  # Of one reward, by prompt, without the missing ones.


def batch_metrics(batch: Batch) -> Metrics:
    """Dropped groups count too, so that filtering does not bend the curves."""
    episodes = [episode for group in batch.sampled for episode in group.episodes]
    metrics: Metrics = {"groups": len(batch.sampled)}
    metrics["reward"], metrics["reward_std"] = _mean_and_std(episode.total_reward for episode in episodes)
    metrics["reward_sem"] = _standard_error(
        [[episode.total_reward for episode in group.episodes] for group in batch.sampled]
    )
    for name in episodes[0].rewards:
        values = [episode.rewards[name] for episode in episodes]
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_std(values)
        metrics[f"rewards/{name}/missing_ratio"] = fmean(value is None for value in values)
        by_group = [[episode.rewards[name] for episode in group.episodes] for group in batch.sampled]
        metrics[f"rewards/{name}/sem"] = _standard_error(by_group)
        metrics[f"rewards/{name}/frac_zero_std"] = fmean(len(set(scores) - {None}) < 2 for scores in by_group)
    lengths = [episode.sampled_length for episode in episodes]
    metrics |= {
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(episode.stop_reason == "length" for episode in episodes),
    }
    # A reward's `log_metric` must not replace one of the above.
    others = _observed(batch) | batch.metrics
    return metrics | {name: value for name, value in others.items() if name not in (*metrics, "step")}


def _observed(batch: Batch) -> Metrics:
    """The means of what rewards and episodes have noted. With no values, as for tools that nobody called, it is 0."""
    values: Observations = defaultdict(list)
    for group in batch.sampled:
        for observations in (group.observations, *(episode.observations for episode in group.episodes)):
            for name, noted in observations.items():
                values[name] += noted
    return {name: fmean(noted or [0]) for name, noted in values.items()}


def step_metrics(batch: Batch, learning: Metrics, seconds: float) -> Metrics:
    tokens = sum(episode.sampled_length for group in batch.sampled for episode in group.episodes)
    own: Metrics = {
        "frac_reward_zero_std": fmean(not group.has_signal for group in batch.sampled),
        "time/step": seconds,
        "time/update": seconds - (batch.metrics.get("time/waiting") or 0),
        "tokens_per_second": tokens / seconds,
    }
    return batch_metrics(batch) | learning | own


def reward_means(metrics: Metrics) -> Metrics:
    """Each reward's mean, by the reward's name."""
    keys = (key for key in metrics if key.startswith("rewards/") and key.endswith("/mean"))
    return {key.removeprefix("rewards/").removesuffix("/mean"): metrics[key] for key in keys}


def _standard_error(by_group: list[list[float | None]]) -> float | None:
    """Of the mean. The completions of one prompt are not independent, so prompts are what counts."""
    means = [mean for scores in by_group if (mean := _mean_and_std(scores)[0]) is not None]
    return stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None


def _mean_and_std(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None, stdev(present) if len(present) > 1 else None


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
