"""The training loop. `train_step` is one step of GRPO or GDPO, from top to bottom.

The sampler, which is vLLM or the model itself, generates text. The stream hands it prompts and has its answers scored.
The learner owns the weights. A warm start is the same loop, on a stream of examples.

A checkpoint is written in the background while the next steps run, and only one at a time.

With several processes only the first runs this file, as `parallel/world.py` explains.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rlcli.config.specs import CreditSpec, Schedule
from rlcli.reporting.reporter import Reporter
from rlcli.rollout.credit import assign_advantages, influence_metrics, make_minibatches
from rlcli.rollout.examples import ExampleStream
from rlcli.rollout.stream import Stream
from rlcli.rollout.teacher import Teacher
from rlcli.sampling.protocol import Sampler
from rlcli.storage.checkpoints import Checkpoint, Checkpointer, open_checkpoint
from rlcli.storage.claim import Claim
from rlcli.storage.export import Exporter
from rlcli.system import interrupts
from rlcli.system.errors import first_line
from rlcli.training.learner import Learner
from rlcli.types import Batch

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    schedule: Schedule
    credit: CreditSpec
    sampler: Sampler
    stream: Stream | ExampleStream
    learner: Learner
    reporter: Reporter
    checkpointer: Checkpointer
    exporter: Exporter
    claim: Claim
    evaluation_after: Callable[[int], Batch] | None  # So many steps. None without held-out data.
    teacher: Teacher | None = None
    steps_done: int = 0
    _updates_done: int = 0  # By the finished steps. The optimiser counts more while a step is half applied.
    _saved_at: float = field(default_factory=time.monotonic)
    _has_gone_back: bool = False  # The weights are now the best step's, and no longer the last one's.

    def run(self) -> None:
        try:
            while self.steps_done < self.schedule.steps:
                if self.schedule.evaluates_after(self.steps_done):
                    self.evaluate()
                if self.reporter.has_stalled:
                    break
                self.train_step()
                if not self.checkpointer.is_writing:
                    self._finish_checkpoint()  # So a failed write stops the run at the end of a step.
                is_overdue = self.schedule.is_save_overdue(time.monotonic() - self._saved_at)
                if is_overdue or self.schedule.saves_after(self.steps_done):
                    self._begin_checkpoint()
            self._finish()
        except interrupts.StopAtOnce:
            raise
        except BaseException as error:
            with interrupts.deferred():
                self._save_last_finished_step()
            if isinstance(error, Exception):
                self.claim.check()  # If the folder went away in the middle of a write, that is the cause to show.
            raise
        finally:
            self.checkpointer.abandon()  # Only a second Ctrl-C leaves one unfinished.

    def _finish(self) -> None:
        self._finish_checkpoint()
        has_stopped_early = self.steps_done < self.schedule.steps
        # RL goes on from a warm start's last checkpoint, so that one is written whatever `save_strategy` says.
        if self.credit.is_supervised or (has_stopped_early and self.schedule.save_interval):
            self.save()
        if self.reporter.keeps_best:
            self.evaluate()
            self._finish_checkpoint()
            self._go_back_to(self.reporter.best_checkpoint())
        self.claim.check()
        files = self.exporter.save()  # Before the last evaluation if possible, whose failure must not cost the model.
        self.evaluate()
        self._finish_checkpoint()
        self.claim.check()
        files += self.reporter.finish()
        self.exporter.push_to_hub(files)

    def train_step(self) -> None:
        step, started = self.steps_done + 1, time.perf_counter()

        # 1. Sync. The sampler takes up the current weights. A vLLM server is then checked, so none is stale.
        if not self.credit.is_supervised:
            self.sampler.sync(version=self.steps_done)
        synced = time.perf_counter()

        # 2. Groups. The model attempts each prompt several times, and the rewards score every attempt, or episode.
        # In a warm start, a group is one episode that comes from the data.
        batch = self.stream.next_batch(self.steps_done)
        if not self.credit.is_supervised:
            batch.metrics |= self.sampler.metrics()
        batch.metrics |= {"time/sync": synced - started, "time/waiting": time.perf_counter() - started}
        self.claim.check()  # The output folder is still ours.
        self.sampler.make_room()  # A server on our GPUs sleeps from here on.

        # 3. Credit. An episode's advantage says how much better it scored than the others of its group, and a teacher
        # adds its view of each token. Episodes then become samples, in which each token has its share of the loss.
        assign_advantages(batch.groups, self.credit)
        if self.teacher:
            self.teacher.score(batch)
        minibatches = make_minibatches(batch, self.credit, self.steps_done)
        batch.metrics |= influence_metrics(batch, self.credit)  # How much each reward counted, for the logs.

        with interrupts.deferred():  # Ctrl-C waits, so that the weights, the logs and the counters move together.
            # 4. Update. Tokens with a positive advantage become likelier, and the others less likely.
            # The loss is in training/objective.py.
            learning = self.learner.update(minibatches, step)
            self.stream.consume(batch)  # Only now does the place in the data move on.
            self.steps_done, self._updates_done = step, self.learner.optimizer.updates_begun

            # 5. Report, to the console, the logs and any trackers. The step is finished even if that fails.
            if self.schedule.saves_after(step):
                self.checkpointer.wait()  # Its save has to anyway, and this way the step's time includes the wait.
            self.claim.check()
            self.reporter.step(step, batch, learning, seconds=time.perf_counter() - started)

    def evaluate(self) -> None:
        if not self.evaluation_after or self._has_gone_back:
            return
        if not self.reporter.has_evaluated(self.steps_done):
            batch = self.evaluation_after(self.steps_done)
            self.claim.check()
            self.reporter.evaluation(self.steps_done, batch)
        if self.reporter.is_best(self.steps_done):
            self._begin_checkpoint()

    def _go_back_to(self, best: Path | None) -> None:
        if best and not self.reporter.is_best(self.steps_done):
            checkpoint = open_checkpoint(best)
            self.sampler.make_room()
            self._has_gone_back = True
            self.checkpointer.load_weights(checkpoint)

    def save(self) -> Path:
        """Returns once the checkpoint is on the disk."""
        self.claim.check()
        return self._save_in(self.checkpointer.output.folder)

    def _save_in(self, folder: Path) -> Path:
        path = self._begin_checkpoint_in(folder)
        self.checkpointer.finish()
        self.checkpointer.prune(folder, self.reporter.wanted_checkpoints())
        return path

    def _begin_checkpoint(self) -> None:
        self.claim.check()
        self._begin_checkpoint_in(self.checkpointer.output.folder)
        if not self.checkpointer.is_unfinished:  # It was there already, but another may have ceased to be the best.
            self._prune()

    def _begin_checkpoint_in(self, folder: Path) -> Path:
        self._finish_checkpoint()
        stream, controls = self.stream.state(self.steps_done), self.learner.controls
        path = self.checkpointer.begin(folder, self.steps_done, stream, controls)
        self._saved_at = time.monotonic()
        return path

    def _finish_checkpoint(self) -> None:
        """Earlier checkpoints are pruned only once the new one is whole."""
        if self.checkpointer.is_unfinished:
            with interrupts.deferred():
                self.checkpointer.finish()
                self._prune()

    def _prune(self) -> None:
        self.claim.check()
        self.checkpointer.prune(self.checkpointer.output.folder, self.reporter.wanted_checkpoints())

    def restore(self, checkpoint: Checkpoint) -> None:
        self.sampler.make_room()
        self.checkpointer.load_tensors(checkpoint)
        self.learner.resume_with(checkpoint.controls)
        self.stream.restore(checkpoint.stream)
        self.steps_done = checkpoint.step

    def _save_last_finished_step(self) -> None:
        try:
            self._finish_checkpoint()
        except Exception as error:  # What stopped the run is the error to show.
            log.warning(first_line(error))
        if self.steps_done == 0 or self._has_gone_back:
            return
        not_saved = f"Step {self.steps_done} could not be saved"
        if self.learner.optimizer.updates_begun != self._updates_done:
            log.warning(f"{not_saved}, as the next one had begun to change the weights.")
            return
        if not self.learner.policy.world.is_in_step:
            log.warning(f"{not_saved}, as the processes failed in the middle of work that they share.")
            return
        try:
            path = self._save_in(self.claim.safe_folder())
        except Exception as error:
            log.warning(f"{not_saved}. {first_line(error)}.")
            return
        flags = "--resume"
        if path.parent != self.checkpointer.output.folder:
            flags += f" --output-dir {path.parent.parent if self.credit.is_supervised else path.parent}"
        log.info(f"Step {self.steps_done} is saved in {path}. To go on, run the same command with {flags}.")
