"""What a run's logs are too thin to judge. Only a run with neither findings nor doubts is called fine."""

from collections.abc import Iterator

from rlcli.reporting.diagnosis import (
    SURE_OF_EVALUATION,
    TRICK_STEPS,
    Diagnosis,
    alarming_share,
    comparable,
    held_out_change,
)
from rlcli.reporting.exploits import WORDING
from rlcli.reporting.logs import Row, is_number, mean_of
from rlcli.reporting.trends import WINDOW

FEWEST_EVALUATION_PROMPTS = 8
LEAST_SHARE_VARYING = 0.1  # Of the groups.
NOTABLE_RISE = 1.1


def doubts_of(diagnosis: Diagnosis) -> list[str]:
    if diagnosis.is_supervised:
        return list(_of_falling(diagnosis, "loss", "loss"))
    if not diagnosis.learns_from_rewards:
        return [*_of_falling(diagnosis, "teacher/kl", "KL from the teacher"), *_of_tricks(diagnosis)]
    return [*_of_learning(diagnosis), *_of_rewards(diagnosis), *_of_evaluation(diagnosis), *_of_tricks(diagnosis)]


def _of_falling(diagnosis: Diagnosis, key: str, name: str) -> Iterator[str]:
    """For a run whose aim is to lower this metric."""
    scored = [row for row in diagnosis.history.evaluations if is_number(row.get(key))]
    if len(scored) < 2:
        yield f"The held-out {name} has not been measured twice, so nothing shows that what is learned carries over."
        return
    best, latest = min(scored, key=lambda row: row[key]), scored[-1]
    if best is scored[0]:
        yield f"The held-out {name} has not fallen, so nothing shows that the model has learned."
    elif latest[key] > NOTABLE_RISE * best[key] > 0:
        yield (
            f"The held-out {name} rose from {best[key]:.3g} at step {best['step']} to {latest[key]:.3g}, "
            "so the model may be overfitting."
        )


def _of_learning(diagnosis: Diagnosis) -> Iterator[str]:
    steps, evaluations = diagnosis.history.steps, comparable(diagnosis.history.evaluations)
    held_out_has_risen = bool(evaluations) and held_out_change(evaluations[0], evaluations[-1]) > SURE_OF_EVALUATION
    if len(steps) < 2 * WINDOW:
        yield f"The run is too short to judge its trends: they take {2 * WINDOW} steps, and it has {len(steps)}."
    elif diagnosis.trend("reward") < 1 and not held_out_has_risen:
        yield "The reward has not risen by more than its noise, so nothing shows that the model has learned."


def _of_rewards(diagnosis: Diagnosis) -> Iterator[str]:
    """The total can rise through one reward alone, while the one that matters is earned once by luck."""
    steps = diagnosis.history.steps
    for name, weight in diagnosis.weighted_rewards().items():
        is_reported = any((kind, name) in diagnosis.findings for kind in ("flat", "unscored"))
        if not weight or not steps or is_reported:
            continue
        # A reward that was mastered early, or took off late, varies often enough at one end of the run.
        overall, first, latest = (_share_varying(part, name) for part in (steps, steps[:WINDOW], steps[-WINDOW:]))
        if not overall:
            yield f"The reward `{name}` has not varied within any group so far, so it has taught nothing yet."
        elif max(overall, first, latest) < LEAST_SHARE_VARYING:
            yield f"The reward `{name}` has varied in only {overall:.1%} of groups, so it has taught little."


def _share_varying(steps: list[Row], reward: str) -> float:
    """Of the groups that the reward scored. The metric counts the others as flat."""
    scored = 1 - (mean_of(steps, f"rewards/{reward}/missing_ratio") or 0)
    varying = 1 - (mean_of(steps, f"rewards/{reward}/frac_zero_std") or 0)
    return varying / scored if scored else 0


def _of_evaluation(diagnosis: Diagnosis) -> Iterator[str]:
    steps, evaluations = diagnosis.history.steps, comparable(diagnosis.history.evaluations)
    if len(evaluations) < 2:
        yield "Held-out prompts have not been scored twice, so nothing shows that what is learned carries over."
        return
    best, latest = max(evaluations, key=lambda row: row["reward"]), evaluations[-1]
    if latest.get("trained_on"):
        yield "The evaluation prompts are trained on too, so nothing shows that what is learned carries over."
    if (prompts := latest.get("groups", 0)) < FEWEST_EVALUATION_PROMPTS:
        yield f"The evaluation has too few prompts to judge: {prompts} of {FEWEST_EVALUATION_PROMPTS} needed."
    has_fallen = latest["reward"] < evaluations[0]["reward"] or held_out_change(best, latest) < -1
    if has_fallen and ("evaluation", None) not in diagnosis.findings:
        yield (
            f"The held-out reward went from {best['reward']:.3g} at step {best['step']} down to "
            f"{latest['reward']:.3g}. On {prompts} prompts that may be noise."
        )
    if steps and latest["step"] < steps[-1]["step"]:
        yield f"Held-out prompts were last scored at step {latest['step']}."


def _of_tricks(diagnosis: Diagnosis) -> Iterator[str]:
    """A trick that was there from the start, or has only just come, is no finding."""
    steps = diagnosis.history.steps
    if steps and "tricks/empty" not in steps[-1]:
        yield "Its logs do not count tricks, such as copying the prompt."
    for trick, wording in WORDING.items():
        share = mean_of(steps[-TRICK_STEPS:], f"tricks/{trick}") or 0
        if share >= alarming_share(trick) and not any(subject == trick for _, subject in diagnosis.findings):
            yield f"{share:.0%} of the latest completions {wording.look}. Read them, to see whether that is meant."
