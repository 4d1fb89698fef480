"""Call every reward on probes, which are made-up completions, so that one that fails or never varies shows early."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from rlcli.config.code_paths import is_function_path, is_model_path
from rlcli.config.specs import RewardsSpec
from rlcli.rewards.function import Reward
from rlcli.rewards.probes import PROBE_SECONDS, Probes, ProbeScorer
from rlcli.rewards.scoring import SERVICE_ADVICE, STANDARD_ARGUMENTS, blames_a_service, mistakes_list_for_text
from rlcli.system.errors import Problems, UserError, did_you_mean
from rlcli.types import Episode, Task
from rlcli.workers.host import CallFailed
from rlcli.workers.worker import CallTimedOut

log = logging.getLogger(__name__)

MOST_DATASETS_PROBED = 4

Outcome = list[set[float]] | CallFailed  # The different scores in each group of probes, or why there are none.


def check_rewards(
    spec: RewardsSpec, probes: Probes, group_size: int, total_steps: int, problems: Problems
) -> list[Reward]:
    """The rewards that load, with distinct names."""
    rewards: dict[str, Reward] = {}
    with closing(ProbeScorer(spec, group_size, total_steps)) as scorer:
        for index, entry in enumerate(spec.functions):
            can_exist = is_function_path(entry.path) or is_model_path(entry.path, entry.search)
            if can_exist and (reward := problems.attempt(scorer.load, index)):
                names = (reward.name, *(f"{reward.name}_{number}" for number in range(2, index + 2)))
                reward = replace(reward, name=next(name for name in names if name not in rewards))
                if not spec.has_environments:  # Then it may be the name of a column.
                    reward = replace(reward, takes_environments=False)
                rewards[reward.name] = problems.attempt(_Trial(spec, scorer, probes, index).judge, reward) or reward
    return list(rewards.values())


def warn_of_short_contexts(rewards: Sequence[Reward], longest_episode: int) -> None:
    """The length is in the trained model's tokens, so for a reward model it is only an estimate."""
    for reward in rewards:
        if reward.context_length and reward.context_length < longest_episode:
            log.warning(
                f"The reward model `{reward.name}` reads at most {reward.context_length:,} tokens, but a prompt with "
                f"its completion may have {longest_episode:,}. Lower `sequence_len` or `trl.max_completion_length`."
            )


class _Trial:
    def __init__(self, spec: RewardsSpec, scorer: ProbeScorer, probes: Probes, reward: int) -> None:
        """Of one reward, on the datasets that it scores."""
        self._spec = spec
        self._scorer = scorer
        self._key = spec.functions[reward].key
        own = {key: [group for group in groups if group.task.is_scored_by(reward)] for key, groups in probes.items()}
        self._probes_by_key = {key: groups[:MOST_DATASETS_PROBED] for key, groups in own.items() if groups}
        self._probes = [group for groups in self._probes_by_key.values() for group in groups]

    def judge(self, reward: Reward) -> Reward:
        if reward.takes_environments:  # A trial episode runs it.
            return reward
        if missing := list(self._missing_arguments(reward)):
            raise UserError(*missing)
        if not self._probes:
            return reward
        if reward.is_model:  # Without its weights it gives no scores, but it refuses inputs that it cannot read.
            if isinstance(failure := self._outcome(reward), CallFailed):
                raise UserError(f"{self._named(reward)} cannot read the prompts.\n{failure}")
            return reward
        reward, scores = self._in_its_form(reward)
        if isinstance(scores, CallTimedOut):
            self._after_timeout(reward, scores)
            return reward
        if isinstance(scores, CallFailed):
            self._blame(reward, scores)
            return reward
        has_weight = all(self._spec.weights[reward.index : reward.index + 1])
        if has_weight and (fault := self._measures_lists(reward, scores) or _constancy(scores)):
            log.warning(f"The reward `{reward.name}` {fault}")
        return replace(reward, probe_scores=tuple(sorted({score for some in scores for score in some})))

    def _missing_arguments(self, reward: Reward) -> Iterator[str]:
        for key, probes in self._probes_by_key.items():
            columns = list(probes[0].task.columns)
            for name in reward.required:
                if name not in (*STANDARD_ARGUMENTS, *columns):
                    yield (
                        f"{self._named(reward)} needs the argument `{name}`, but `{key}` has no such column, "
                        f"only {columns}.{did_you_mean(name, [*map(str, columns), *STANDARD_ARGUMENTS])} "
                        f"Rename the argument or the column. Also available: {', '.join(STANDARD_ARGUMENTS)}."
                    )

    def _in_its_form(self, reward: Reward) -> tuple[Reward, Outcome]:
        """The reward with strings for completions, if that is what it was written for."""
        on_lists = self._outcome(reward)
        if isinstance(on_lists, list | CallTimedOut) or blames_a_service(on_lists) or not self._gets_lists(reward):
            return reward, on_lists
        with_text = replace(reward, takes_text=True)
        on_text = self._outcome(with_text)
        if isinstance(on_text, CallFailed) and not mistakes_list_for_text(on_lists):
            return reward, on_lists
        log.info(f"The reward `{reward.name}` fails on lists of messages, so it gets completions as strings.")
        return with_text, on_text

    def _gets_lists(self, reward: Reward) -> bool:
        has_chats = any(not isinstance(probe.task.prompt, str) for probe in self._probes)
        return has_chats and reward.asks_for("completions") and not reward.takes_text

    def _outcome(self, reward: Reward) -> Outcome:
        try:
            return [self._call(reward, probe.task, probe.episodes) for probe in self._probes]
        except CallFailed as failure:
            return failure

    def _call(self, reward: Reward, task: Task, episodes: Sequence[Episode]) -> set[float]:
        return {score for score in self._scorer.scores(reward, task, episodes) if score is not None}

    def _blame(self, reward: Reward, failure: CallFailed) -> None:
        """Name the completion at fault. With `on_error: skip`, only a reward that never works is refused."""
        skips, culprit, works = self._spec.on_error == "skip", "", False
        if blames_a_service(failure):  # No text is at fault, and further calls would only add to the service's load.
            message = f"{self._named(reward)} could not be checked. {SERVICE_ADVICE}\n{failure}"
            if not skips:
                raise UserError(message)
            log.warning(message)
            return
        for task, episode in ((probe.task, episode) for probe in self._probes for episode in probe.episodes):
            try:
                self._call(reward, task, [episode])
                works = True
            except CallFailed as own:
                if not culprit:
                    culprit, failure = f"the completion {episode.text!r:.80} for {task.origin}", own
                if isinstance(own, CallTimedOut):
                    break
            if culprit and (works or not skips):
                break
        cause = f"fails on {culprit}. It must cope with any text"
        if not culprit:
            cause = "failed on a batch of probe completions, but on none of them alone"
        message = f"{self._named(reward)} {cause}.\n{failure}"
        if not (skips and works):
            raise UserError(message)
        log.warning(message)

    def _after_timeout(self, reward: Reward, failure: CallFailed) -> None:
        if self._spec.timeout <= PROBE_SECONDS and self._spec.on_error == "fail":
            raise UserError(
                f"{self._named(reward)} hangs on probe completions. {failure} Fix it, or raise `rewards.timeout`."
            )
        log.warning(f"The reward `{reward.name}` is not checked. {failure}")

    def _measures_lists(self, reward: Reward, scores: list[set[float]]) -> str | None:
        def varies_on_chats(outcome: Outcome) -> bool:
            pairs = zip(self._probes, outcome, strict=True) if isinstance(outcome, list) else []
            return any(len(some) > 1 for probe, some in pairs if not isinstance(probe.task.prompt, str))

        if self._gets_lists(reward) and not varies_on_chats(scores):
            with suppress(UserError):  # What it returns for strings is not its fault.
                if varies_on_chats(self._outcome(replace(reward, takes_text=True))):
                    return (
                        "gives every completion the same score, but varies on strings. With chat prompts a completion "
                        'is a list of messages: read its text as `completion[0]["content"]`.'
                    )
        return None

    def _named(self, reward: Reward) -> str:
        return f"`{self._key}`: `{reward.name}`"


def _constancy(scores: list[set[float]]) -> str | None:
    if any(len(different) > 1 for different in scores):
        return None
    values = {score for some in scores for score in some}
    gave = "the same score" if values else "no score"
    if len(values) == 1:
        gave = f"{values.pop():g}"
    return (
        f"gave {gave} for every probe completion. If real ones do no better, it teaches nothing. Its text has no "
        "special tokens, and nothing that the template wrote, such as an opening <think>. `rlcli validate` shows what "
        "it gets."
    )
