"""Score a step's groups. A failure is traced to its row, and never becomes a score."""

import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.pool import ThreadPool
from statistics import fmean
from types import SimpleNamespace

from rlcli.config.schedule import Schedule
from rlcli.config.schema import Config
from rlcli.rewards.arguments import make_call, trainer_state
from rlcli.rewards.calls import Answer, Reward
from rlcli.rewards.runners import Runner, make_runner
from rlcli.system.errors import RunError
from rlcli.types import Group, Metrics
from rlcli.workers.calling import CallFailed, CallTimedOut

log = logging.getLogger(__name__)

REPEAT_AT = {1, 10, 100, 1_000, 10_000}

Share = dict[int, Group]  # The groups of one call, by their number in the step.


class Scorer:
    def __init__(self, rewards: Sequence[Reward], runners: Sequence[Runner], config: Config, plan: Schedule) -> None:
        self.names = [reward.name for reward in rewards]
        self._rewards = rewards
        self._runners = runners
        self._skips = config.rewards.on_error == "skip"
        self._total_steps = plan.steps
        # In evaluation too, so that no call takes longer than `rewards.timeout` was chosen for.
        self._groups_per_call = math.ceil(plan.prompts_per_step / len(runners))
        self._failures: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.works_on_any_thread = config.rewards.workers > 0

    def score(self, groups: Sequence[Group], steps_done: int) -> Metrics:
        """Fill in every rollout's rewards. Returns the metrics that the functions logged."""
        state, size = trainer_state(steps_done, self._total_steps), self._groups_per_call
        shares = [dict(enumerate(groups[start : start + size], start)) for start in range(0, len(groups), size)]

        def work(number: int) -> list[Answer]:
            runner, ours = self._runners[number], shares[number :: len(self._runners)]
            return [answer for share in ours for r in self._rewards for answer in self._score(runner, r, share, state)]

        with self._lock:
            if len(self._runners) == 1:  # Without workers, rewards must stay on this thread.
                answers = work(0)
            else:
                with ThreadPool(len(self._runners)) as threads:
                    answers = [answer for some in threads.imap(work, range(len(self._runners))) for answer in some]
        logged: dict[str, list[float]] = defaultdict(list)
        for answer in answers:
            for name, values in answer.metrics.items():
                logged[name] += values
        return {name: fmean(values) for name, values in logged.items()}

    def _score(self, runner: Runner, reward: Reward, share: Share, state: SimpleNamespace) -> list[Answer]:
        rollouts = [rollout for group in share.values() for rollout in group.rollouts]
        try:
            answer: Answer | CallFailed = runner.call(make_call(reward, share, state))
        except CallFailed as failure:
            answer = failure  # Handled out here, or it would turn up in the traceback of the next one.
        if isinstance(answer, CallFailed):
            if len(share) > 1:
                return self._score_one_by_one(runner, reward, share, state, answer)
            self._give_up(reward, next(iter(share.values())), answer)
            answer = Answer([None] * len(rollouts))
        for number, rollout in enumerate(rollouts):
            rollout.rewards[reward.name] = answer.scores[number]
            rollout.extra |= {column: values[number] for column, values in answer.extra.items()}
        return [answer]

    def _score_one_by_one(
        self, runner: Runner, reward: Reward, share: Share, state: SimpleNamespace, failure: CallFailed
    ) -> list[Answer]:
        """This finds the row at fault, and saves the others' scores."""
        answers = [answer for n, group in share.items() for answer in self._score(runner, reward, {n: group}, state)]
        if all(any(score is not None for score in answer.scores) for answer in answers):
            self._warn(f"The reward `{reward.name}` failed, but then worked group by group", _explained(failure))
        return answers

    def _give_up(self, reward: Reward, group: Group, failure: CallFailed) -> None:
        if not self._skips:
            raise RunError(
                f"The reward `{reward.name}` failed on {group.prompt.origin}.\n{_explained(failure)}\n"
                "Fix it, or set `rewards.on_error: skip` to go on without such scores."
            )
        self._warn(
            f"The reward `{reward.name}` failed and was skipped", f"On {group.prompt.origin}: {_explained(failure)}"
        )

    def _warn(self, event: str, details: str) -> None:
        self._failures[event] += 1
        if (count := self._failures[event]) in REPEAT_AT:
            log.warning(f"{event}{f' (the {count}th time)' if count > 1 else ''}.\n{details}")


def _explained(failure: CallFailed) -> str:
    if isinstance(failure, CallTimedOut):
        return f"{failure} If it is only slow, raise `rewards.timeout` or `rewards.workers`."
    if mistakes_list_for_text(failure):
        return f'{failure}\nWith chat prompts a completion is a list of messages: its text is `c[0]["content"]`.'
    return str(failure)


def mistakes_list_for_text(failure: CallFailed) -> bool:
    last_line = str(failure).rpartition("\n")[2]
    return last_line.startswith(("AttributeError", "TypeError")) and "list" in last_line


@contextmanager
def open_scorer(config: Config, rewards: Sequence[Reward], plan: Schedule) -> Iterator[Scorer]:
    """The workers are new, so that a reward that keeps state has seen no probe."""
    with ExitStack() as stack:
        count = min(max(1, config.rewards.workers), plan.prompts_per_step)
        runners = [stack.enter_context(closing(make_runner(config, is_trial=False))) for _ in range(count)]
        for runner in runners:
            for reward in rewards:
                runner.load(reward.index)
        yield Scorer(rewards, runners, config, plan)
