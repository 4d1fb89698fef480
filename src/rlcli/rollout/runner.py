"""Play and score groups on the event loop, while the main thread waits for them or trains."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import TypeVar

from rlcli.data.renderer import Renderer
from rlcli.data.task_set import TaskSet
from rlcli.rewards.named import NamedRewards
from rlcli.rewards.scoring import Scorer
from rlcli.rollout.failures import FailureWatch
from rlcli.rollout.play import Play
from rlcli.sampling.protocol import Request, Sampler
from rlcli.system.event_loop import EventLoop
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Batch, Episode, Group, ModelInput

T = TypeVar("T")


class GroupRunner:
    def __init__(
        self,
        loop: EventLoop,
        renderer: Renderer,
        sampler: Sampler,
        plays: Mapping[str, Play],
        scorer: Scorer,
        named_rewards: NamedRewards,
        max_hosted: int,
    ) -> None:
        """`plays` are by a task's `player`. The episodes of those tasks are hosted: each takes a process."""
        self.loop = loop
        self.named_rewards = named_rewards
        self.failures = FailureWatch()
        self._renderer = renderer
        self._sampler = sampler
        self._plays = plays
        self._scorer = scorer
        self._max_hosted = max_hosted
        self._processes = asyncio.Semaphore(max_hosted)
        self._unfinished: Counter[bool] = Counter()  # Episodes, by whether they are hosted.

    def start(self, groups: Sequence[Group], size: int) -> list[Future[Group]]:
        """A future for each group. Those from a checkpoint may have their episodes already, or their rewards too."""
        prompts = self._renderer.render_all([group.task for group in groups])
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
        batch = Batch([self.loop.wait_for(future) for future in self.start(groups, size)], labels=tasks.labels)
        self.failures.check_evaluation(groups)
        self.named_rewards.join(groups)
        self.named_rewards.warn_of_missing_names(groups)
        batch.metrics |= slowest(groups)
        return batch

    def fits(self, group: Group, size: int) -> bool:
        """Whether this run could have made the episodes that a checkpoint holds."""
        prompt, names = self._renderer.render(group.task), [reward.name for reward in self._scorer.rewards]
        first = group.episodes[0]
        # What an environment would write is not known. The checkpoint has compared the row instead.
        has_same_prompt = bool(group.task.player) or first.turns[0].context == prompt
        stored_names = list(first.rewards)[: len(names)] if self.named_rewards.known else list(first.rewards)
        return len(group.episodes) == size and has_same_prompt and (not group.is_scored or stored_names == names)

    async def _start(
        self, groups: Sequence[Group], prompts: Sequence[ModelInput], size: int
    ) -> tuple[Future[None], list[Future[Group]]]:
        # All episodes are counted before any begins, or the built-in sampler would serve the first ones alone.
        self._unfinished.update(bool(group.task.player) for group in groups if not group.episodes for _ in range(size))
        self._tell_sampler()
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
            group.episodes = await asyncio.gather(*(self._play_episode(group, request) for request in requests))
            group.seconds["time/sampling"] = time.perf_counter() - started

    async def _play_episode(self, group: Group, request: Request) -> Episode:
        is_hosted = bool(group.task.player)
        try:
            async with self._processes if is_hosted else nullcontext():
                return await self._plays[group.task.player](group, request, self._sampler.generate)
        finally:
            self._unfinished[is_hosted] -= 1
            self._tell_sampler()

    def _tell_sampler(self) -> None:
        """Episodes get processes in their order, so which of them run together does not depend on timing."""
        self._sampler.expect(self._unfinished[False] + min(self._unfinished[True], self._max_hosted))


async def _after(work: Awaitable[object], result: T) -> T:
    await work
    return result


def slowest(groups: Sequence[Group]) -> dict[str, float]:
    """The seconds that each stage took, for groups that ran side by side."""
    return {name: max(group.seconds.get(name, 0.0) for group in groups) for name in ("time/sampling", "time/rewards")}
