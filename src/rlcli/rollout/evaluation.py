"""An evaluation: the rewards on held-out prompts, and the held-out loss or the distance from a teacher."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rlcli.config.specs import StreamSpec
from rlcli.data.example_set import ExampleSet
from rlcli.data.task_set import TaskSet
from rlcli.rollout.runner import GroupRunner
from rlcli.rollout.teacher import Teacher
from rlcli.sampling.protocol import Sampler
from rlcli.types import Batch, Continuation, Episode, Metrics, ScoresTokens


@dataclass
class Evaluator:
    tasks: TaskSet
    spec: StreamSpec
    sampler: Sampler
    runner: GroupRunner
    policy: ScoresTokens
    has_rewards: bool
    teacher: Teacher | None = None
    examples: ExampleSet | None = None  # The held-out rows that have a response.
    _latest: tuple[int, Batch] | None = None

    def of_rl(self, steps_done: int, version: int | None = None) -> Batch:
        """`version` is that of the weights, if it is not the number of steps."""
        batch = self._played(steps_done if version is None else version, steps_done)
        if self.teacher:
            self.sampler.make_room()
            self.teacher.score(batch)
            batch.metrics["teacher/kl"] = self._teacher_kl(batch.episodes, self.teacher.temperature)
        return batch

    def of_warm_start(self, version: int) -> Batch:
        batch = Batch([], metrics={"groups": len(self.tasks)} | self._flags())
        if self.has_rewards:
            batch = self._played(version, steps_done=0)
        if self.examples:
            self.sampler.make_room()
            episodes = [self.examples[index].episodes[0] for index in range(len(self.examples))]
            batch.metrics["loss"] = -float(self._logprobs(episodes, temperature=1.0).mean())
        return batch

    def _played(self, version: int, steps_done: int) -> Batch:
        """The end of the warm start is the start of RL, so those two evaluations share their episodes."""
        if not self._latest or self._latest[0] != version:
            self.sampler.sync(version)
            played = self.runner.evaluate(self.tasks, self.spec.evaluation_group_size, self.spec.seed, steps_done)
            self._latest = version, played
        _, played = self._latest
        return replace(played, metrics=played.metrics | self._flags(), shares=self.tasks.shares)

    def _flags(self) -> Metrics:
        return {"trained_on": 1} if self.tasks.is_trained_on else {}

    def _teacher_kl(self, episodes: list[Episode], temperature: float) -> float:
        theirs = np.concatenate([values for episode in episodes for values in episode.teacher_logprobs or []])
        return float(np.nanmean(self._logprobs(episodes, temperature) - theirs[_is_sampled(episodes)]))

    def _logprobs(self, episodes: list[Episode], temperature: float) -> NDArray[np.float64]:
        """The policy's, of the tokens that are the model's own."""
        sequences = [sequence for episode in episodes for sequence in episode.sequences]
        scores = self.policy.logprobs([Continuation(one.prompt, one.ids) for one in sequences], temperature)
        return np.concatenate(scores, dtype=np.float64)[_is_sampled(episodes)]


def _is_sampled(episodes: list[Episode]) -> NDArray[np.bool_]:
    return np.concatenate([sequence.loss_mask for episode in episodes for sequence in episode.sequences]).astype(bool)
