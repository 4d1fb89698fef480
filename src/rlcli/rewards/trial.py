"""Load every reward and call it on probes, so that one that fails or never varies shows before training starts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from rlcli.config.code_paths import is_function_path, is_model_path
from rlcli.config.resolve import search_path
from rlcli.config.schema import Config
from rlcli.rewards.arguments import STANDARD_ARGUMENTS, make_call, trainer_state
from rlcli.rewards.calls import Reward
from rlcli.rewards.probes import in_groups
from rlcli.rewards.runners import Runner, make_runner
from rlcli.rewards.scoring import mistakes_list_for_text
from rlcli.system.errors import Problems, UserError, did_you_mean
from rlcli.types import Prompt, Rollout
from rlcli.workers.calling import CallFailed, CallTimedOut

log = logging.getLogger(__name__)

PROBE_SECONDS = 60

Outcome = list[set[float]] | CallFailed  # The different scores for each prompt, or why there are none.


@dataclass(frozen=True)
class Probe:
    data_key: str
    prompt: Prompt
    rollouts: list[Rollout]


def check_rewards(config: Config, probes: Sequence[Probe], total_steps: int, problems: Problems) -> list[Reward]:
    """The rewards that load, with distinct names."""
    hurried = config.rewards.model_copy(update={"timeout": min(config.rewards.timeout, PROBE_SECONDS)})
    rewards: dict[str, Reward] = {}
    with closing(make_runner(config.model_copy(update={"rewards": hurried}), is_trial=True)) as runner:
        trial = _Trial(runner, probes, config, total_steps)
        for index, entry in enumerate(config.trl.reward_funcs):
            can_exist = is_function_path(entry.path) or is_model_path(entry.path, search_path(config))
            if can_exist and (reward := problems.attempt(runner.load, index)):
                names = (reward.name, *(f"{reward.name}_{number}" for number in range(2, index + 2)))
                reward = replace(reward, name=next(name for name in names if name not in rewards))
                rewards[reward.name] = problems.attempt(trial.judge, reward) or reward
    return list(rewards.values())


class _Trial:
    def __init__(self, runner: Runner, probes: Sequence[Probe], config: Config, total_steps: int) -> None:
        self._runner = runner
        self._probes = probes
        self._config = config
        self._state = trainer_state(0, total_steps)

    def judge(self, reward: Reward) -> Reward:
        if missing := list(self._missing_arguments(reward)):
            raise UserError(*missing)
        if reward.is_model or not self._probes:
            return reward
        reward, scores = self._in_its_form(reward)
        if isinstance(scores, CallFailed):
            (self._after_timeout if isinstance(scores, CallTimedOut) else self._blame)(reward, scores)
            return reward
        if self._has_weight(reward) and (fault := self._measures_lists(reward, scores) or _constancy(scores)):
            log.warning(f"The reward `{reward.name}` {fault}")
        return replace(reward, probe_scores=tuple(sorted({score for some in scores for score in some})))

    def _missing_arguments(self, reward: Reward) -> Iterator[str]:
        for probe in self._probes:
            columns = list(probe.prompt.columns)
            for name in reward.required:
                if name not in (*STANDARD_ARGUMENTS, *columns):
                    yield (
                        f"{_named(reward)} needs the argument `{name}`, but `{probe.data_key}` has no such column, "
                        f"only {columns}.{did_you_mean(name, [*map(str, columns), *STANDARD_ARGUMENTS])} "
                        f"Rename the argument or the column. Also available: {', '.join(STANDARD_ARGUMENTS)}."
                    )

    def _in_its_form(self, reward: Reward) -> tuple[Reward, Outcome]:
        """The reward with strings for completions, if that is what it was written for."""
        on_lists = self._outcome(reward)
        if isinstance(on_lists, list | CallTimedOut) or not self._gets_lists(reward):
            return reward, on_lists
        with_text = replace(reward, takes_text=True)
        on_text = self._outcome(with_text)
        if isinstance(on_text, CallFailed) and not mistakes_list_for_text(on_lists):
            return reward, on_lists
        log.info(f"The reward `{reward.name}` fails on lists of messages, so it gets completions as strings.")
        return with_text, on_text

    def _gets_lists(self, reward: Reward) -> bool:
        has_chats = any(not isinstance(probe.prompt.content, str) for probe in self._probes)
        return has_chats and reward.asks_for("completions") and not reward.takes_text

    def _outcome(self, reward: Reward) -> Outcome:
        try:
            return [self._call(reward, probe.prompt, probe.rollouts) for probe in self._probes]
        except CallFailed as failure:
            return failure

    def _call(self, reward: Reward, prompt: Prompt, rollouts: Sequence[Rollout]) -> set[float]:
        groups = in_groups(prompt, rollouts, self._config.trl.num_generations)
        return {
            score for score in self._runner.call(make_call(reward, groups, self._state)).scores if score is not None
        }

    def _blame(self, reward: Reward, failure: CallFailed) -> None:
        """Name the completion at fault. With `on_error: skip`, only a reward that never works is refused."""
        skips, culprit, works = self._config.rewards.on_error == "skip", "", False
        for prompt, rollout in ((probe.prompt, rollout) for probe in self._probes for rollout in probe.rollouts):
            try:
                self._call(reward, prompt, [rollout])
                works = True
            except CallFailed as own:
                if not culprit:
                    culprit, failure = f"the completion {rollout.text!r:.80} for {prompt.origin}", own
                if isinstance(own, CallTimedOut):
                    break
            if culprit and (works or not skips):
                break
        message = f"{_named(reward)} fails on {culprit or 'probe completions'}. It must cope with any text.\n{failure}"
        if not (skips and works):
            raise UserError(message)
        log.warning(message)

    def _after_timeout(self, reward: Reward, failure: CallFailed) -> None:
        settings = self._config.rewards
        if settings.timeout <= PROBE_SECONDS and settings.on_error == "fail":
            raise UserError(
                f"{_named(reward)} hangs on probe completions. {failure} Fix it, or raise `rewards.timeout`."
            )
        log.warning(f"The reward `{reward.name}` is not checked. {failure}")

    def _has_weight(self, reward: Reward) -> bool:
        return all(self._config.trl.weights[reward.index : reward.index + 1])

    def _measures_lists(self, reward: Reward, scores: list[set[float]]) -> str | None:
        def varies_on_chats(outcome: Outcome) -> bool:
            pairs = zip(self._probes, outcome, strict=True) if isinstance(outcome, list) else []
            return any(len(some) > 1 for probe, some in pairs if not isinstance(probe.prompt.content, str))

        if self._gets_lists(reward) and not varies_on_chats(scores):
            with suppress(UserError):  # What it returns for strings is not its fault.
                if varies_on_chats(self._outcome(replace(reward, takes_text=True))):
                    return (
                        "gives every completion the same score, but varies on strings. With chat prompts a completion "
                        'is a list of messages: read its text as `completion[0]["content"]`.'
                    )
        return None


def _named(reward: Reward) -> str:
    return f"`trl.reward_funcs[{reward.index}]`: `{reward.name}`"


def _constancy(scores: list[set[float]]) -> str | None:
    if any(len(different) > 1 for different in scores):
        return None
    values = sorted({score for some in scores for score in some})
    return (
        f"gave {f'{values[0]:g}' if len(values) == 1 else 'the same score' if values else 'no score'} for every "
        "probe completion. If real ones do no better, it teaches nothing. Its text has no special tokens, and "
        "nothing that the template wrote, such as an opening <think>. `rlcli validate` shows what it gets."
    )
