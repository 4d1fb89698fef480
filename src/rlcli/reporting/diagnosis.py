"""Spot a run that is going wrong, and say what to change. docs/report.md lists the rules.

Everything is judged from the logged metrics, so that the console and the report agree.
"""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean, median, stdev

from rlcli.config.specs import ReportSpec
from rlcli.reporting.logs import History, Row, mean_of, values_of

WINDOW = 10  # Steps that make a trend.
SURE = 4  # Standard errors. The test is repeated at every step, so two would give false alarms.
GROUPS_TO_VARY_IN = 32
MAX_WITHOUT_SIGNAL, MAX_CUT_OFF, MAX_SIGNAL_LOST = 0.75, 0.5, 0.25
LEAST_ENTROPY, MAX_KL = 0.05, 1.0  # Nats per token.
FEWEST_EVALUATION_PROMPTS = 8

MESSAGES = {
    "no signal": "{how_many} a signal, because all completions of a prompt score the same. The task may be too hard or "
    "too easy, or a reward may be broken. Read the rollouts, raise `trl.num_generations`, or set "
    "`rollout.active_sampling`.",
    "signal lost": "the correction for sampler mismatch takes away over {limit:.0%} of the signal. Use "
    "`trl.vllm_importance_sampling_mode: token_truncate`, the trainer's precision in `vllm.dtype`, and fewer "
    "`rollout.async_steps`.",
    "unscored": "the reward `{name}` scored no completion. Check why it returns None or NaN.",
    "flat": "the reward `{name}` has not varied within any of {groups} groups, so it has taught nothing. Check it with "
    "`rlcli validate`, or make it easier or harder to earn.",
    "all masked": "every completion was cut off and masked, so nothing is learned. Raise `trl.max_completion_length`, "
    "or turn off `trl.mask_truncated_completions`.",
    "cut off": "{share:.0%} of completions reach the length limit, so rewards judge unfinished text. Raise "
    "`trl.max_completion_length`, end them with `rollout.stop`, or add `rlcli.rewards.length`.",
    "length": "completions have grown from {start:.0f} to {now:.0f} tokens, without earning more or by running into "
    "the limit. Check that no reward pays for length, or add `rlcli.rewards.length`.",
    "entropy": "entropy has collapsed from {start:.2f} to {now:.2f}, so the model hardly explores. Lower "
    "`learning_rate`, or raise `trl.entropy_coef`, `trl.epsilon_high` or `trl.beta`.",
    "kl": "the KL from the reference has run away to {now:.1f} per token. Lower `learning_rate`, raise `trl.beta`, or "
    "have it steered with `objective.adaptive_kl: {{target: 0.1}}`. That key's own default target of 6 would lower it.",
    "conflict": "`{rising}` is improving while `{name}` gets worse ({start:.3g} to {now:.3g}). The model may be gaming "
    "the first. Read the rollouts, and shift `trl.reward_weights`.",
    "evaluation": "the held-out reward has fallen from {best:.3g} at step {step} to {now:.3g}{contrast}. Use an "
    "earlier checkpoint, more varied data, a lower `learning_rate` or a higher `trl.beta`.",
}


@dataclass
class Finding:
    first_step: int
    last_step: int
    message: str


class Diagnosis:
    def __init__(self, spec: ReportSpec | None, earlier: History | None = None) -> None:
        self.history = History()
        self.findings: dict[tuple[str, object], Finding] = {}  # By kind and reward.
        self._weights = spec.weights if spec else []
        self._masks_cut_off = bool(spec and spec.mask_truncated_completions)
        self._has_had_signal = False
        self._flat_groups: Counter[str] = Counter()  # By reward. Negative once it has varied.
        earlier = earlier or History()
        evaluations = {row["step"]: row for row in earlier.evaluations}
        steps = {row["step"]: row for row in earlier.steps}
        for step in sorted(steps.keys() | evaluations.keys()):
            if step in steps:
                self.add_step(steps[step])
            if step in evaluations:
                self.add_evaluation(evaluations[step])

    def add_step(self, row: Row) -> list[Finding]:
        """Returns the findings that are new."""
        known = len(self.findings)
        self.history.steps.append(row)
        self._check_signal(row)
        self._check_rewards(row)
        self._check_lengths(row)
        self._check_drift(row)
        self._check_conflicts(row)
        return list(self.findings.values())[known:]

    def add_evaluation(self, row: Row) -> list[Finding]:
        earlier = [past for past in self.history.evaluations if past.get("reward") is not None]
        self.history.evaluations.append(row)
        if not earlier or row.get("reward") is None or row.get("groups", 0) < FEWEST_EVALUATION_PROMPTS:
            return []
        known = len(self.findings)
        best = max(earlier, key=lambda past: past["reward"])
        if row["reward"] < best["reward"] - 3 * math.hypot(best.get("reward_sem") or 0, row.get("reward_sem") or 0):
            contrast = ", while the training reward rises" if self._trend("reward") > 0 else ""
            self._note(row, "evaluation", best=best["reward"], step=best["step"], now=row["reward"], contrast=contrast)
        return list(self.findings.values())[known:]

    def _check_signal(self, row: Row) -> None:
        shares = values_of(self.history.steps[-WINDOW:], "frac_reward_zero_std")
        self._has_had_signal |= any(share < 1 for share in shares[-1:])
        if shares and (not self._has_had_signal or (len(shares) == WINDOW and fmean(shares) >= MAX_WITHOUT_SIGNAL)):
            how_many = f"only {1 - fmean(shares):.0%} of groups have" if min(shares) < 1 else "no group has"
            self._note(row, "no signal", how_many=how_many)
        if (row.get("sampler/signal_lost") or 0) > MAX_SIGNAL_LOST:
            self._note(row, "signal lost", limit=MAX_SIGNAL_LOST)

    def _check_rewards(self, row: Row) -> None:
        for name, weight in self._weighted_rewards().items():
            if row.get(f"rewards/{name}/missing_ratio") == 1:
                self._note(row, "unscored", name=name)
            elif row.get(f"rewards/{name}/frac_zero_std") != 1:
                self._flat_groups[name] = -1
            elif weight and self._flat_groups[name] >= 0:
                self._flat_groups[name] += row["groups"]
                if self._flat_groups[name] >= GROUPS_TO_VARY_IN:
                    self._note(row, "flat", name=name, groups=self._flat_groups[name])

    def _check_lengths(self, row: Row) -> None:
        if self._masks_cut_off and row.get("completions/clipped_ratio") == 1:
            self._note(row, "all masked")
        cut_off = values_of(self.history.steps[-WINDOW:], "completions/clipped_ratio")
        if len(cut_off) == WINDOW and min(cut_off) > MAX_CUT_OFF:
            self._note(row, "cut off", share=fmean(cut_off))
        start, now = self._start_and_now("completions/mean_length")
        if now > 2 * start and (self._trend("reward") < 1 or self._trend("completions/clipped_ratio") > 0):
            self._note(row, "length", start=start, now=now)

    def _check_drift(self, row: Row) -> None:
        start, now = self._start_and_now("entropy")
        if now < min(LEAST_ENTROPY, start / 5):
            self._note(row, "entropy", start=start, now=now)
        kl = values_of(self.history.steps[-WINDOW:], "kl")
        if len(kl) == WINDOW and median(kl) > MAX_KL:
            self._note(row, "kl", now=median(kl))

    def _check_conflicts(self, row: Row) -> None:
        weights = self._weighted_rewards()
        gains = {name: self._trend(f"rewards/{name}/mean") * (-1 if weights[name] < 0 else 1) for name in weights}
        rising = [name for name in gains if gains[name] > 0 and weights[name]]
        for name, gain in gains.items():
            if rising and gain < 0:
                start, now = self._start_and_now(f"rewards/{name}/mean")
                self._note(row, "conflict", rising=rising[0], name=name, start=start, now=now)

    def _note(self, row: Row, kind: str, **values: object) -> None:
        """A fault that was found before keeps its first message."""
        finding = Finding(row["step"], row["step"], MESSAGES[kind].format(**values))
        self.findings.setdefault((kind, values.get("name")), finding).last_step = row["step"]

    def _weighted_rewards(self) -> dict[str, float]:
        weights = dict(enumerate(self._weights))
        return {name: weights.get(index, 1.0) for index, name in enumerate(self.history.reward_names)}

    def _start_and_now(self, key: str) -> tuple[float, float]:
        """Means over the first and the latest window, or NaN until there are two."""
        steps = self.history.steps
        start, now = mean_of(steps[:WINDOW], key), mean_of(steps[-WINDOW:], key)
        if len(steps) < 2 * WINDOW or start is None or now is None:
            return math.nan, math.nan
        return start, now

    def _trend(self, key: str) -> int:
        """1 or -1 if the latest window is surely above or below the first, and else 0."""
        steps = self.history.steps
        start, now = values_of(steps[:WINDOW], key), values_of(steps[-WINDOW:], key)
        if len(steps) < 2 * WINDOW or min(len(start), len(now)) < 2:
            return 0
        change = fmean(now) - fmean(start)
        error = math.hypot(stdev(start) / math.sqrt(len(start)), stdev(now) / math.sqrt(len(now)))
        return (change > SURE * error) - (change < -SURE * error)
