"""Figures that describe a batch, under TRL's names. Light commands import this, so it has no numpy."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, stdev

from rlcli.types import Batch, Group, Metrics, Observations

Scores = list[list[float]]  # Of one reward, by prompt, without the missing ones.


def batch_metrics(batch: Batch) -> Metrics:
    """Dropped groups count too, so that filtering does not bend the curves."""
    if not batch.sampled:  # An evaluation by the loss alone.
        return dict(batch.metrics)
    episodes = [episode for group in batch.sampled for episode in group.episodes]
    metrics: Metrics = {"groups": len(batch.sampled)}
    metrics["reward"], metrics["reward_std"], metrics["reward_sem"] = _statistics(_totals(batch.sampled))
    if batch.shares:
        metrics["reward"], metrics["reward_sem"] = _by_shares(batch)
    for name in episodes[0].rewards:
        key, scores = f"rewards/{name}", _scores(batch.sampled, name)
        metrics[f"{key}/mean"], metrics[f"{key}/std"], standard_error = _statistics(scores)
        metrics[f"{key}/missing_ratio"] = fmean(episode.rewards[name] is None for episode in episodes)
        metrics[f"{key}/sem"] = standard_error
        metrics[f"{key}/frac_zero_std"] = fmean(len(set(group)) < 2 for group in scores)
    for label, groups in by_dataset(batch).items():
        metrics |= _dataset_metrics(label, groups)
    lengths = [episode.sampled_length for episode in episodes if not episode.error]
    metrics |= {
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(episode.stop_reason == "length" for episode in episodes),
    }
    # A reward's `log_metric` must not replace one of the above.
    others = _observed(batch) | batch.metrics
    return metrics | {name: value for name, value in others.items() if name not in (*metrics, "step")}


def by_dataset(batch: Batch) -> dict[str, list[Group]]:
    """The groups by label, or nothing if there is only one dataset."""
    if len(batch.labels) < 2:
        return {}
    return {label: [group for group in batch.sampled if group.task.dataset == label] for label in batch.labels}


def _dataset_metrics(label: str, groups: list[Group]) -> Metrics:
    key = f"datasets/{label}"
    metrics: Metrics = {f"{key}/groups": len(groups), f"{key}/reward": _statistics(_totals(groups))[0]}
    for name in own_rewards(groups):
        metrics[f"{key}/rewards/{name}/mean"] = _statistics(_scores(groups, name))[0]
    return metrics


def own_rewards(groups: list[Group]) -> list[str]:
    """The names of the rewards that score any of these groups."""
    names = groups[0].episodes[0].rewards if groups else {}
    return [name for index, name in enumerate(names) if any(group.task.is_scored_by(index) for group in groups)]


def _by_shares(batch: Batch) -> tuple[float | None, float | None]:
    """The mean total and its standard error, if each dataset counts for its share and not for its number of rows."""
    parts = []
    for label, share in batch.shares.items():
        mean, _, error = _statistics(_totals([group for group in batch.sampled if group.task.dataset == label]))
        if mean is not None:
            parts.append((share, mean, error or 0.0))
    if not parts:
        return None, None
    whole = sum(share for share, _, _ in parts)
    mean = sum(share * mean for share, mean, _ in parts) / whole
    return mean, math.hypot(*(share * error for share, _, error in parts)) / whole


def _totals(groups: list[Group]) -> Scores:
    return without_missing([episode.total_reward for episode in group.episodes] for group in groups)


def _scores(groups: list[Group], name: str) -> Scores:
    return without_missing([episode.rewards[name] for episode in group.episodes] for group in groups)


def without_missing(by_group: Iterable[list[float | None]]) -> Scores:
    return [[score for score in scores if score is not None] for scores in by_group]


def _statistics(scores: Scores) -> tuple[float | None, float | None, float | None]:
    """The mean, the standard deviation and the mean's standard error."""
    values = [score for group in scores for score in group]
    # The completions of one prompt are not independent, so the standard error is taken over prompts.
    means = [fmean(group) for group in scores if group]
    mean = fmean(values) if values else None
    deviation = stdev(values) if len(values) > 1 else None
    standard_error = stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
    return mean, deviation, standard_error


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


def episode_facts(metrics: Metrics) -> Metrics:
    """Of the episodes with an environment or an agent, for what `eval` and `pilot` print."""
    return {key.removeprefix("episodes/"): value for key, value in metrics.items() if key.startswith("episodes/")}


def reward_means(metrics: Metrics) -> Metrics:
    """Each reward's mean, by the reward's name."""
    keys = (key for key in metrics if key.startswith("rewards/") and key.endswith("/mean"))
    return {key.removeprefix("rewards/").removesuffix("/mean"): metrics[key] for key in keys}


def dataset_rewards(metrics: Metrics) -> Metrics:
    """Each dataset's mean total, by its label."""
    return {
        found[1]: value for key, value in metrics.items() if (found := re.fullmatch("datasets/([^/]+)/reward", key))
    }
