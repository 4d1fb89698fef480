"""From a pilot's scored groups and its audit to a verdict, and to what the user should change. See docs/pilot.md."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from rlcli.reporting.exploits import Audit, remedy_for
from rlcli.reporting.metrics import batch_metrics, by_dataset, episode_facts
from rlcli.types import Batch, Episode, Group

ENOUGH_VARYING = 0.25  # Of the groups. The diagnosis of a run draws the same line.
MOSTLY = 0.5
OPPOSED, FOLLOWS_LENGTH, ONLY_LENGTH = -0.5, 0.7, 0.9  # Correlations within groups.
SURE = 3  # Standard errors.
LEAST_TEACHER_KL = 0.005  # Nats per token. Rounding in bfloat16 gives less.

WARM_START = "Give the model a warm start on solved examples, by adding `warm_start: {response_field: COLUMN}`."
WARM_START_ON_EPISODES = "Give the model a warm start on written-out episodes, as chats in `warm_start.datasets`."
MORE_WARM_START = "The config's warm start should mend that. If it has run already, give it more steps or examples."
EASIER = "Or give partial credit for a near miss, mix in easier prompts, or show an example in the prompt."

Facts = dict[str, Any]


@dataclass(frozen=True)
class RewardSignal:
    name: str
    weight: float
    scores: list[list[float | None]]  # By group.
    made_up_scores: set[float]
    length_correlation: float | None

    @property
    def given(self) -> list[list[float]]:
        """The groups that it scored, without the missing scores."""
        groups = ([score for score in scores if score is not None] for scores in self.scores)
        return [scores for scores in groups if scores]

    @property
    def frac_groups_varying(self) -> float:
        return fmean([len(set(scores)) > 1 for scores in self.given] or [0])

    def outcome(self, scores: Sequence[float | None]) -> str | None:
        """Whether a group earned this reward `always`, `sometimes` or `never`."""
        values = {self.weight * score for score in scores if score is not None}
        if len(values) != 1:
            return "sometimes" if values else None
        [value] = values
        seen = self.made_up_scores.union(*self.given)
        known = {self.weight * score for score in seen}
        # If 0 is all that it ever gave, it is taken for a prize that nothing won, unless its weight makes it a penalty.
        is_prize_unwon = known == {0} and self.weight > 0
        return "never" if value < max(known) or is_prize_unwon else "always"

    def share(self, outcome: str) -> float:
        return fmean([self.outcome(scores) == outcome for scores in self.given] or [0])

    @property
    def is_out_of_reach(self) -> bool:
        return self.frac_groups_varying < ENOUGH_VARYING and self.share("never") > MOSTLY


class Verdict:
    def __init__(
        self,
        batch: Batch,
        audit: Audit,
        weights: Sequence[float],
        masks_cut_off: bool,
        has_warm_start: bool = False,
        samples_actively: bool = False,
    ) -> None:
        """The episodes have their advantages."""
        self._groups = batch.groups
        self._by_dataset = by_dataset(batch)
        self._audit = audit
        first_aid = WARM_START_ON_EPISODES if any(group.task.player for group in batch.groups) else WARM_START
        self._to_reach_it = f"{MORE_WARM_START if has_warm_start else first_aid} {EASIER}"
        self._masks_cut_off = masks_cut_off
        self._samples_actively = samples_actively
        self._metrics = batch_metrics(batch)
        lengths: Any = [[episode.sampled_length for episode in group.episodes] for group in batch.groups]
        self._all_rewards = []
        for name, weight in zip(batch.episodes[0].rewards, weights, strict=True):
            scores = [[episode.rewards[name] for episode in group.episodes] for group in batch.groups]
            made_up = audit.scores.get(name, set())
            self._all_rewards.append(RewardSignal(name, weight, scores, made_up, correlation(scores, lengths)))
        self._rewards = [reward for reward in self._all_rewards if reward.weight]
        # The reward that says whether a prompt is solved.
        self._main = max(
            self._rewards or self._all_rewards,
            key=lambda reward: (reward.name in audit.answer_checks, abs(reward.weight)),
        )
        self._with_signal = fmean(map(self._has_signal, batch.groups))

    def as_facts(self) -> Facts:
        verdict, reason = self._verdict()
        outcomes = list(zip(self._groups, map(self._main.outcome, self._main.scores), strict=True))
        solved = {
            outcome: [group.task.origin for group, own in outcomes if own == outcome]
            for outcome in ("always", "sometimes", "never")
        }
        return {
            "verdict": verdict,
            "reason": reason,
            "prompts": len(self._groups),
            "samples": len(self._groups[0].episodes),
            "frac_groups_with_signal": self._with_signal,
            "rewards": {reward.name: self._reward_facts(reward) for reward in self._all_rewards},
            "solved": {"reward": self._main.name, **solved},
            "datasets": self._dataset_facts(),
            "mean_length": self._metrics["completions/mean_length"],
            "clipped_ratio": self._metrics["completions/clipped_ratio"],
            "tool_calls": self._metrics.get("tools/call_frequency"),
            **episode_facts(self._metrics),
            "opposed": [{"rewards": list(pair), "correlation": value} for pair, value in self._opposed()],
            **self._best_and_worst(),
            "exploits": list(map(asdict, self._audit.exploits)),
            "audit_gaps": self._audit.gaps,
            "advice": [
                *(*self._on_exploits(), *self._on_signal(), *self._on_datasets()),
                *(*self._on_completions(), *self._on_correlations()),
            ],
        }

    def _dataset_facts(self) -> Facts:
        return {
            label: {
                "prompts": len(groups),
                "mean": self._metrics[f"datasets/{label}/reward"],
                "frac_groups_with_signal": fmean(map(self._has_signal, groups)),
            }
            for label, groups in self._by_dataset.items()
            if groups
        }

    def _on_datasets(self) -> Iterator[str]:
        for label, facts in self._dataset_facts().items():
            if self._with_signal and not facts["frac_groups_with_signal"]:
                yield f"No group of the dataset `{label}` has a signal, so its share of each step would teach nothing."

    def _has_signal(self, group: Group) -> bool:
        trained = [e for e in group.episodes if not (self._masks_cut_off and e.stop_reason == "length")]
        return any(episode.advantage for episode in trained)

    def _verdict(self) -> tuple[str, str]:
        if not self._with_signal:
            return "no_signal", "No group has a signal, so training would change nothing."
        out_of_reach = [reward for reward in self._rewards if reward.is_out_of_reach]
        varying = [reward for reward in self._rewards if reward.frac_groups_varying]
        unearned = [reward for reward in out_of_reach if not reward.frac_groups_varying]
        if unearned and all(abs(reward.length_correlation or 0) >= ONLY_LENGTH for reward in varying):
            return "no_signal", f"`{unearned[0].name}` never varies, so training would change only the length."
        if self._with_signal < ENOUGH_VARYING:
            return "weak", f"Only {self._with_signal:.0%} of groups have a signal."
        if out_of_reach:
            name = out_of_reach[0].name
            return "weak", f"`{name}` is hardly ever earned, so at first training would follow the other rewards."
        if unscored := [reward.name for reward in self._rewards if not reward.given]:
            return "weak", f"`{unscored[0]}` scored nothing, so training would follow the other rewards."
        return "learnable", f"{self._with_signal:.0%} of groups have a signal."

    def _reward_facts(self, reward: RewardSignal) -> Facts:
        return {
            "weight": reward.weight,
            "mean": self._metrics[f"rewards/{reward.name}/mean"],
            "frac_groups_varying": reward.frac_groups_varying,
            "missing_ratio": self._metrics[f"rewards/{reward.name}/missing_ratio"],
            "length_correlation": reward.length_correlation,
        }

    def _opposed(self) -> Iterator[tuple[tuple[str, str], float]]:
        for first, second in combinations(self._rewards, 2):
            value = (correlation(first.scores, second.scores) or 0) * math.copysign(1, first.weight * second.weight)
            if value <= OPPOSED:
                yield (first.name, second.name), value

    def _best_and_worst(self) -> Facts:
        """Of one prompt, as that is how training compares them."""

        def total(episode: Episode) -> float:
            return episode.total_reward or 0.0

        scored = [[total(episode) for episode in group.episodes if not episode.error] for group in self._groups]
        group = self._groups[int(np.argmax([np.ptp(totals) if totals else -1 for totals in scored]))]
        ranked = sorted([episode for episode in group.episodes if not episode.error], key=total)
        return {
            role: {
                "origin": group.task.origin,
                "prompt": group.prompt_of(episode),
                "completion": episode.text,
                "messages": episode.messages,
                "rewards": episode.rewards,
            }
            for role, episode in (("best", ranked[-1]), ("worst", ranked[0]))
        }

    def _on_exploits(self) -> Iterator[str]:
        for name in dict.fromkeys(exploit.reward for exploit in self._audit.exploits):
            own = [exploit for exploit in self._audit.exploits if exploit.reward == name]
            yield f"Mend `{name}` before you train, or the model may learn its trick. {remedy_for(own)}"

    def _on_signal(self) -> Iterator[str]:
        completions = sum(len(group.episodes) for group in self._groups)
        for reward in self._rewards:
            name = f"`{reward.name}`"
            if not reward.given:
                yield f"{name} scored no completion. Check why it returns None, and that the data has its column."
            elif reward.frac_groups_varying >= ENOUGH_VARYING:
                continue
            elif reward.share("never") == 1 and len(reward.made_up_scores.union(*reward.given)) == 1:
                nor_made_up = ", and no made-up answer either" if reward.made_up_scores else ""
                yield (
                    f"Nothing earned {name}: none of {completions} completions{nor_made_up}. It may "
                    f"be broken, so check what it gets with `rlcli validate`. Or it is only hard. {self._to_reach_it}"
                )
            elif reward.share("never") == 1:
                unearned = f"None of {completions} completions earned {name} in full, and it never varied."
                yield f"{unearned} {self._to_reach_it}"
            elif reward.is_out_of_reach:
                more_tries = "Raise `trl.num_generations`, or set `rollout.active_sampling`."
                if self._samples_actively:
                    more_tries = "Raise `trl.num_generations`."
                yield f"{name} is seldom earned. {more_tries} {self._to_reach_it}"
            elif reward is self._main or not self._with_signal:
                yield f"{name} is nearly always earned, or is constant. Use harder prompts or a stricter reward."

    def _on_completions(self) -> Iterator[str]:
        if (cut_off := self._metrics["completions/clipped_ratio"] or 0) > MOSTLY:
            fate = "are left out of the loss" if self._masks_cut_off else "are scored unfinished"
            yield (
                f"{cut_off:.0%} of completions reach the length limit, and {fate}. Unless the model is to learn to be "
                "brief, raise `trl.max_completion_length`, or end them with `rollout.stop`."
            )
        if failed := self._metrics.get("episodes/failure_ratio"):
            yield f"{failed:.0%} of episodes failed, and so teach nothing. The warnings above give the cause."
        if self._metrics.get("tools/call_frequency") == 0:
            yield (
                "No tool was called, so training cannot teach their use. Ask for them in `system_prompt`, show a call "
                "in the prompt, or add a `warm_start` on examples with calls."
            )
        elif self._metrics.get("tools/failure_frequency") == 1:
            yield "Every tool call failed. Read the errors in the completions, and check the tools."

    def _on_correlations(self) -> Iterator[str]:
        for (first, second), value in self._opposed():
            yield (
                f"`{first}` and `{second}` oppose each other (correlation {value:.2f}), so the model will give up one "
                "for the other. Check that `trl.reward_weights` favour the one that matters."
            )
        for reward in self._rewards:
            if (value := (reward.length_correlation or 0) * math.copysign(1, reward.weight)) >= FOLLOWS_LENGTH:
                yield (
                    f"`{reward.name}` favours longer completions (correlation {value:.2f}). If that is not meant, "
                    "cap it, or add `rlcli.rewards.length`."
                )


def correlation(first: list[list[float | None]], second: list[list[float | None]]) -> float | None:
    """Pearson's, of each value's distance from its group's mean, which is all that training sees of it.

    None if either never varies, or if chance could explain it.
    """
    pairs = [np.array([one, other], dtype=float) for one, other in zip(first, second, strict=True)]
    pairs = [pair[:, ~np.isnan(pair).any(0)] for pair in pairs]
    deviations = [pair - pair.mean(1, keepdims=True) for pair in pairs if pair.size]
    if not deviations or not np.any([np.ptp(pair, axis=1) for pair in deviations], axis=0).all():
        return None
    joined = np.concatenate(deviations, axis=1)
    value = float(np.corrcoef(joined)[0, 1])
    freedom = joined.shape[1] - len(deviations)
    return value if abs(value) * math.sqrt(freedom) >= SURE else None


def with_teacher(facts: Facts, batch: Batch) -> Facts:
    """A teacher gives every token a signal, unless the model already agrees with it. `facts` may be empty."""
    metrics = batch_metrics(batch)
    kl = metrics["teacher/kl"] or 0.0
    without_rewards = {
        "verdict": "no_signal",
        "reason": "The model already agrees with the teacher, so training would change nothing.",
        "prompts": len(batch.groups),
        "samples": len(batch.groups[0].episodes),
        "rewards": {},
        "mean_length": metrics["completions/mean_length"],
        "clipped_ratio": metrics["completions/clipped_ratio"],
        "exploits": [],
        "advice": [] if kl > LEAST_TEACHER_KL else ["Choose a better `teacher.model`, or a `teacher.context_field`."],
    }
    facts = (facts or without_rewards) | {"teacher_kl": kl}
    if kl > LEAST_TEACHER_KL and facts["verdict"] != "learnable":
        facts |= {"verdict": "learnable", "reason": f"The teacher differs by {kl:.2f} nats a token."}
    return facts
