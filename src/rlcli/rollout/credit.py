"""Credit: from the rewards of groups to advantages, and from episodes to the samples that the learner trains on.

The formulas are in `algorithm/advantages.py`. Advantages are over a whole step, and token weights over an update.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlcli.algorithm import advantages as formulas
from rlcli.algorithm.loss import token_weights
from rlcli.config.specs import CreditSpec
from rlcli.system.errors import UserError
from rlcli.types import Batch, Completion, Episode, Group, Metrics, Minibatch, Sample, TokenSequence

T = TypeVar("T")


def assign_advantages(groups: Sequence[Group], spec: CreditSpec) -> None:
    """Set each episode's advantage."""
    if not groups:
        return
    bound = spec.max_reward_clip or math.inf  # Despite its name, this bounds the advantage.
    advantages_PG = _advantages(groups, spec).clamp(-bound, bound)
    for group, advantages in zip(groups, advantages_PG.tolist(), strict=True):
        for episode, advantage in zip(group.episodes, advantages, strict=True):
            episode.advantage = advantage


def has_signal(group: Group, spec: CreditSpec) -> bool:
    return bool(_advantages([group], spec).any())


def _advantages(groups: Sequence[Group], spec: CreditSpec) -> Tensor:
    rewards_PGK, weights_P1K = _reward_table(groups), _weight_table(groups, spec)
    if spec.is_supervised:  # Every example is to become likelier.
        return rewards_PGK.new_ones(rewards_PGK.shape[:2])
    if spec.is_gdpo:
        return formulas.gdpo_advantages(rewards_PGK, weights_P1K)
    rewards_PGK = formulas.with_unknowns_as_average(rewards_PGK, _unknown_table(groups, spec))
    if spec.scale_rewards == "mean":
        _refuse_negative_totals(groups, formulas.weighted_total(rewards_PGK, weights_P1K))
    return formulas.grpo_advantages(rewards_PGK, weights_P1K, spec.scale_rewards)


def _refuse_negative_totals(groups: Sequence[Group], total_PG: Tensor) -> None:
    """A negative mean would turn every advantage of its group around."""
    for group, totals in zip(groups, total_PG.nan_to_num(0.0), strict=True):
        if totals.min() < 0:
            raise UserError(
                f"`trl.scale_rewards`: `mean` needs rewards that are never negative, but a completion for "
                f"{group.task.origin} has a total of {totals.min():g}. Shift the rewards, or use `group`."
            )


def _reward_table(groups: Sequence[Group]) -> Tensor:
    """Rewards by prompt, episode and function. As a float, a missing one becomes NaN."""
    table = [[list(episode.rewards.values()) for episode in group.episodes] for group in groups]
    return torch.from_numpy(np.array(table, dtype=np.float64))


def _unknown_table(groups: Sequence[Group], spec: CreditSpec) -> Tensor:
    """For each reward, whether a missing score is one that could not be had, and not one that does not apply."""
    count = len(groups[0].episodes[0].rewards)
    return torch.tensor(
        [index in spec.judges or index >= len(spec.weights) for index in range(count)], dtype=torch.bool
    )


def _weight_table(groups: Sequence[Group], spec: CreditSpec) -> Tensor:
    return torch.tensor([[group.task.weights_or(spec.weights)] for group in groups], dtype=torch.float64)


def make_minibatches(batch: Batch, spec: CreditSpec, steps_done: int) -> list[Minibatch]:
    """One for each update of the step. By default there is just one."""
    if not batch.groups:  # Every group was dropped. One sample of no weight is run, so that the entropy is logged.
        episode = next(episode for group in batch.dropped for episode in group.episodes if not episode.error)
        return [Minibatch(list(_samples(episode, 0, 0.0, np.zeros(episode.sampled_length), spec, steps_done)), 0)]

    numbered = [(number, one) for number, group in enumerate(batch.groups) for one in group.episodes if not one.error]
    group_numbers, episodes = [number for number, _ in numbered], [episode for _, episode in numbered]
    lengths = [_trained_length(episode, spec) for episode in episodes]
    advantages = _token_advantages(episodes, lengths, spec)

    minibatches = []
    minibatch_numbers = cut_by_tokens(lengths, min(spec.n_minibatches, len(episodes)))
    for _, grouped in groupby(range(len(episodes)), key=minibatch_numbers.__getitem__):
        members = list(grouped)
        # The loss's denominators count episodes, however many samples each of them becomes.
        weights = token_weights([lengths[index] for index in members], spec.loss_type, spec.max_completion_length)
        samples: list[Sample] = []
        for index, weight in zip(members, weights, strict=True):
            samples += _samples(episodes[index], group_numbers[index], weight, advantages[index], spec, steps_done)
        minibatches.append(Minibatch(samples, len(members)))
    return minibatches


def cut_by_tokens(lengths: Sequence[int], parts: int) -> list[int]:
    """Each completion's minibatch. They stay in order, so that a cut splits at most one group."""
    total, numbers = sum(lengths), [0]
    for index, end in enumerate(list(accumulate(lengths))[1:], 1):
        by_middle = (2 * end - lengths[index]) * parts // max(2 * total, 1)
        leaves_none_empty = parts - (len(lengths) - index)
        moves_on = max(by_middle, leaves_none_empty) > numbers[-1] and numbers[-1] < parts - 1
        numbers.append(numbers[-1] + moves_on)
    return numbers[: len(lengths)]


def _trained_length(episode: Episode, spec: CreditSpec) -> int:
    is_masked = spec.mask_truncated_completions and episode.stop_reason == "length"
    return 0 if is_masked else episode.sampled_length


def _token_advantages(episodes: list[Episode], trained_lengths: list[int], spec: CreditSpec) -> list[NDArray[Any]]:
    """For each episode, an advantage for each token that it sampled."""
    lengths = [episode.sampled_length for episode in episodes]
    if spec.discount == 1 and not spec.adv_norm:  # Then an episode's tokens share one value, which takes no memory.
        return [np.broadcast_to(episode.advantage, length) for episode, length in zip(episodes, lengths, strict=True)]
    parts = [formulas.discounted(episode.advantage, episode.sampled_length, spec.discount) for episode in episodes]
    values = torch.cat(parts)
    if spec.adv_norm:
        is_trained = torch.tensor(trained_lengths).bool().repeat_interleave(torch.tensor(lengths))
        values = formulas.normalised_over_tokens(values, is_trained)
    return [part.numpy() for part in values.split(lengths)]


def _samples(
    episode: Episode, group: int, weight: float, advantages: NDArray[Any], spec: CreditSpec, steps_done: int
) -> Iterator[Sample]:
    """One for each of the episode's sequences."""
    for number, sequence in enumerate(episode.sequences):
        completions = [turn.completion for turn in sequence.turns]
        is_sampled, lengths = _is_sampled(sequence), [len(turn.ids) for turn in completions]
        own_advantages, advantages = advantages[: sum(lengths)], advantages[sum(lengths) :]
        logprobs = np.concatenate([turn.logprobs or [math.nan] * len(turn.ids) for turn in completions])
        is_corrected = [turn.policy_version < steps_done or spec.corrects_every_token for turn in completions]
        yield Sample(
            prompt=sequence.prompt,
            ids=sequence.ids,
            group=group,
            is_sampled=is_sampled,
            weights=_spread(weight, is_sampled, 0.0),
            advantages=_spread(own_advantages, is_sampled, 0.0),
            sampler_logprobs=_spread(logprobs, is_sampled, math.nan),
            needs_correction=_spread(np.repeat(is_corrected, lengths), is_sampled, 0.0).astype(bool),
            candidates=_lists_in_place(completions, [turn.candidates for turn in completions], is_sampled),
            likeliest=_lists_in_place(completions, [turn.likeliest for turn in completions], is_sampled),
            teacher_logprobs=episode.teacher_logprobs[number] if episode.teacher_logprobs else None,
        )


def _is_sampled(sequence: TokenSequence) -> NDArray[np.bool_]:
    """The sequence's loss mask, without a Python list in between."""
    last = sequence.turns[-1]
    is_sampled = np.zeros(len(last.context.ids) + len(last.completion.ids), dtype=bool)
    for turn in sequence.turns:
        is_sampled[len(turn.context.ids) :][: len(turn.completion.ids)] = True
    return is_sampled[len(sequence.prompt.ids) :]


def _lists_in_place(
    completions: list[Completion], by_turn: list[Sequence[list[T]] | None], is_sampled: NDArray[Any]
) -> Sequence[list[T]] | None:
    """As `_spread`, for a list that the sampler gives with each token."""
    if not any(by_turn):
        return None
    if len(by_turn) == 1:
        return by_turn[0]
    sampled = (item for turn, own in zip(completions, by_turn, strict=True) for item in own or [[]] * len(turn.ids))
    return [next(sampled) if flag else [] for flag in is_sampled]


def _spread(values: NDArray[Any] | float, is_sampled: NDArray[Any], elsewhere: float) -> NDArray[np.float32]:
    """Put the values of the sampled tokens in their places among all tokens."""
    spread = np.full(len(is_sampled), elsewhere, dtype=np.float32)
    spread[is_sampled] = values
    return spread


def influence_metrics(batch: Batch, spec: CreditSpec) -> Metrics:
    """How much of the advantage comes from each reward, and whether GRPO and GDPO would disagree."""
    if not batch.sampled or len(batch.sampled[0].episodes[0].rewards) < 2:
        return {}
    groups = batch.groups or batch.dropped
    shares = formulas.reward_shares(
        _reward_table(groups), _weight_table(groups, spec), spec.is_gdpo, spec.scale_rewards
    )
    metrics: Metrics = {}
    for name, share in zip(batch.sampled[0].episodes[0].rewards, shares.tolist(), strict=True):
        metrics[f"rewards/{name}/influence"] = None if math.isnan(share) else share
    differs_P = formulas.ranked_differently(_reward_table(batch.sampled), _weight_table(batch.sampled, spec))
    return metrics | {"frac_ranked_differently": differs_P.double().mean().item()}
