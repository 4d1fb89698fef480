"""Call every reward on probes, which are made-up completions, so that one that fails or never varies shows early."""

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import cycle, islice

from rlcli.config.code_paths import is_function_path, is_model_path
from rlcli.config.specs import RewardsSpec
from rlcli.data.cells import cell_text
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.rewards.function import Reward
from rlcli.rewards.scoring import STANDARD_ARGUMENTS, RewardWorker, make_call, mistakes_list_for_text
from rlcli.system.errors import Problems, UserError, did_you_mean
from rlcli.system.event_loop import EventLoop
from rlcli.types import Completion, Episode, Group, Task, Turn
from rlcli.workers.host import CallFailed
from rlcli.workers.worker import CallTimedOut

log = logging.getLogger(__name__)

PROBE_SECONDS = 60

Probes = dict[str, list[Group]]  # By `datasets` or `test_datasets`, a group of made-up episodes for each entry.
Outcome = list[set[float]] | CallFailed  # The different scores in each of those groups, or why there are none.

ANSWER_COLUMN = re.compile("answer|solution|label|target|truth|expected|gold|reference|output", re.IGNORECASE)
LONGEST_VALUE = 4000


def check_rewards(
    spec: RewardsSpec, probes: Probes, group_size: int, total_steps: int, problems: Problems
) -> list[Reward]:
    """The rewards that load, with distinct names."""
    rewards: dict[str, Reward] = {}
    with closing(EventLoop()) as loop, closing(_Trial(spec, loop, probes, group_size, total_steps)) as trial:
        for index, entry in enumerate(spec.functions):
            can_exist = is_function_path(entry.path) or is_model_path(entry.path, entry.search)
            if can_exist and (reward := problems.attempt(trial.load, index)):
                names = (reward.name, *(f"{reward.name}_{number}" for number in range(2, index + 2)))
                reward = replace(reward, name=next(name for name in names if name not in rewards))
                rewards[reward.name] = problems.attempt(trial.judge, reward) or reward
    return list(rewards.values())


class _Trial:
    def __init__(self, spec: RewardsSpec, loop: EventLoop, probes: Probes, group_size: int, total_steps: int) -> None:
        self._spec = spec
        self._loop = loop
        self._worker = RewardWorker(spec, loop, is_trial=True)
        self._probes_by_key = probes
        self._probes = [group for groups in probes.values() for group in groups]
        self._group_size = group_size
        self._total_steps = total_steps

    def load(self, index: int) -> Reward:
        return self._loop.wait_for(self._worker.load(index))

    def close(self) -> None:
        self._loop.run(self._worker.close())

    def judge(self, reward: Reward) -> Reward:
        if missing := list(self._missing_arguments(reward)):
            raise UserError(*missing)
        if reward.is_model or not self._probes:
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
                        f"{_named(reward)} needs the argument `{name}`, but `{key}` has no such column, "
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
        has_chats = any(not isinstance(probe.task.prompt, str) for probe in self._probes)
        return has_chats and reward.asks_for("completions") and not reward.takes_text

    def _outcome(self, reward: Reward) -> Outcome:
        try:
            return [self._call(reward, probe.task, probe.episodes) for probe in self._probes]
        except CallFailed as failure:
            return failure

    def _call(self, reward: Reward, task: Task, episodes: Sequence[Episode]) -> set[float]:
        """A reward may rely on whole groups, so they are filled up with repeats."""
        endless, size = cycle(episodes), self._group_size
        groups = [Group(task, list(islice(endless, size)), number=n) for n in range(math.ceil(len(episodes) / size))]
        call = make_call(reward, groups, self._total_steps)
        answer = self._loop.wait_for(self._worker.answer(call, min(self._spec.timeout, PROBE_SECONDS)))
        if isinstance(answer, CallFailed):
            raise answer
        return {score for score in answer.scores if score is not None}

    def _blame(self, reward: Reward, failure: CallFailed) -> None:
        """Name the completion at fault. With `on_error: skip`, only a reward that never works is refused."""
        skips, culprit, works = self._spec.on_error == "skip", "", False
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
        message = f"{_named(reward)} fails on {culprit or 'probe completions'}. It must cope with any text.\n{failure}"
        if not (skips and works):
            raise UserError(message)
        log.warning(message)

    def _after_timeout(self, reward: Reward, failure: CallFailed) -> None:
        if self._spec.timeout <= PROBE_SECONDS and self._spec.on_error == "fail":
            raise UserError(
                f"{_named(reward)} hangs on probe completions. {failure} Fix it, or raise `rewards.timeout`."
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


def _named(reward: Reward) -> str:
    return f"`trl.reward_funcs[{reward.index}]`: `{reward.name}`"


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


def probe_group(task: Task, renderer: Renderer, decoder: CompletionDecoder, max_length: int) -> Group:
    """Each text goes through the tokenizer and back, so it loses and keeps what a sampled one would."""
    prompt, tokenizer = renderer.render(task), renderer.tokenizer
    rendered = str(tokenizer.decode(prompt.ids))
    opened = re.search(r"<\w+>(?=\s*$)", rendered)  # A template may write `<think>` for the model.
    group = Group(task)
    for text in dict.fromkeys(_texts(task, rendered)):
        ids = tokenizer.encode(text.removeprefix(opened[0] if opened else ""), add_special_tokens=False, verbose=False)
        ids = [*ids, *sorted(decoder.end_ids)[:1]][:max_length]
        if ids := decoder.up_to_end(ids):
            completion = Completion(ids, None, decoder.stop_reason(ids))
            group.episodes.append(Episode([Turn(prompt, completion)], completion.stop_reason, decoder.text(ids)))
    return group


def _texts(task: Task, rendered: str) -> list[str]:
    plain = {name: value for name, value in task.columns.items() if isinstance(value, str | int | float)}
    likeliest_first = sorted(plain, key=lambda name: not ANSWER_COLUMN.search(str(name)))
    values = [cell_text(plain[name])[-LONGEST_VALUE:].encode(errors="replace").decode() for name in likeliest_first[:3]]
    answer = values[0].rpartition("####")[2].strip() if values else "42"
    asked_for = dict.fromkeys(re.findall(r"</(\w{2,})>", rendered))
    return [
        f"The answer is {answer}.",
        answer,
        "-987.5",
        "",
        "Sorry, I do not know.",
        f"<think>Let me see.</think> <answer>{answer}</answer>",
        f"<think>\nLet me see.\n</think>\n<answer>\n{answer}\n</answer>",
        f"<reasoning>\nLet me see.\n</reasoning>\n<answer>\n{answer}\n</answer>\n",
        *(["".join(f"<{tag}>{answer}</{tag}>" for tag in list(asked_for)[:8])] if asked_for else []),
        f"Step 1: add 1,200 and 3/4.\nStep 2: so it is $\\boxed{{{answer}}}$.\n#### {answer}",
        json.dumps({"answer": answer}),
        f"```python\nprint({answer!r})\n```",
        'Wait, no: é 日本 ( { " \\ ... ' * 40,
        *values,
    ]
