"""The batches of a run. The prompts form one endless stream, epoch after epoch, and are trained on in that order.

position                     end of the queue
v                            v
| this step | async_steps... |        A step takes at least `prompts_per_step` prompts from the front, so none
                                      waits longer than `async_steps`, and nothing sampled is ever too stale.
"""

import logging
import time
from collections import Counter, defaultdict
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlcli.config.schedule import Schedule
from rlcli.config.schema import Config
from rlcli.data.prompts import PromptSet
from rlcli.rollout.credit import assign_credit, has_signal, influence_metrics
from rlcli.rollout.episodes import Episodes
from rlcli.rollout.jobs import Job
from rlcli.system.errors import RunError
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Batch, Group, Metrics, Prompt

log = logging.getLogger(__name__)

# Active sampling gives up on a step after this many times its prompts, or this many, whichever is more.
MOST_REFILLS, FEWEST_TRIES = 32, 256
KINDS = ("all_wrong", "all_right", "other")


class RolloutLoader:
    def __init__(self, prompts: PromptSet, episodes: Episodes, config: Config, plan: Schedule) -> None:
        self.position = 0  # Prompts that finished steps have used.
        self._prompts = prompts
        self._episodes = episodes
        self._config = config
        self._plan = plan
        self._jobs: list[Job] = []

    def sync(self, version: int) -> None:
        """Give the sampler the current weights."""
        if not self._config.rollout.inflight_updates:
            for job in self._jobs:
                job.wait_until_sampled()
        self._episodes.sampler.sync(version)

    def next_batch(self, steps_done: int) -> Batch:
        """The batch stays in the queue until `consume`, so a run that stops before then comes back to it."""
        size, settings = self._plan.prompts_per_step, self._config.rollout
        started = time.perf_counter()
        self.sync(steps_done)
        synced = time.perf_counter()

        ahead = size * min(settings.async_steps, max(0, self._plan.steps - steps_done - 1))
        limit = self.position + (max(MOST_REFILLS * size, FEWEST_TRIES) if settings.active_sampling else size)
        batch, end = Batch([]), self.position
        while len(batch.groups) < size and end < limit:
            start, end = end, min(limit, end + size - len(batch.groups))
            self._admit(end + ahead, steps_done)
            for group in self._groups_at(range(start, end), steps_done):
                is_kept = not settings.drops_groups or has_signal(group, self._config)
                (batch.groups if is_kept else batch.dropped).append(group)
        if settings.active_sampling and len(batch.groups) < size:
            self._report_shortfall(batch)

        assign_credit(batch, self._config)
        batch.metrics = self._metrics(batch, steps_done) | influence_metrics(batch, self._config)
        batch.metrics |= {"time/sync": synced - started, "time/waiting": time.perf_counter() - started}
        return batch

    def consume(self, batch: Batch) -> None:
        self.position += len(batch.sampled)
        self._jobs = [job for job in self._jobs if job.places.stop > self.position]

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "jobs": [job.state_dict() for job in self._jobs]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self._jobs = state["position"], []
        for stored in state["jobs"]:
            self._jobs.append(self._job(range(*stored["places"])))
            self._jobs[-1].load_state_dict(stored)

    def _admit(self, end: int, steps_done: int) -> None:
        size = self._plan.prompts_per_step
        for start in range(self._jobs[-1].places.stop if self._jobs else self.position, end, size):
            self._jobs.append(self._job(range(start, min(start + size, end))))
        concurrently = self._episodes.sampler.concurrently if self._config.rollout.async_steps else None
        for job in self._jobs:
            if job.places.start < end:
                job.start(steps_done, concurrently)

    def _job(self, places: range) -> Job:
        seeds = [derive_seed(self._config.seed, Purpose.TRAINING, place) for place in places]
        return Job(places, list(map(self._prompt_at, places)), seeds, self._config.trl.num_generations, self._episodes)

    def _prompt_at(self, place: int) -> Prompt:
        epoch, index = divmod(place, len(self._prompts))
        if self._config.shuffle_merged_datasets:
            index = _shuffled(len(self._prompts), derive_seed(self._config.seed, Purpose.ORDER, epoch))[index]
        return self._prompts[index]

    def _groups_at(self, places: range, steps_done: int) -> list[Group]:
        ours = ((job, place - job.places.start) for job in self._jobs for place in job.places if place in places)
        return [job.result(steps_done).groups[index] for job, index in ours]

    def _metrics(self, batch: Batch, steps_done: int) -> Metrics:
        end = self.position + len(batch.sampled)
        measured: dict[str, list[float]] = defaultdict(list)
        for job in self._jobs:
            for name, value in job.batch.metrics.items() if job.batch and job.places.start < end else []:
                measured[name] += [] if value is None else [value]
        metrics: Metrics = {n: sum(v) if n.startswith("time/") else fmean(v) for n, v in measured.items() if v}
        metrics |= self._episodes.sampler.metrics | {"epoch": end / len(self._prompts)}
        if self._config.rollout.async_steps:
            metrics["policy_lag"] = fmean(steps_done - r.policy_version for g in batch.sampled for r in g.rollouts)
        if self._config.rollout.drops_groups:
            counts = Counter(map(self._kind, batch.dropped))
            metrics |= {f"filtered/{kind}": counts[kind] for kind in KINDS}
        return metrics

    def _kind(self, group: Group) -> str:
        weighted = (zip(r.rewards.values(), self._config.trl.weights, strict=True) for r in group.rollouts)
        scores = [score for pairs in weighted for score, weight in pairs if weight > 0 and score is not None]
        if scores and max(scores) <= 0:
            return "all_wrong"
        return "all_right" if scores and min(scores) >= 1 else "other"

    def _report_shortfall(self, batch: Batch) -> None:
        counts = Counter(map(self._kind, batch.dropped))
        message = (
            f"Only {len(batch.groups)} of {len(batch.sampled)} groups in a row had a signal ({counts['all_wrong']} "
            f"were all wrong, and {counts['all_right']} all right). Use easier or harder prompts, raise "
            "`trl.num_generations`, or check the rewards with `rlcli validate`."
        )
        if not batch.groups:
            self._jobs = []  # A resumed run, with its cause mended, must not meet the same scores again.
            raise RunError(message)
        log.warning(message)


@lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(rows)
