"""A run's two stages, the warm start and RL, as two Trainers over the same model and sampler."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from rich.console import Console

from rlcli.commands.build import Parts, Stage
from rlcli.commands.run import Run
from rlcli.commands.warm_start import warm_start_config
from rlcli.config import resolve
from rlcli.config.schema import Config
from rlcli.config.specs import Schedule
from rlcli.data.task_set import TaskSet
from rlcli.reporting.display import Display
from rlcli.reporting.reporter import Reporter
from rlcli.rollout.evaluation import Evaluator
from rlcli.rollout.examples import ExampleStream
from rlcli.rollout.stream import Stream
from rlcli.storage.checkpoints import Checkpointer
from rlcli.storage.claim import Claim
from rlcli.storage.export import Exporter
from rlcli.trainer import Trainer
from rlcli.types import Batch, OnStep


@dataclass
class Stages:
    run: Run
    parts: Parts
    input_fingerprints: dict[str, str]
    console: Console
    on_step: OnStep | None

    def warm_start(self, claim: Claim) -> Trainer:
        warm_start, stage, evaluator = self.run.warm_start, self.parts.engine.warm_start, self._evaluator
        assert warm_start and stage
        config, schedule = warm_start_config(self.run.config), warm_start.schedule
        evaluation_after: Callable[[int], Batch] | None = None
        if evaluator and (evaluator.has_rewards or evaluator.examples):
            evaluation_after = partial(_evaluate_warm_start, evaluator, schedule.steps)
        reporter, checkpointer = self._outputs(config, schedule, stage, warm_start.examples.tasks, is_warm_start=True)
        return Trainer(
            schedule=schedule,
            credit=resolve.supervised_credit_spec(),
            sampler=self.parts.sampler,
            stream=ExampleStream(warm_start.examples, resolve.stream_spec(config), schedule.prompts_per_step),
            learner=stage.learner,
            reporter=reporter,
            checkpointer=checkpointer,
            exporter=checkpointer.exporter,
            claim=claim,
            evaluation_after=evaluation_after,
        )

    def rl(self, claim: Claim) -> Trainer:
        """With no steps, all that it does is to write the result."""
        run, parts = self.run, self.parts
        config, schedule, stage = run.config, run.schedule, parts.engine.rl or parts.engine.warm_start
        assert schedule and stage
        credit = resolve.credit_spec(config)
        reporter, checkpointer = self._outputs(config, schedule, stage, run.training, is_warm_start=False)
        return Trainer(
            schedule=schedule,
            credit=credit,
            sampler=parts.sampler,
            stream=Stream(run.training, parts.runner, resolve.stream_spec(config), credit, schedule),
            learner=stage.learner,
            reporter=reporter,
            checkpointer=checkpointer,
            exporter=checkpointer.exporter,
            claim=claim,
            evaluation_after=self._evaluator.of_rl if self._evaluator and schedule.steps else None,
            teacher=parts.teacher,
        )

    @cached_property
    def _evaluator(self) -> Evaluator | None:
        run = self.run
        return self.parts.evaluator(run, run.evaluation, resolve.stream_spec(run.config)) if run.evaluation else None

    def _outputs(
        self, config: Config, schedule: Schedule, stage: Stage, tasks: TaskSet, is_warm_start: bool
    ) -> tuple[Reporter, Checkpointer]:
        run, output, report = self.run, resolve.output_spec(config), resolve.report_spec(config)
        if not schedule.steps:  # The warm start has the run's trackers.
            report = replace(report, use_tensorboard=False, wandb=None)
        display = Display(self.console, schedule.steps, is_warm_start)
        text = run.renderer.tokenizer, run.decoder.end_ids
        exporter = Exporter(output, run.model, self.parts.engine.policy, *text, run.model_config)
        origins = report.settings, tasks.fingerprint, run.started_at, self.input_fingerprints
        checkpointer = Checkpointer(output, stage.tensors, exporter, *origins, is_warm_start)
        on_step = self.on_step
        if on_step and exporter.policy.policy.world.size == 1:  # With more, it only passes rows to the launcher.
            on_step = partial(_call_with_checkpoints_written, on_step, checkpointer)
        reporter = Reporter(output.folder, display, report, schedule, on_step, is_warm_start, checkpointer.wait)
        return reporter, checkpointer


def _call_with_checkpoints_written(on_step: OnStep, checkpointer: Checkpointer, row: dict[str, Any]) -> None:
    """The user's function may go on to use an earlier step's checkpoint."""
    checkpointer.wait()
    on_step(row)


def _evaluate_warm_start(evaluator: Evaluator, steps: int, steps_done: int) -> Batch:
    """A sampler's version counts steps of RL, so those of a warm start are negative, and its last one is 0."""
    return evaluator.of_warm_start(version=steps_done - steps)
