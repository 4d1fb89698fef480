"""Play and score groups on the event loop, while the main thread waits for them or trains."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from rlcli.data.renderer import Renderer
from rlcli.data.task_set import TaskSet
from rlcli.rewards.scoring import Scorer
from rlcli.rollout.play import Play
from rlcli.sampling.protocol import Request, Sampler
from rlcli.system.event_loop import EventLoop
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Batch, Episode, Group, ModelInput

T = TypeVar("T")


class GroupRunner:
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
        batch = Batch([self.loop.wait_for(future) for future in self.start(groups, size)], labels=tasks.labels)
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
