"""The groups of a run. Its tasks form one endless stream, epoch after epoch, and are trained on in that order.

position                     end of the queue
v                            v
| this step | async_steps... |

A group starts when it is admitted to the queue. A step takes at least `prompts_per_step` groups from the front, so no
group waits for longer than `async_steps`, and nothing that was sampled is ever too far off-policy to be trained on.
"""

import logging
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rlcli.config.specs import CreditSpec, Schedule, StreamSpec
from rlcli.data.order import Order
from rlcli.data.task_set import TaskSet
from rlcli.rewards.tricks import trick_metrics
from rlcli.rollout.credit import has_signal
from rlcli.rollout.failures import have_all_failed
from rlcli.rollout.runner import GroupRunner, slowest
from rlcli.storage.stored_groups import group_record, restore_group
from rlcli.system.errors import RunError
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Batch, Group, Metrics

log = logging.getLogger(__name__)

# Active sampling gives up on a step after this many times its prompts, or this many, whichever is more.
MOST_REFILLS, FEWEST_TRIES = 32, 256


@dataclass
class Stream:
    tasks: TaskSet
    runner: GroupRunner
    spec: StreamSpec
    credit: CreditSpec
    schedule: Schedule
    _position: int = 0  # The tasks that finished steps have used.
    _queue: list[Group] = field(default_factory=list)
    _futures: list[Future[Group]] = field(default_factory=list)  # One for each group of the queue that has started.

    def __post_init__(self) -> None:
        self._order = Order(self.tasks, self.spec.seed, self.spec.shuffles)

    def next_batch(self, steps_done: int) -> Batch:
        """Its groups stay in the queue until `consume`, so a run that stops before then comes back to them."""
        size, spec = self.schedule.prompts_per_step, self.spec
        later_steps = max(0, self.schedule.steps - steps_done - 1)
        ahead = size * min(spec.async_steps, later_steps)
        limit = max(MOST_REFILLS * size, FEWEST_TRIES) if spec.active_sampling else size

        batch, taken = Batch([], labels=self.tasks.labels), 0
        seconds: Counter[str] = Counter()
        # This goes round once, unless active sampling replaces the groups that have no signal, or all have failed.
        while len(batch.groups) < size and taken < limit:
            start = taken
            taken = min(limit, start + size - len(batch.groups))
            self._admit(taken + ahead, steps_done)  # Sampling and scoring begin here, in `GroupRunner.start`.
            groups = [self.runner.loop.wait_for(future) for future in self._futures[start:taken]]
            seconds.update(slowest(groups))
            self._check_failures(groups)
            self.runner.named_rewards.join([*batch.sampled, *groups])
            if have_all_failed(groups):
                batch.dropped += groups
                limit += len(groups)
                continue
            for group in groups:
                if spec.drops_groups and not has_signal(group, self.credit):
                    batch.dropped.append(group)
                else:
                    batch.groups.append(group)
        self.runner.named_rewards.warn_of_missing_names(batch.sampled)
        if spec.active_sampling and len(batch.groups) < size:
            self._report_shortfall(batch)
        batch.metrics = dict(seconds) | self._metrics(batch, steps_done)
        return batch

    def consume(self, batch: Batch) -> None:
        count = len(batch.sampled)
        self._position += count
        del self._queue[:count], self._futures[:count]

    def state(self, steps_done: int) -> dict[str, Any]:
        """As of the last finished step. A resumed run admits the later groups again, and so repeats them exactly."""

        async def records() -> list[dict[str, Any]]:
            return [group_record(group) for group in self._queue if group.steps_done < steps_done]

        # On the event loop, no group can change while it is written out.
        state = {"position": self._position, "groups": self.runner.loop.run(records())}
        if names := self.runner.named_rewards.known:
            state["reward_names"] = dict(names)
        return state

    def restore(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
        self.runner.named_rewards.learn(state.get("reward_names", {}))
        for place, record in enumerate(state["groups"], self._position):
            self._queue.append(restore_group(self._group_at(place), record))
        if not all(self.runner.fits(group, self.spec.group_size) for group in self._queue if group.episodes):
            log.info("The stored rollouts no longer fit the data or the settings, so their prompts are sampled anew.")
            self._queue = []

    def _admit(self, count: int, steps_done: int) -> None:
        """Fill the queue up to so many groups, and start them."""
        for number in range(count - len(self._queue)):
            group = self._group_at(self._position + len(self._queue))
            group.number, group.steps_done = number % self.schedule.prompts_per_step, steps_done
            self._queue.append(group)
        self._futures += self.runner.start(self._queue[len(self._futures) :], self.spec.group_size)

    def _check_failures(self, groups: list[Group]) -> None:
        try:
            self.runner.failures.check_round(groups)
        except RunError:
            self._queue, self._futures = [], []  # Once the cause is mended, a resumed run plays these anew.
            raise

    def _group_at(self, place: int) -> Group:
        task = self.tasks[self._order.index_at(place)]
        return Group(task, seed=derive_seed(self.spec.seed, Purpose.TRAINING, place), place=place)

    def _metrics(self, batch: Batch, steps_done: int) -> Metrics:
        metrics: Metrics = {"epoch": (self._position + len(batch.sampled)) / len(self.tasks)}
        metrics |= trick_metrics(batch.sampled)
        if self.spec.async_steps:
            versions = [episode.policy_version for group in batch.sampled for episode in group.episodes]
            metrics["policy_lag"] = fmean(steps_done - version for version in versions if version is not None)
        if self.spec.drops_groups:
            counts = Counter(map(self._why_dropped, batch.dropped))
            metrics |= {f"filtered/{kind}": counts[kind] for kind in ("all_wrong", "all_right", "other")}
        return metrics

    def _why_dropped(self, group: Group) -> str:
        scores = [
            score
            for episode in group.episodes
            for score, weight in zip(episode.rewards.values(), group.task.weights_or(self.credit.weights), strict=True)
            if weight > 0 and score is not None
        ]
        if scores and max(scores) <= 0:
            return "all_wrong"
        return "all_right" if scores and min(scores) >= 1 else "other"

    def _report_shortfall(self, batch: Batch) -> None:
        counts = Counter(map(self._why_dropped, batch.dropped))
        message = (
            f"Only {len(batch.groups)} of {len(batch.sampled)} groups in a row had a signal ({counts['all_wrong']} "
            f"were all wrong, and {counts['all_right']} all right). Use easier or harder prompts, raise "
            "`trl.num_generations`, or check the rewards with `rlcli validate`."
        )
        if not batch.groups:
            self._queue, self._futures = [], []  # Once the cause is mended, a resumed run must not meet these scores.
            raise RunError(message)
        log.warning(message)
