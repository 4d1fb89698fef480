"""Sends each event of a run to the output folder, the console and the trackers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from rlcli.config.specs import ReportSpec, Schedule
from rlcli.reporting.best import Ranking, key_of
from rlcli.reporting.diagnosis import Diagnosis
from rlcli.reporting.display import Display
from rlcli.reporting.doubts import doubts_of
from rlcli.reporting.findings import Finding, last_good_checkpoint, way_on
from rlcli.reporting.logs import (
    EVALUATIONS,
    METRICS,
    REPORT,
    ROLLOUTS,
    WARM_START,
    History,
    Row,
    append_rows,
    rollout_rows,
    writing_to,
)
from rlcli.reporting.metrics import batch_metrics, step_metrics
from rlcli.reporting.model_card import CARD, write_model_card
from rlcli.reporting.report import ReportedRun, write_report
from rlcli.reporting.thumbnails import save_thumbnails
from rlcli.reporting.trackers import Trackers
from rlcli.system.errors import UserError, first_line
from rlcli.types import Batch, Metrics, OnStep

log = logging.getLogger(__name__)

T = TypeVar("T")


class Reporter:
    def __init__(
        self,
        folder: Path,
        display: Display,
        spec: ReportSpec,
        schedule: Schedule,
        on_step: OnStep | None = None,
        is_warm_start: bool = False,
        wait_for_checkpoint: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder = folder
        self._display = display
        self._spec = spec
        self._schedule = schedule
        self._on_step = on_step
        self._is_warm_start = is_warm_start
        self._wait_for_checkpoint = wait_for_checkpoint
        self._evaluations: dict[int, Batch] = {}  # Of the first step, the best and the latest, for the summary.

    @contextmanager
    def started(self) -> Iterator[None]:
        """Takes up what the folder's logs already hold."""
        earlier = History.read(self._folder)
        self._diagnosis = Diagnosis(self._spec, earlier)
        self._ranking = Ranking(self._spec.best, self._diagnosis.history, self._folder) if self._spec.best else None
        self._trackers = Trackers(self._folder, self._spec, earlier)
        has_failed = True
        try:
            with self._display.live():
                yield
            has_failed = False
        finally:
            self._trackers.close(has_failed)

    def step(self, step: int, batch: Batch, learning: Metrics, seconds: float) -> None:
        metrics = step_metrics(batch, learning, seconds)
        row, interval = {"step": step, **metrics}, self._spec.log_rollouts_steps
        if interval and step % interval == 0:
            with writing_to(self._folder):
                save_thumbnails((image for group in batch.groups for image in group.task.images), self._folder)
            append_rows(self._folder / ROLLOUTS, rollout_rows(step, batch))
        append_rows(self._folder / METRICS, [row])
        self._trackers.log("train", row)

        self._display.step(step, metrics, printed=self._schedule.prints(step))
        if self._spec.log_completions and self._schedule.prints(step) and not self._is_warm_start:
            self._display.completions(batch, self._spec.num_completions_to_print)
        self._warn_of(self._diagnosis.add_step(row))
        if self._on_step:
            self._on_step(row | ({"warm_start": True} if self._is_warm_start else {}))

    def has_evaluated(self, step: int) -> bool:
        """A run may have been stopped between a step's checkpoint and its evaluation, or after both."""
        return any(row["step"] == step for row in self._diagnosis.history.evaluations[-1:])

    def evaluation(self, step: int, batch: Batch) -> None:
        metrics = batch_metrics(batch)
        row = {"step": step, **metrics}
        if self._spec.best:
            key_of(self._spec.best.metric, row)  # A name from `log_metric` can be checked only now.
            self._wait_for_checkpoint()  # An earlier evaluation can stay the best only if its checkpoint is there.
        append_rows(self._folder / EVALUATIONS, [row])
        self._trackers.log("eval", row)
        self._display.evaluation(step, metrics)
        self._warn_of(self._diagnosis.add_evaluation(row))
        earlier = {past: played for past, played in self._evaluations.items() if past == 0 or self.is_best(past)}
        self._evaluations = earlier | {step: batch}

    @property
    def keeps_best(self) -> bool:
        return self._spec.best is not None and self._spec.best.load_best_model_at_end

    @property
    def has_stalled(self) -> bool:
        return self._ranking is not None and self._ranking.has_stalled

    def is_best(self, step: int) -> bool:
        return self.best_checkpoint() == self._folder / f"checkpoint-{step}"

    def best_checkpoint(self) -> Path | None:
        best = self._ranking.best if self._ranking else None
        return self._folder / f"checkpoint-{best['step']}" if best else None

    def wanted_checkpoints(self) -> set[Path]:
        """The best one, and those that findings name as the way on. They must outlive `save_total_limit`."""
        found = (last_good_checkpoint(finding, self._folder) for finding in self._diagnosis.findings.values())
        return {path for path in (self.best_checkpoint(), *found) if path}

    def finish(self) -> list[str]:
        """Returns the names of the files that belong with the model."""
        path, kind = self._folder, "adapter" if self._spec.adapter else "model"
        if self._schedule.steps:  # Otherwise the warm start has said it all.
            self._summarise()
        self._display.say(f"Saved the {'warm-started ' * self._is_warm_start}{kind} to {path}")
        files = []
        try:
            if write_model_card(path, self._spec):
                files.append(CARD)
            write_report([ReportedRun(path, self._spec, is_running=False)], path / REPORT)
            if not self._is_warm_start:
                self._display.say(f"See what it learned in {path / REPORT}")
        except (OSError, UserError) as error:  # The model is safe, and `rlcli report` can try again.
            log.warning(f"The model card or the report is missing: {first_line(error)}.")
        if not self._is_warm_start:
            self._display.next_commands(path, self._spec)
        return files

    def _summarise(self) -> None:
        history = self._diagnosis.history
        if history.evaluations:  # They come from the logs, so that a resumed run keeps its first.
            kept = self._ranking.kept if self._ranking else None
            own = {"before": _first_evaluation(history), "after": kept or history.evaluations[-1]}
            scores = own
            if self._spec.settings["warm_start"] and not self._is_warm_start:
                own = {"warm start": own["before"], "after": own["after"]}
                scores = {"before": _first_evaluation(History.read(self._folder / WARM_START)), **own}
            played = {role: self._evaluations.get(row["step"]) for role, row in own.items() if row}
            self._display.summary(_without_gaps(scores), _without_gaps(played))
        self._display.influence(history)
        self._display.diagnosis(list(self._diagnosis.findings.values()), doubts_of(self._diagnosis))
        for line in self._ranking.summary(self._schedule.steps) if self._ranking else []:
            self._display.say(line)

    def _warn_of(self, findings: list[Finding]) -> None:
        for finding in findings:
            self._wait_for_checkpoint()  # It may be the last good one.
            sentence, command = way_on(finding, self._folder, self._spec)
            log.warning(f"Step {finding.first_step}: {finding.message}\n{sentence}\n  {command}".rstrip())


def _first_evaluation(history: History) -> Row | None:
    return next((row for row in history.evaluations if row["step"] == 0), None)


def _without_gaps(columns: dict[str, T | None]) -> dict[str, T]:
    return {title: column for title, column in columns.items() if column is not None}
