"""Spot a run that is going wrong, and say what to change. docs/report.md lists the rules.

Everything is judged from the logged metrics, so that the console and the report agree.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, median

from rlcli.config.specs import ReportSpec
from rlcli.reporting.exploits import WORDING, Trick
from rlcli.reporting.findings import MESSAGES, Finding
from rlcli.reporting.logs import History, Row, is_number, mean_of, values_of
from rlcli.reporting.metrics import dataset_rewards
from rlcli.reporting.trends import SHORT_WINDOW, WINDOW, Fall, FallWatch, onset, trend

GROUPS_TO_VARY_IN = 32
MAX_WITHOUT_SIGNAL, MAX_CUT_OFF, MAX_SIGNAL_LOST = 0.75, 0.5, 0.25
LEAST_ENTROPY, MAX_KL = 0.05, 1.0  # Nats per token.
SURE_OF_EVALUATION = 3  # Standard errors.
FEWEST_PROMPTS_TO_COMPARE = 4  # Fewer often agree by luck, which makes their standard error far too small.
NO_ACCIDENT = 1e-9  # A streak this unlikely means that something has changed.
TRICK_STEPS, TRICK_SHARE, TRICK_RISE = 5, 0.5, 0.4
STOCK_REPLY_SHARE = 0.9  # Where the answers are yes and no, half of all replies are rightly the same.


@dataclass
class _Streak:
    """The groups since something last happened, such as a reward's giving a score."""

    length: float = 0
    first_step: int = 0
    hits: float = 0  # Of the groups before the streak, those in which it happened.
    before: float = 0

    def add(self, step: int, groups: float, share: float) -> None:
        if share:
            self.hits += share * groups
            self.before += self.length + groups
            self.length = 0
        else:
            self.first_step = self.first_step if self.length else step
            self.length += groups

    @property
    def is_telling(self) -> bool:
        if not self.hits:
            return self.length >= GROUPS_TO_VARY_IN
        rate = self.hits / (self.before + 2)  # A few groups with no miss do not prove that there never is one.
        return bool((1 - rate) ** self.length < NO_ACCIDENT)


class Diagnosis:
    def __init__(self, spec: ReportSpec | None, earlier: History | None = None) -> None:
        self.history = History()
        self.findings: dict[tuple[str, object], Finding] = {}  # By kind, and reward or trick.
        self._new: list[Finding] = []
        self._spec = spec
        self._masks_cut_off = bool(spec and spec.mask_truncated_completions)
        self._is_shuffled = spec is None or spec.settings["shuffle_merged_datasets"]
        self._samples_actively = bool(spec and spec.settings["rollout"]["active_sampling"])
        self.is_supervised = bool(spec and spec.is_supervised)
        self.has_teacher = bool(spec and spec.has_teacher)
        self.learns_from_rewards = spec is None or (spec.has_rewards and not spec.is_supervised)
        self._has_had_signal = False
        self._unscored: defaultdict[str, _Streak] = defaultdict(_Streak)
        self._flat: defaultdict[str, _Streak] = defaultdict(_Streak)
        self._falls: defaultdict[str | None, FallWatch] = defaultdict(FallWatch)  # None is for the total.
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
        self._new = []
        self.history.steps.append(row)
        self._check_updates(row)
        if self.is_supervised:  # Its completions are the data's.
            return self._new
        if not self.has_teacher:
            self._check_signal(row)
        self._check_rewards(row)
        self._check_tools(row)
        self._check_lengths(row)
        self._check_drift(row)
        self._check_conflicts(row)
        self._check_collapse(row)
        self._check_tricks(row)
        return self._new

    def add_evaluation(self, row: Row) -> list[Finding]:
        self._new = []
        self.history.evaluations.append(row)
        earlier = comparable(self.history.evaluations)[:-1]
        if earlier and is_number(row.get("reward")) and not self.is_supervised:
            best = max(earlier, key=lambda past: past["reward"])
            if held_out_change(best, row) < -SURE_OF_EVALUATION:
                contrast = ", while the training reward rises" if self.trend("reward") > 0 else ""
                values = {"best": best["reward"], "step": best["step"], "now": row["reward"], "contrast": contrast}
                self._note(row, "evaluation", None, best["step"], **values)
        return self._new

    def _check_signal(self, row: Row) -> None:
        shares = self._latest("frac_reward_zero_std")
        self._has_had_signal |= any(share < 1 for share in shares[-1:])
        if shares and (not self._has_had_signal or (len(shares) == WINDOW and fmean(shares) >= MAX_WITHOUT_SIGNAL)):
            how_many = f"only {1 - fmean(shares):.0%} of groups have" if min(shares) < 1 else "no group has"
            last_resort = "use other prompts" if self._samples_actively else "set `rollout.active_sampling`"
            self._note(row, "no signal", how_many=how_many, last_resort=last_resort)

    def _check_updates(self, row: Row) -> None:
        if (row.get("sampler/signal_lost") or 0) > MAX_SIGNAL_LOST:
            self._note(row, "signal lost", limit=MAX_SIGNAL_LOST)
        recent = self.history.steps[-SHORT_WINDOW:]
        if sum(bool(past.get("skipped_updates")) and past.get("grad_norm") is None for past in recent) == SHORT_WINDOW:
            self._note(row, "no update", steps=SHORT_WINDOW)

    def _check_rewards(self, row: Row) -> None:
        for name, weight in self.weighted_rewards().items():
            key, unscored, flat = f"rewards/{name}", self._unscored[name], self._flat[name]
            groups, scored = row.get("groups", 0), 1 - (row.get(f"{key}/missing_ratio") or 0)
            listing = _groups_that_list(name, row)
            if groups and not listing:
                continue
            unscored.add(row["step"], listing, scored)
            # A reward for one dataset scores none of another's rows, which in unshuffled data come in long stretches.
            has_seen_all_rows = row.get("epoch", 0) >= 1 and not unscored.hits
            if has_seen_all_rows or (unscored.is_telling and self._is_shuffled):
                self._note(row, "unscored", subject=name, name=name, groups=round(unscored.length))
            if not weight or not scored:
                continue

            varying = 1 - (row.get(f"{key}/frac_zero_std") or 0)  # An unscored group counts as flat in the metric.
            flat.add(row["step"], groups * scored, min(1, varying / scored))
            if flat.is_telling and not flat.hits:
                self._note(row, "flat", subject=name, name=name, groups=round(flat.length))
            elif flat.is_telling and self._is_shuffled and not row.get(f"{key}/std"):
                now, start = row[f"{key}/mean"], mean_of(self.history.steps[:WINDOW], f"{key}/mean")
                has_fallen = start is not None and weight * now < weight * start  # Or else it is mastered.
                if has_fallen and ("collapse", name) not in self.findings:
                    good = _weights_before(flat.first_step, row)
                    self._note(row, "died", name, good, name=name, now=now, since=flat.first_step)

    def _check_tools(self, row: Row) -> None:
        calls = self._latest("tools/call_frequency")
        with_calls = [past for past in self.history.steps[-WINDOW:] if past.get("tools/call_frequency")]
        if len(calls) == WINDOW and not with_calls:
            self._note(row, "no calls", steps=WINDOW)
        elif len(calls) == WINDOW and mean_of(with_calls, "tools/failure_frequency") == 1:
            self._note(row, "calls fail", steps=WINDOW)

    def _check_lengths(self, row: Row) -> None:
        if self._masks_cut_off and row.get("completions/clipped_ratio") == 1:
            self._note(row, "all masked")
        if not self.learns_from_rewards:  # A teacher judges each token, however the completion ends.
            return
        cut_off = self._latest("completions/clipped_ratio")
        if len(cut_off) == WINDOW and min(cut_off) > MAX_CUT_OFF:
            self._note(row, "cut off", share=fmean(cut_off))
        start, now = self._start_and_now("completions/mean_length")
        if now > 2 * start and (self.trend("reward") < 1 or self.trend("completions/clipped_ratio") > 0):
            self._note(row, "length", start=start, now=now)

    def _check_drift(self, row: Row) -> None:
        start, now = self._start_and_now("entropy")
        if now < min(LEAST_ENTROPY, start / 5):
            self._note(row, "entropy", start=start, now=now)
        kl = self._latest("kl")
        if len(kl) == WINDOW and median(kl) > MAX_KL:
            self._note(row, "kl", now=median(kl))

    def _check_conflicts(self, row: Row) -> None:
        weights = self.weighted_rewards()
        gains = {name: self.trend(f"rewards/{name}/mean") * (-1 if weights[name] < 0 else 1) for name in weights}
        rising = [name for name in gains if gains[name] > 0 and weights[name]]
        for name, gain in gains.items():
            if rising and gain < 0:
                start, now = self._start_and_now(f"rewards/{name}/mean")
                self._note(row, "conflict", subject=name, rising=rising[0], name=name, start=start, now=now)

    def _check_collapse(self, row: Row) -> None:
        """The main reward is watched too, as one for brevity or format can hold up the total when the answers go."""
        curves: dict[str | None, tuple[str, ...]] = {None: ("reward", "reward_sem", "reward_std")}
        weights = self.weighted_rewards()
        for name, weight in weights.items():
            if len(weights) > 1 and weight == max(weights.values()) > 0:
                curves[name] = f"rewards/{name}/mean", f"rewards/{name}/sem", f"rewards/{name}/std"

        for reward, (mean, error, deviation) in curves.items():
            if not is_number(row.get(mean)):
                continue
            spread = mean_of(self.history.steps[:WINDOW], deviation) or 0
            fall = self._falls[reward].add(row[mean], row.get(error) or 0, spread, row.get("groups", 1))
            known = [finding for finding in self.findings.values() if finding.kind == "collapse"]
            if fall and known:
                known[0].last_step = row["step"]
            elif fall and ("died", reward) not in self.findings:
                self._note_collapse(row, reward, mean, fall)

    def _note_collapse(self, row: Row, reward: str | None, key: str, fall: Fall) -> None:
        counted = [past for past in self.history.steps if is_number(past.get(key))]
        total_then = mean_of(counted[fall.peak.start : fall.peak.stop], "reward") or 0
        if (mean_of(counted[-SHORT_WINDOW:], "reward") or 0) >= total_then:  # It was traded for the others.
            return
        since = counted[self._falls[reward].first_index_of(fall)]["step"]
        what = f"the reward `{reward}`" if reward else "the reward"
        caveat = "" if self._is_shuffled else " The data is not shuffled, so its rows may only have become harder."
        values = {"what": what, "high": fall.high, "low": fall.low, "since": since, "caveat": caveat}
        self._note(row, "collapse", reward, _weights_before(since, row), **values)

    def _check_tricks(self, row: Row) -> None:
        """Only one trick is named, since a loop also runs to the limit, and may be the same for all prompts."""
        steps = self.history.steps
        for trick in sorted(WORDING, key=lambda trick: trick in ("other_answer", "padded")):
            key = "completions/clipped_ratio" if trick == "padded" else f"tricks/{trick}"
            latest, first = values_of(steps[-TRICK_STEPS:], key), values_of(steps[:SHORT_WINDOW], key)
            if len(latest) < TRICK_STEPS or not first or min(latest) < alarming_share(trick):
                continue
            if fmean(latest) < min(first) + TRICK_RISE:
                continue
            known = [finding for (_, subject), finding in self.findings.items() if subject == trick]
            if known:
                known[0].last_step = row["step"]
            else:
                self._note_trick(row, trick, key, start=min(first), now=fmean(latest))
            return

    def _note_trick(self, row: Row, trick: Trick, key: str, start: float, now: float) -> None:
        counted = [past for past in self.history.steps if is_number(past.get(key))]
        index = onset(values_of(counted, key), start, now)
        since, wording = counted[index]["step"], WORDING[trick]
        values = {"since": since, "look": wording.look, "start": start, "now": now, "remedy": wording.remedy}

        # The reward that pays for a trick is the one that has risen with it.
        gains = {}
        for name, weight in self.weighted_rewards().items():
            before = mean_of(counted[:index][-WINDOW:], f"rewards/{name}/mean") or 0
            after = mean_of(counted[-TRICK_STEPS:], f"rewards/{name}/mean") or 0
            noise = mean_of(counted[:index][-WINDOW:], f"rewards/{name}/sem") or 0
            if weight * (after - before) > abs(weight) * noise:
                gains[weight * (after - before)] = {"reward": name, "before": before, "after": after}
        good = _weights_before(since, row)
        follows_collapse = any((earlier.last_good_step or 0) < good for earlier in self._spoiling_after(good))
        if not gains:
            self._note(row, "degenerate", trick, good, **values)
        else:
            self._note(row, "aftermath" if follows_collapse else "hacked", trick, good, **values, **gains[max(gains)])

    def _note(
        self, row: Row, kind: str, subject: str | None = None, last_good_step: int | None = None, **values: object
    ) -> None:
        """A fault that was found before keeps its first message."""
        if (kind, subject) not in self.findings:
            finding = Finding(kind, row["step"], row["step"], MESSAGES[kind].format(**values))
            if last_good_step is not None:
                self._choose_way_on(finding, last_good_step)
            self.findings[kind, subject] = finding
            self._new.append(finding)
        self.findings[kind, subject].last_step = row["step"]

    def _choose_way_on(self, finding: Finding, last_good_step: int) -> None:
        """One accident often brings several findings. The one that goes furthest back says where to go on from."""
        others = self._spoiling_after(last_good_step)
        # An evaluation dates a fault only to somewhere since the one before.
        if others and finding.kind == "evaluation":
            return
        if all(last_good_step < (other.last_good_step or 0) for other in others):
            finding.last_good_step = last_good_step
            for other in others:
                other.last_good_step = None

    def _spoiling_after(self, step: int) -> list[Finding]:
        return [
            found for found in self.findings.values() if found.last_good_step is not None and found.last_step > step
        ]

    def weighted_rewards(self) -> dict[str, float]:
        names, spec = self.history.reward_names, self._spec
        return {name: spec.weight_of(index, name) if spec else 1.0 for index, name in enumerate(names)}

    def _latest(self, key: str) -> list[float]:
        return values_of(self.history.steps[-WINDOW:], key)

    def _start_and_now(self, key: str) -> tuple[float, float]:
        """Means over the first and the latest window, or NaN until there are two."""
        steps = self.history.steps
        start, now = mean_of(steps[:WINDOW], key), mean_of(steps[-WINDOW:], key)
        if len(steps) < 2 * WINDOW or start is None or now is None:
            return math.nan, math.nan
        return start, now

    def trend(self, key: str) -> int:
        steps = self.history.steps
        return trend(values_of(steps[:WINDOW], key), self._latest(key)) if len(steps) >= 2 * WINDOW else 0


def _groups_that_list(reward: str, row: Row) -> float:
    """Of a step's groups, those whose datasets have this reward."""
    if not (labels := dataset_rewards(row)):
        return float(row.get("groups", 0))
    listing = [label for label in labels if f"datasets/{label}/rewards/{reward}/mean" in row]
    return float(sum(row[f"datasets/{label}/groups"] for label in listing))


def comparable(evaluations: list[Row]) -> list[Row]:
    """Those that are like the latest. A resumed run may have been given other held-out prompts."""
    scored = [row for row in evaluations if is_number(row.get("reward"))]
    return [row for row in scored if row.get("groups") == scored[-1].get("groups")]


def held_out_change(before: Row, after: Row) -> float:
    """In standard errors, or 0 where there are too few prompts to know one."""
    errors = values_of([before, after], "reward_sem")
    if len(errors) < 2 or after.get("groups", 0) < FEWEST_PROMPTS_TO_COMPARE:
        return 0
    return float(after["reward"] - before["reward"]) / max(math.hypot(*errors), 1e-9)


def alarming_share(trick: Trick) -> float:
    return STOCK_REPLY_SHARE if trick == "other_answer" else TRICK_SHARE


def _weights_before(first_bad_step: int, row: Row) -> int:
    """A step samples from the weights of the step before it, or from older ones if sampling runs ahead."""
    bad_weights = first_bad_step - 1 - math.ceil(row.get("policy_lag") or 0)
    return max(0, bad_weights - 1)
