"""An episode that fails costs only itself. This tells the user, and stops a run in which that keeps happening."""

import logging
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from rlcli.rollout.players import row_and_seed
from rlcli.system.errors import RunError
from rlcli.types import Group

log = logging.getLogger(__name__)

BAD_ROUNDS = 3  # In a row, in each of which most episodes fail.
FEWEST_GROUPS = 4  # In a round, so that a few bad rows next to each other stop no run.
WARN_AT_FAILURES = (1, 10, 100, 1_000, 10_000)


class FailureWatch:
    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._round: list[Group] = []
        self._bad_rounds = 0
        self._has_noted_prompts = False

    def check_round(self, groups: Sequence[Group]) -> None:
        """For the groups that a step has taken together. If they are few, the next ones join their round."""
        self._note(groups)
        self._round += [group for group in groups if group.task.player]
        if len(self._round) < FEWEST_GROUPS:
            return
        groups, self._round = self._round, []
        is_bad = fmean(bool(episode.error) for group in groups for episode in group.episodes) > 0.5
        self._bad_rounds = self._bad_rounds + 1 if is_bad else 0
        if self._bad_rounds == BAD_ROUNDS:
            self._bad_rounds = 0
            raise RunError(f"Most episodes have failed, {BAD_ROUNDS} times in a row. {_cause(groups)}")

    def check_evaluation(self, groups: Sequence[Group]) -> None:
        if have_all_failed(groups):
            raise RunError(f"Every episode has failed. {_cause(groups)}")
        self._note(groups)

    def _note(self, groups: Sequence[Group]) -> None:
        for group, error in _failures(groups):
            key = group.task.player
            self._failures[key] += 1
            if (count := self._failures[key]) in WARN_AT_FAILURES:
                times = f" (the {count}th time)" if count > 1 else ""
                log.warning(f"`{key}` failed on {row_and_seed(group)}, and that episode has no score{times}.\n{error}")
        self._note_prompts(groups)

    def _note_prompts(self, groups: Sequence[Group]) -> None:
        for group in groups:
            prompts = [episode.prompt for episode in group.episodes if episode.prompt]
            if not self._has_noted_prompts and any(prompt != prompts[0] for prompt in prompts):
                self._has_noted_prompts = True
                log.warning(
                    f"`{group.task.player}` gave the episodes of one group different prompts, on {group.task.origin}. "
                    "If their tasks differ too, advantages measure luck. Draw the task from the argument `seed`."
                )


def have_all_failed(groups: Sequence[Group]) -> bool:
    return bool(groups) and all(episode.error for group in groups for episode in group.episodes)


def _failures(groups: Sequence[Group]) -> list[tuple[Group, str]]:
    return [(group, episode.error) for group in groups for episode in group.episodes if episode.error]


def _cause(groups: Sequence[Group]) -> str:
    """The commonest, judged by the last line of each."""
    failures = _failures(groups)
    [(ending, _)] = Counter(error.rpartition("\n")[2] for _, error in failures).most_common(1)
    group, error = next(failure for failure in failures if failure[1].endswith(ending))
    return f"`{group.task.player}` failed on {row_and_seed(group)}:\n{error}"
