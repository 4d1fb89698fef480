"""The training loop. `train_step` is one step of GRPO or GDPO, from top to bottom.

The sampler, which is vLLM or the model itself, generates text. The stream hands it prompts and has its answers scored.
The learner owns the weights. With several processes only the first runs this file, as `parallel/world.py` explains.
"""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from rlcli.config.specs import CreditSpec, Schedule
from rlcli.reporting.reporter import Reporter
from rlcli.rollout.credit import assign_advantages, influence_metrics, make_minibatches
from rlcli.rollout.stream import Stream
from rlcli.sampling.protocol import Sampler
from rlcli.storage.checkpoints import Checkpoint, Checkpointer
from rlcli.storage.export import Exporter
from rlcli.system import interrupts
from rlcli.system.errors import RunError, UserError
from rlcli.training.learner import Learner

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    schedule: Schedule
    credit: CreditSpec
    sampler: Sampler
    stream: Stream
    learner: Learner
    reporter: Reporter
    checkpointer: Checkpointer
    exporter: Exporter
    steps_done: int = 0
    is_mid_update: bool = False

    def run(self) -> None:
        try:
            while self.steps_done < self.schedule.steps:
                if self.schedule.evaluates_after(self.steps_done):
                    self.evaluate()
                self.train_step()
                if self.schedule.saves_after(self.steps_done):
                    self.save()
        except (interrupts.Interrupted, RunError, UserError):
            self._save_last_finished_step()
            raise
        # The model is saved before the last evaluation, whose failure must not cost it.
        files = self.exporter.save()
        self.evaluate()
        files += self.reporter.finish()
        self.exporter.push_to_hub(files)

    def train_step(self) -> None:
        step, started = self.steps_done + 1, time.perf_counter()

        # 1. Sync. The sampler takes up the current weights. A vLLM server is then checked, so none is stale.
        self.sampler.sync(version=self.steps_done)
        synced = time.perf_counter()

        # 2. Groups. The model attempts each prompt several times, and the rewards score every attempt, or episode.
        batch = self.stream.next_batch(self.steps_done)
        batch.metrics |= self.sampler.metrics()

        # 3. Credit. An episode's advantage says how much better it scored than the others of its group. Episodes
        # then become samples, in which each token has that advantage and its share of the loss.
        assign_advantages(batch.groups, self.credit)
        minibatches = make_minibatches(batch, self.credit, self.steps_done)
        batch.metrics |= influence_metrics(batch, self.credit)  # How much each reward counted, for the logs.
        batch.metrics |= {"time/sync": synced - started, "time/waiting": time.perf_counter() - started}

        self.sampler.make_room()  # A server on our GPUs sleeps through the update.
        with interrupts.deferred():  # Ctrl-C waits, so that the weights, the logs and the counters move together.
            self.is_mid_update = True

            # 4. Update. Tokens with a positive advantage become likelier, and the others less likely.
            # The loss is in training/objective.py.
            learning = self.learner.update(minibatches, step)

            # 5. Report, to the console, the logs and any trackers.
            self.reporter.step(step, batch, learning, seconds=time.perf_counter() - started)

            self.stream.consume(batch)  # Only now does the place in the data move on.
            self.steps_done = step
            self.is_mid_update = False

    def evaluate(self) -> None:
        if self.stream.held_out and not self.reporter.has_evaluated(self.steps_done):
            self.sampler.sync(version=self.steps_done)
            self.reporter.evaluation(self.steps_done, self.stream.held_out_batch(self.steps_done))

    def save(self) -> Path:
        kl_weight = self.learner.objective.beta
        return self.checkpointer.save(self.steps_done, self.stream.state(self.steps_done), kl_weight)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.sampler.make_room()
        self.checkpointer.load_tensors(checkpoint)
        self.learner.resume_with_beta(checkpoint.beta)
        self.stream.restore(checkpoint.stream)
        self.steps_done = checkpoint.step

    def _save_last_finished_step(self) -> None:
        if self.steps_done == 0 or self.is_mid_update:
            return
        try:
            path = self.save()
        except RunError:  # What stopped the run is the error to show.
            log.warning(f"Step {self.steps_done} could not be saved. Is the disk full?")
        else:
            log.info(f"Step {self.steps_done} is saved in {path}. To go on, run the same command with --resume.")
