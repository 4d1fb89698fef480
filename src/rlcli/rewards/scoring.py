"""Score groups with the user's rewards. A failure is traced to its row, and never becomes a score."""

import asyncio
import itertools
import logging
import math
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers import TrainerState

from rlcli.config.code_paths import is_model_path
from rlcli.config.specs import RewardsSpec
from rlcli.rewards.function import Answer, Call, Reward, RewardFunction
from rlcli.rewards.named import weighted_total
from rlcli.system.errors import RunError, UserError
from rlcli.system.event_loop import EventLoop
from rlcli.types import Episode, Group, Message
from rlcli.workers.host import CallFailed
from rlcli.workers.worker import IMPORT_SECONDS, CallTimedOut, Session, TrainersProcess, Worker, WorkerProcess

log = logging.getLogger(__name__)

STANDARD_ARGUMENTS = (
    *("prompts", "completions", "completion_ids", "group_id"),
    *("trainer_state", "log_metric", "log_extra"),
)
WARN_AT_FAILURES = {1, 10, 100, 1_000, 10_000}
SERVICE_ADVICE = "A service that it calls has failed. Check its address, key and rate limit, and have the reward retry."
_FAILURE_OF_A_SERVICE = re.compile(
    r"^[\w.]*(HTTP|URL|API|Connect|RateLimit|Authentication|ReadTimeout|ClientResponse)\w*(:|$)"
    r"|(?i:too many requests|rate.limit|(status|http|error)( code)?:? (40[13]|429|50[0234])\b)",
    re.MULTILINE,
)

Answers = dict[int, Answer]  # One for each group, by the `id` of its object.


def make_call(reward: Reward, groups: Sequence[Group], total_steps: int) -> Call:
    """The arguments that a reward asks for, by TRL's convention: lists with an entry for each episode."""
    episodes = [episode for group in groups for episode in group.episodes]
    tasks = [group.task for group in groups for _ in group.episodes]
    prompts = [group.prompt_of(episode) for group in groups for episode in group.episodes]
    state = TrainerState(global_step=groups[0].steps_done, max_steps=total_steps)
    arguments: dict[str, Any] = {
        "group_id": [group.number for group in groups for _ in group.episodes],  # A column of this name wins.
        **{name: [task.columns[name] for task in tasks] for name in tasks[0].columns},
        "prompts": prompts,
        "completions": list(map(partial(_completion, reward), prompts, episodes)),
        "completion_ids": list(map(_completion_ids, episodes)) if reward.asks_for("completion_ids") else None,
        "trainer_state": SimpleNamespace(**vars(state)),  # To unpickle the class itself, a worker would need torch.
    }
    asked = {name: value for name, value in arguments.items() if reward.asks_for(name)}
    return Call(reward, asked, [task.origin for task in tasks], seed=groups[0].seed + reward.index)


def _completion(reward: Reward, prompt: str | list[Message], episode: Episode) -> str | list[Message]:
    if reward.takes_text or isinstance(prompt, str):
        return episode.text
    return episode.messages or [{"role": "assistant", "content": episode.text}]


def _completion_ids(episode: Episode) -> list[int]:
    ids: list[int] = []
    for sequence in episode.sequences:
        ids += sequence.ids
    return ids


class RewardWorker(Worker):
    """A worker with a session for each reward. In a trial it loads no model's weights, and hides what is printed."""

    def __init__(self, spec: RewardsSpec, loop: EventLoop, is_trial: bool) -> None:
        super().__init__(partial(WorkerProcess, is_trial) if spec.workers else partial(TrainersProcess, loop, is_trial))
        self.turn = asyncio.Lock()
        self._spec = spec
        indices = range(len(spec.functions))
        self._sessions = [Session(self, partial(RewardFunction, spec, index, not is_trial)) for index in indices]

    async def load(self, index: int) -> Reward:
        entry, session = self._spec.functions[index], self._sessions[index]
        place = f"`{entry.key}`: cannot load `{entry.path}`"
        if self._spec.workers and entry.path.startswith("__main__"):
            raise UserError(f"{place} in a worker process. Move it to a file, or set `rewards.workers: 0`.")
        may_download = is_model_path(entry.path, entry.search)
        try:
            await session.open(timeout=None if may_download else IMPORT_SECONDS)
            reward: Reward = await session.call("describe")
        except CallFailed as failure:
            raise UserError(f"{place}. {failure}") from None
        return reward

    async def source(self, index: int) -> str:
        source: str = await self._sessions[index].call("source")
        return source

    async def answer(self, call: Call, timeout: float) -> Answer | CallFailed:
        answer: Answer | CallFailed = await self._request(call.reward.index, "score", call, timeout)
        return answer

    async def answer_each(self, calls: list[Call], timeout: float) -> list[Answer] | CallFailed:
        answers: list[Answer] | CallFailed = await self._request(calls[0].reward.index, "score_each", calls, timeout)
        return answers

    async def _request(self, index: int, method: str, argument: object, timeout: float) -> Any:
        if not self._sessions[index].is_open:
            await self.load(index)
        try:
            return await self._sessions[index].call(method, argument, timeout)
        except UserError as error:
            raise UserError(f"`{self._spec.functions[index].key}`: {error}") from None
        except CallFailed as failure:
            return failure


class Scorer:
    """Each worker has a share of the step's groups, which a reward gets in one call once all have been played.

    A reward that treats each group alone need not wait for that, and gets them as they end.
    """

    def __init__(
        self, spec: RewardsSpec, rewards: Sequence[Reward], loop: EventLoop, groups_per_step: int, total_steps: int
    ) -> None:
        count = min(max(1, spec.workers), groups_per_step)
        self._workers = [RewardWorker(spec, loop, is_trial=False) for _ in range(count)]
        # An evaluation keeps to this too, so that no call takes longer than `rewards.timeout` was chosen for.
        self._groups_per_call = math.ceil(groups_per_step / count)
        self.rewards = rewards
        self._spec = spec
        self._total_steps = total_steps
        self._failures: Counter[str] = Counter()

    async def load(self) -> None:
        """The workers are new, so a reward that keeps state has seen no probe."""
        for reward in self.rewards:
            await asyncio.gather(*(worker.load(reward.index) for worker in self._workers))

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._workers))

    def calls(self, groups: Sequence[Group]) -> Iterator[slice]:
        """The shares of these groups."""
        starts = [
            index for index, group in enumerate(groups) if index == 0 or group.number % self._groups_per_call == 0
        ]
        return itertools.starmap(slice, itertools.pairwise([*starts, len(groups)]))

    async def score(self, groups: Sequence[Group], playing: Sequence[asyncio.Task[None]]) -> None:
        """Fill in the rewards of one share's groups, each of which one of these tasks is playing.

        A worker takes its shares in the order in which they were announced here, so that a reward which keeps state
        sees the same order in every run.
        """
        worker = self._workers[groups[0].number // self._groups_per_call % len(self._workers)]
        async with worker.turn:
            early, seconds = await self._score_early(worker, groups, playing)
            await asyncio.gather(*playing)
            started = time.perf_counter()
            for reward in self.rewards:
                await self._score_with(worker, reward, groups, early.get(reward.index))
        for group in groups:
            for episode in group.episodes:
                # A checkpoint may have an environment's rewards here too, which `NamedRewards` adds again.
                episode.rewards = {reward.name: episode.rewards[reward.name] for reward in self.rewards}
                episode.total_reward = weighted_total(episode, group.task.weights_or(self._spec.weights))
            group.seconds["time/rewards"] = seconds + time.perf_counter() - started
            group.is_scored = True

    async def _score_early(
        self, worker: RewardWorker, groups: Sequence[Group], playing: Sequence[asyncio.Task[None]]
    ) -> tuple[dict[int, Answers], float]:
        """The answers of the rewards that treat each group alone, by the reward's index, and the seconds they took.

        Whenever the worker is free, it gets all groups that have ended meanwhile. Which those are depends on timing,
        so a failure here decides nothing: that reward is left out, and then gets the whole share like any other.
        """
        early: dict[int, Answers] = {reward.index: {} for reward in self.rewards if _treats_alone(reward, groups)}
        seconds = 0.0
        async for ended in _as_they_end(groups, playing):
            if len(ended) == len(groups):  # There is nothing to get ahead of.
                return {}, seconds
            started = time.perf_counter()
            for reward in self.rewards:
                if reward.index in early and (listing := _to_score(reward, ended)):
                    answers = await self._ask(worker, reward, listing)
                    if isinstance(answers, CallFailed):
                        del early[reward.index]
                    else:
                        early[reward.index].update(answers)
            seconds += time.perf_counter() - started
        return early, seconds

    async def _score_with(
        self, worker: RewardWorker, reward: Reward, groups: Sequence[Group], early: Answers | None
    ) -> None:
        for episode in (episode for group in groups if not group.is_scored for episode in group.episodes):
            episode.rewards[reward.name] = None  # For the datasets that do not list it.
            if reward.takes_environments:
                episode.rewards[reward.name] = (episode.own_rewards or {}).get(reward.name)
        listing = _to_score(reward, groups)
        if early:
            _record(early, reward, listing)
        elif listing:
            await self._apply(worker, reward, listing)

    async def _ask(self, worker: RewardWorker, reward: Reward, groups: Sequence[Group]) -> Answers | CallFailed:
        if reward.per_group:
            calls = [make_call(reward, [group], self._total_steps) for group in groups]
            answers = await worker.answer_each(calls, self._spec.timeout)
        else:
            call = make_call(reward, groups, self._total_steps)
            if reward.is_built_in:  # Its seed must not depend on which group happens to come first.
                call = replace(call, seed=self._spec.seed + reward.index)
            answer = await worker.answer(call, self._spec.timeout)
            answers = answer if isinstance(answer, CallFailed) else list(_by_group(answer, reward, groups))
        return answers if isinstance(answers, CallFailed) else dict(zip(map(id, groups), answers, strict=True))

    async def _apply(self, worker: RewardWorker, reward: Reward, groups: Sequence[Group]) -> bool:
        """Returns whether the reward worked."""
        answer = await self._ask(worker, reward, groups)
        if not isinstance(answer, CallFailed):
            _record(answer, reward, groups)
            return True
        if len(groups) == 1:
            self._give_up(reward, groups[0], answer)
            return False
        # Calling it group by group finds the row at fault, and saves the scores of the others.
        outcomes = [await self._apply(worker, reward, [group]) for group in groups]
        if all(outcomes):
            self._warn(f"The reward `{reward.name}` failed, but then worked group by group", _explained(answer))
        return all(outcomes)

    def _give_up(self, reward: Reward, group: Group, failure: CallFailed) -> None:
        origin = group.task.origin
        if self._spec.on_error == "fail":
            raise RunError(
                f"The reward `{reward.name}` failed on {origin}.\n{_explained(failure)}\n"
                "Fix it, or set `rewards.on_error: skip` to go on without such scores."
            )
        self._warn(f"The reward `{reward.name}` failed and was skipped", f"On {origin}: {_explained(failure)}")
        _record({id(group): Answer([None] * len(group.episodes))}, reward, [group])

    def _warn(self, event: str, details: str) -> None:
        self._failures[event] += 1
        if (count := self._failures[event]) in WARN_AT_FAILURES:
            log.warning(f"{event}{f' (the {count}th time)' if count > 1 else ''}.\n{details}")


def _treats_alone(reward: Reward, groups: Sequence[Group]) -> bool:
    """A column named `group_id` may have the judge compare the completions of several prompts."""
    may_join_groups = any("group_id" in group.task.columns for group in groups)
    return reward.per_group or (reward.is_built_in and not may_join_groups)


async def _as_they_end(groups: Sequence[Group], playing: Sequence[asyncio.Task[None]]) -> AsyncIterator[list[Group]]:
    """Each time, all groups that have ended since the last."""
    places = {task: place for place, task in enumerate(playing)}
    done: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
    for task in playing:
        task.add_done_callback(done.put_nowait)
    while places:
        tasks = [await done.get()]
        tasks += [done.get_nowait() for _ in range(done.qsize())]
        await asyncio.gather(*tasks)  # This raises if one has failed.
        yield [groups[place] for place in sorted(map(places.pop, tasks))]


def _to_score(reward: Reward, groups: Sequence[Group]) -> list[Group]:
    if reward.takes_environments:
        return []
    listing = [group for group in groups if not group.is_scored and group.task.is_scored_by(reward.index)]
    return [group for group in listing if not all(episode.error for episode in group.episodes)]


def _by_group(answer: Answer, reward: Reward, groups: Sequence[Group]) -> Iterator[Answer]:
    """A built-in reward logs a value for each completion. What another logs counts for all groups of the call."""
    for start, end in itertools.pairwise(itertools.accumulate((len(group.episodes) for group in groups), initial=0)):
        observations = answer.observations
        if reward.is_built_in:
            observations = {name: values[start:end] for name, values in observations.items()}
        extra = {column: values[start:end] for column, values in answer.extra.items()}
        yield Answer(answer.scores[start:end], observations, extra)


def _record(answers: Answers, reward: Reward, groups: Sequence[Group]) -> None:
    for group in groups:
        answer = answers[id(group)]
        for number, episode in enumerate(group.episodes):
            # A reward may rely on whole groups, so it has seen the episodes that failed too.
            episode.rewards[reward.name] = None if episode.error else answer.scores[number]
            episode.extra |= {column: values[number] for column, values in answer.extra.items()}
        for name, values in answer.observations.items():
            group.observations.setdefault(name, []).extend(values)


def _explained(failure: CallFailed) -> str:
    if isinstance(failure, CallTimedOut):
        return f"{failure} If it is only slow, raise `rewards.timeout` or `rewards.workers`."
    if blames_a_service(failure):
        return f"{failure}\n{SERVICE_ADVICE}"
    if mistakes_list_for_text(failure):
        return f'{failure}\nWith chat prompts a completion is a list of messages: its text is `c[0]["content"]`.'
    return str(failure)


def blames_a_service(failure: CallFailed) -> bool:
    exception = "\n".join(line for line in str(failure).splitlines() if not line.startswith(" "))
    return bool(_FAILURE_OF_A_SERVICE.search(exception))


def mistakes_list_for_text(failure: CallFailed) -> bool:
    last_line = str(failure).rpartition("\n")[2]
    return last_line.startswith(("AttributeError", "TypeError")) and "list" in last_line
