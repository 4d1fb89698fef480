"""An episode that fails costs only itself. This tells the user, and stops a run in which that keeps happening."""

import logging
from collections import Counter
from collections.abc import Sequence

from rlcli.system.errors import RunError
from rlcli.types import Group

log = logging.getLogger(__name__)

BAD_ROUNDS = 3  # In a row, in each of which most episodes fail.
WARN_AT_FAILURES = (1, 10, 100, 1_000, 10_000)


class FailureWatch:
    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._bad_rounds = 0
        self._has_noted_prompts = False

    def check_round(self, groups: Sequence[Group]) -> None:
        """For the groups that a step has taken together."""
        failed, played = self._note(groups)
        if played:
            self._bad_rounds = self._bad_rounds + 1 if 2 * failed > played else 0
        if self._bad_rounds == BAD_ROUNDS:
            self._bad_rounds = 0
            raise RunError(f"Most episodes have failed, {BAD_ROUNDS} times in a row. {_cause(groups)}")

    def check_evaluation(self, groups: Sequence[Group]) -> None:
        if have_all_failed(groups):
            raise RunError(f"Every episode has failed. {_cause(groups)}")
        self._note(groups)

    def _note(self, groups: Sequence[Group]) -> tuple[int, int]:
        """How many episodes have failed, and how many could have."""
        played = [(group, episode) for group in groups if group.task.player for episode in group.episodes]
        failures = [(group.task, episode.error) for group, episode in played if episode.error]
        for task, error in failures:
            self._failures[task.player] += 1
            if (count := self._failures[task.player]) in WARN_AT_FAILURES:
                times = f" (the {count}th time)" if count > 1 else ""
                log.warning(f"`{task.player}` failed on {task.origin}, and that episode has no score{times}.\n{error}")
        self._note_prompts(groups)
        return len(failures), len(played)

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


def _cause(groups: Sequence[Group]) -> str:
    """The commonest, judged by the last line of each."""
    failures = [(group.task, episode.error) for group in groups for episode in group.episodes if episode.error]
    [(ending, _)] = Counter(error.rpartition("\n")[2] for _, error in failures).most_common(1)
    task, error = next(failure for failure in failures if failure[1].endswith(ending))
    return f"`{task.player}` failed on {task.origin}:\n{error}"
