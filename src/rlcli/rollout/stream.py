"""The groups of a run. Its tasks form one endless stream, epoch after epoch, and are trained on in that order.

position                     end of the queue
v                            v
| this step | async_steps... |

A group starts when it is admitted to the queue. A step takes at least `prompts_per_step` groups from the front, so no
group waits for longer than `async_steps`, and nothing that was sampled is ever too far off-policy to be trained on.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rlcli.config.specs import CreditSpec, Schedule, StreamSpec
from rlcli.data.renderer import Renderer
from rlcli.data.tasks import TaskSet
from rlcli.rewards.scoring import Scorer
from rlcli.rewards.tricks import trick_metrics
from rlcli.rollout.credit import has_signal
from rlcli.rollout.play import Play
from rlcli.sampling.protocol import Request, Sampler
from rlcli.storage.stored_groups import group_record, restore_group
from rlcli.system.errors import RunError
from rlcli.system.event_loop import EventLoop
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Batch, Episode, Group, Metrics, ModelInput

log = logging.getLogger(__name__)

T = TypeVar("T")

# Active sampling gives up on a step after this many times its prompts, or this many, whichever is more.
MOST_REFILLS, FEWEST_TRIES = 32, 256


@dataclass
class Stream:
    tasks: TaskSet
    held_out: TaskSet | None
    runner: "GroupRunner"
    spec: StreamSpec
    credit: CreditSpec
    schedule: Schedule
    _position: int = 0  # The tasks that finished steps have used.
    _queue: list[Group] = field(default_factory=list)
    _futures: list[Future[Group]] = field(default_factory=list)  # One for each group of the queue that has started.

    def next_batch(self, steps_done: int) -> Batch:
        """Its groups stay in the queue until `consume`, so a run that stops before then comes back to them."""
        size, spec = self.schedule.prompts_per_step, self.spec
        later_steps = max(0, self.schedule.steps - steps_done - 1)
        ahead = size * min(spec.async_steps, later_steps)
        limit = max(MOST_REFILLS * size, FEWEST_TRIES) if spec.active_sampling else size

        batch, taken = Batch([]), 0
        seconds: Counter[str] = Counter()
        # This goes round once, unless active sampling replaces the groups that have no signal.
        while len(batch.groups) < size and taken < limit:
            start = taken
            taken = min(limit, start + size - len(batch.groups))
            self._admit(taken + ahead, steps_done)  # Sampling and scoring begin here, in `GroupRunner.start`.
            groups = [self.runner.loop.wait_for(future) for future in self._futures[start:taken]]
            seconds.update(slowest(groups))
            for group in groups:
                if spec.drops_groups and not has_signal(group, self.credit):
                    batch.dropped.append(group)
                else:
                    batch.groups.append(group)
        if spec.active_sampling and len(batch.groups) < size:
            self._report_shortfall(batch)
        batch.metrics = dict(seconds) | self._metrics(batch, steps_done)
        return batch

    def consume(self, batch: Batch) -> None:
        count = len(batch.sampled)
        self._position += count
        del self._queue[:count], self._futures[:count]

    def held_out_batch(self, steps_done: int) -> Batch:
        assert self.held_out
        batch = self.runner.evaluate(self.held_out, self.spec.evaluation_group_size, self.spec.seed, steps_done)
        if self.held_out.is_trained_on:
            batch.metrics["trained_on"] = 1
        return batch

    def state(self, steps_done: int) -> dict[str, Any]:
        """As of the last finished step. A resumed run admits the later groups again, and so repeats them exactly."""

        async def records() -> list[dict[str, Any]]:
            return [group_record(group) for group in self._queue if group.steps_done < steps_done]

        # On the event loop, no group can change while it is written out.
        return {"position": self._position, "groups": self.runner.loop.run(records())}

    def restore(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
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

    def _group_at(self, place: int) -> Group:
        epoch, index = divmod(place, len(self.tasks))
        if self.spec.shuffles:
            index = int(_shuffled(len(self.tasks), derive_seed(self.spec.seed, Purpose.ORDER, epoch))[index])
        return Group(self.tasks[index], seed=derive_seed(self.spec.seed, Purpose.TRAINING, place), place=place)

    def _metrics(self, batch: Batch, steps_done: int) -> Metrics:
        metrics: Metrics = {"epoch": (self._position + len(batch.sampled)) / len(self.tasks)}
        metrics |= trick_metrics(batch.sampled)
        if self.spec.async_steps:
            episodes = [episode for group in batch.sampled for episode in group.episodes]
            metrics["policy_lag"] = fmean(steps_done - episode.policy_version for episode in episodes)
        if self.spec.drops_groups:
            counts = Counter(map(self._why_dropped, batch.dropped))
            metrics |= {f"filtered/{kind}": counts[kind] for kind in ("all_wrong", "all_right", "other")}
        return metrics

    def _why_dropped(self, group: Group) -> str:
        scores = [
            score
            for episode in group.episodes
            for score, weight in zip(episode.rewards.values(), self.credit.weights, strict=True)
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


@lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(rows)


class GroupRunner:
    """Plays and scores groups on the event loop, while the main thread waits for them or trains."""

    def __init__(self, loop: EventLoop, renderer: Renderer, sampler: Sampler, play: Play, scorer: Scorer) -> None:
        self.loop = loop
        self._renderer = renderer
        self._sampler = sampler
        self._play = play
        self._scorer = scorer
        self._running_episodes = 0

    def start(self, groups: Sequence[Group], size: int) -> list[Future[Group]]:
        """A future for each group. Those from a checkpoint may have their episodes already, or their rewards too."""
        prompts = [self._renderer.render(group.task) for group in groups]
        played, scored = self.loop.run(self._start(groups, prompts, size))
        if not self._sampler.runs_during_update:  # Then even the groups of later steps are sampled now.
            self.loop.wait_for(played)
        return scored

    def evaluate(self, tasks: TaskSet, size: int, run_seed: int, steps_done: int) -> Batch:
        """Every evaluation uses the same random numbers, so a change in the scores comes from the weights."""
        groups = []
        for place in range(len(tasks)):
            seed = derive_seed(run_seed, Purpose.EVALUATION, place)
            groups.append(Group(tasks[place], seed=seed, place=place, number=place, steps_done=steps_done))
        batch = Batch([self.loop.wait_for(future) for future in self.start(groups, size)])
        batch.metrics |= slowest(groups)
        return batch

    def fits(self, group: Group, size: int) -> bool:
        """Whether this run could have made the episodes that a checkpoint holds."""
        prompt, names = self._renderer.render(group.task), [reward.name for reward in self._scorer.rewards]
        first = group.episodes[0]
        return len(group.episodes) == size and first.turns[0].context == prompt and list(first.rewards) in ([], names)

    async def _start(
        self, groups: Sequence[Group], prompts: Sequence[ModelInput], size: int
    ) -> tuple[Future[None], list[Future[Group]]]:
        # All episodes are counted before any begins, or the built-in sampler would serve the first ones alone.
        self._count_episodes(size * sum(not group.episodes for group in groups))
        playing = [asyncio.create_task(self._play_group(*pair, size)) for pair in zip(groups, prompts, strict=True)]
        scored: list[Future[Group]] = []
        for call in self._scorer.calls(groups):
            scoring = asyncio.create_task(self._scorer.score(groups[call], playing[call]))
            scored += [self.loop.submit(_after(scoring, group)) for group in groups[call]]
        return self.loop.submit(_after(asyncio.gather(*playing), None)), scored

    async def _play_group(self, group: Group, prompt: ModelInput, size: int) -> None:
        if not group.episodes:
            started = time.perf_counter()
            requests = [
                Request(prompt, group.seed, number, group=group.place, shared_by=size) for number in range(size)
            ]
            group.episodes = await asyncio.gather(*map(self._play_episode, requests))
            group.seconds["time/sampling"] = time.perf_counter() - started

    async def _play_episode(self, request: Request) -> Episode:
        try:
            return await self._play(request, self._sampler.generate)
        finally:
            self._count_episodes(-1)

    def _count_episodes(self, change: int) -> None:
        self._running_episodes += change
        self._sampler.expect(self._running_episodes)


async def _after(work: Awaitable[object], result: T) -> T:
    await work
    return result


def slowest(groups: Sequence[Group]) -> dict[str, float]:
    """The seconds that each stage took, for groups that ran side by side."""
    return {name: max(group.seconds.get(name, 0.0) for group in groups) for name in ("time/sampling", "time/rewards")}
