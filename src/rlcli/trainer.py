"""The training loop. With several processes only the first runs it, and the others follow its calls.

prompts --sampler--> groups --rewards--> advantages --packing--> rows --learner--> new weights
            ^                                                                           |
            +------------------------------- weight sync -------------------------------+
"""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from rlcli.config.schedule import Schedule
from rlcli.config.schema import Config
from rlcli.reporting.reporter import Reporter
from rlcli.rollout.evaluation import Evaluator
from rlcli.rollout.loader import RolloutLoader
from rlcli.sampling.protocol import Sampler
from rlcli.storage import hub
from rlcli.storage.checkpoints import Checkpoint
from rlcli.storage.export import Exporter
from rlcli.storage.run_folder import RunFolder
from rlcli.system import interrupts
from rlcli.system.errors import RunError, UserError
from rlcli.training.checkpointer import Checkpointer
from rlcli.training.learner import Learner

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    config: Config
    plan: Schedule
    sampler: Sampler
    loader: RolloutLoader
    learner: Learner
    evaluator: Evaluator | None
    checkpointer: Checkpointer
    exporter: Exporter
    folder: RunFolder
    reporter: Reporter
    step: int = 0  # Steps finished.

    _is_mid_update: bool = False

    def run(self) -> None:
        try:
            self._train()
        except (interrupts.Interrupted, RunError, UserError):
            self._save_last_finished_step()
            raise
        with self.folder.writing():  # Before the last evaluation, whose failure must not cost the model.
            files = self.exporter.save(self.folder.path)
        self.evaluate()
        files += self.reporter.finish()
        hub.push(self.config, self.folder.path, files)

    def _train(self) -> None:
        while self.step < self.plan.steps:
            if self.plan.evaluates_after(self.step) if self.step else self.config.eval_on_start:
                self.evaluate()
            self.train_step()
            if self.plan.saves_after(self.step):
                self.save()

    def train_step(self) -> None:
        started = time.perf_counter()
        batch = self.loader.next_batch(steps_done=self.step)
        self.sampler.make_room()
        with interrupts.deferred():  # Weights, logs and counters move together.
            self._is_mid_update = True
            learning = self.learner.update(batch, self.step + 1)
            self.reporter.step(self.step + 1, batch, learning, seconds=time.perf_counter() - started)
            self.step += 1
            self.loader.consume(batch)
            self._is_mid_update = False

    def evaluate(self) -> None:
        if self.evaluator and not self.reporter.has_evaluated(self.step):
            self.loader.sync(version=self.step)
            self.reporter.evaluation(self.step, self.evaluator.run(steps_done=self.step))

    def save(self) -> Path:
        return self.checkpointer.save(self.step, self.loader.state_dict(), self.learner.objective.beta)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.sampler.make_room()
        loader_state, beta = self.checkpointer.load(checkpoint)
        self.step = checkpoint.progress.step
        self.loader.load_state_dict(loader_state)
        self.learner.set_beta(beta)

    def _save_last_finished_step(self) -> None:
        if self.step == 0 or self._is_mid_update:
            return
        try:
            path = self.save()
        except RunError:  # What stopped the run is the error to show.
            log.warning(f"Step {self.step} could not be saved. Is the disk full?")
        else:
            log.info(f"Step {self.step} is saved in {path}. To go on, run the same command with --resume.")
