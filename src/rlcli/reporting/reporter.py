"""Sends each event of a run to the output folder, the console and the trackers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlcli.config.specs import ReportSpec, Schedule
from rlcli.reporting.diagnosis import Diagnosis
from rlcli.reporting.display import Display
from rlcli.reporting.doubts import doubts_of
from rlcli.reporting.findings import Finding, last_good_checkpoint, way_on
from rlcli.reporting.logs import EVALUATIONS, METRICS, REPORT, ROLLOUTS, History, append_rows, rollout_rows, writing_to
from rlcli.reporting.metrics import batch_metrics, step_metrics
from rlcli.reporting.model_card import CARD, write_model_card
from rlcli.reporting.report import ReportedRun, write_report
from rlcli.reporting.thumbnails import save_thumbnails
from rlcli.reporting.trackers import Trackers
from rlcli.system.errors import UserError, first_line
from rlcli.types import Batch, Metrics

log = logging.getLogger(__name__)


class Reporter:
    def __init__(self, folder: Path, display: Display, spec: ReportSpec, schedule: Schedule) -> None:
        self._folder = folder
        self._display = display
        self._spec = spec
        self._schedule = schedule
        self._evaluations: dict[str, Batch] = {}

    @contextmanager
    def started(self) -> Iterator[None]:
        """Takes up what the folder's logs already hold."""
        earlier = History.read(self._folder)
        self._diagnosis = Diagnosis(self._spec, earlier)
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
        if self._spec.log_completions and self._schedule.prints(step):
            self._display.completions(batch, self._spec.num_completions_to_print)
        self._warn_of(self._diagnosis.add_step(row))

    def has_evaluated(self, step: int) -> bool:
        """A run may have been stopped between a step's checkpoint and its evaluation, or after both."""
        return any(row["step"] == step for row in self._diagnosis.history.evaluations[-1:])

    def evaluation(self, step: int, batch: Batch) -> None:
        metrics = batch_metrics(batch)
        row = {"step": step, **metrics}
        append_rows(self._folder / EVALUATIONS, [row])
        self._trackers.log("eval", row)
        self._display.evaluation(step, metrics)
        self._evaluations["after" if step else "before"] = batch
        self._warn_of(self._diagnosis.add_evaluation(row))

    def finish(self) -> list[str]:
        """Returns the names of the files that belong with the model."""
        path, history = self._folder, self._diagnosis.history
        if history.evaluations:  # They come from the log, so that a resumed run keeps its first.
            scores = {"after" if row["step"] else "before": row for row in history.evaluations}
            self._display.summary(scores, self._evaluations)
        self._display.influence(history)
        self._display.diagnosis(list(self._diagnosis.findings.values()), doubts_of(self._diagnosis))
        self._display.say(f"Saved the {'adapter' if self._spec.adapter else 'model'} to {path}")
        try:
            has_card = write_model_card(path, self._spec, history)
            write_report([ReportedRun(path, self._spec, is_running=False)], path / REPORT)
        except (OSError, UserError) as error:  # The model is safe, and `rlcli report` can try again.
            log.warning(f"The model card or the report is missing: {first_line(error)}.")
            return []
        self._display.say(f"See what it learned in {path / REPORT}")
        return [CARD] if has_card else []

    def last_good_checkpoints(self) -> set[Path]:
        """Those that findings name as the way on, which must outlive `save_total_limit`."""
        found = (last_good_checkpoint(finding, self._folder) for finding in self._diagnosis.findings.values())
        return {path for path in found if path}

    def _warn_of(self, findings: list[Finding]) -> None:
        for finding in findings:
            sentence, command = way_on(finding, self._folder, self._spec)
            log.warning(f"Step {finding.first_step}: {finding.message}\n{sentence}\n  {command}".rstrip())
