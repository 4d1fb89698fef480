"""Probes are made-up completions. This makes them, and scores them in a worker that no run goes on to use."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from rlcli.config.specs import RewardsSpec
from rlcli.data.prompts import as_chat
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.rewards.answers import SOME_ANSWER, final_part, written_answers
from rlcli.rewards.forms import hinted_forms
from rlcli.rewards.function import Answer, Reward
from rlcli.rewards.scoring import RewardWorker, make_call
from rlcli.system.event_loop import EventLoop
from rlcli.types import Completion, Episode, Group, Task, Turn
from rlcli.workers.host import CallFailed

PROBE_SECONDS = 60

Probes = dict[str, list[Group]]  # By `datasets` or `test_datasets`, a group of made-up episodes for each entry.


class ProbeWriter:
    """Each text goes through the tokenizer and back, so it loses and keeps what a sampled one would."""

    def __init__(self, task: Task, renderer: Renderer, decoder: CompletionDecoder) -> None:
        self._prompt = renderer.render(task)
        self._tokenizer = renderer.tokenizer
        self._decoder = decoder
        self.rendered_prompt = str(self._tokenizer.decode(self._prompt.ids))
        opened = re.search(r"<\w+>(?=\s*$)", self.rendered_prompt)  # A template may write `<think>` for the model.
        self._opened = opened[0] if opened else ""

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text.removeprefix(self._opened), add_special_tokens=False, verbose=False))

    def episode(self, text: str, max_length: int | None = None) -> Episode:
        decoder = self._decoder
        ids = decoder.up_to_end([*self.encode(text), *sorted(decoder.end_ids)[:1]][:max_length])
        ids = ids or self.encode(" ")  # Without an end token, this is as near as a model comes to saying nothing.
        completion = Completion(ids, None, decoder.stop_reason(ids))
        return Episode([Turn(self._prompt, completion)], completion.stop_reason, decoder.text(ids))


class ProbeScorer:
    def __init__(self, spec: RewardsSpec, group_size: int, total_steps: int, with_weights: bool = False) -> None:
        self._loop = EventLoop()
        self._worker = RewardWorker(spec, self._loop, is_trial=not with_weights)
        self._timeout = min(spec.timeout, PROBE_SECONDS)
        self._group_size = group_size
        self._total_steps = total_steps

    def load(self, index: int) -> Reward:
        return self._loop.wait_for(self._worker.load(index))

    def source(self, reward: Reward) -> str:
        return self._loop.wait_for(self._worker.source(reward.index))

    def scores(self, reward: Reward, task: Task, episodes: Sequence[Episode]) -> list[float | None]:
        """A reward may rely on whole groups, so they are filled up with repeats. Raises CallFailed."""
        endless, size = cycle(episodes), self._group_size
        groups = [Group(task, list(islice(endless, size)), number=n) for n in range(math.ceil(len(episodes) / size))]
        answers = self._loop.wait_for(self._answers(reward, groups))
        if isinstance(answers, CallFailed):
            raise answers
        return [score for answer in answers for score in answer.scores][: len(episodes)]

    async def _answers(self, reward: Reward, groups: Sequence[Group]) -> list[Answer] | CallFailed:
        """The reward is called as a run will call it, since one with `per_group` may rely on getting one group."""
        if reward.per_group:
            calls = [make_call(reward, [group], self._total_steps) for group in groups]
            return await self._worker.answer_each(calls, self._timeout)
        answer = await self._worker.answer(make_call(reward, groups, self._total_steps), self._timeout)
        if isinstance(answer, CallFailed):
            return answer
        return [answer]

    def close(self) -> None:
        try:
            self._loop.run(self._worker.close())
        finally:
            self._loop.close()


def probe_group(task: Task, renderer: Renderer, decoder: CompletionDecoder, max_length: int) -> Group:
    """Right, wrong and odd completions, on which a reward should neither fail nor be constant."""
    if task.player and renderer.has_template:  # Its episodes will be chats.
        task = replace(task, prompt=as_chat(task.prompt))
    writer = ProbeWriter(task, renderer, decoder)
    texts = dict.fromkeys(_texts(task, writer.rendered_prompt))
    return Group(task, [writer.episode(text, max_length) for text in texts])


def _texts(task: Task, rendered: str) -> list[str]:
    values = list(written_answers(task).values())
    answer = final_part(values[0]) if values else SOME_ANSWER
    return [
        f"The answer is {answer}.",
        answer,
        "-987.5",
        "",
        "Sorry, I do not know.",
        f"<think>Let me see.</think> <answer>{answer}</answer>",
        f"<think>\nLet me see.\n</think>\n<answer>\n{answer}\n</answer>",
        f"<reasoning>\nLet me see.\n</reasoning>\n<answer>\n{answer}\n</answer>\n",
        *(form.fill(answer) for form in hinted_forms(rendered)),
        f"Step 1: add 1,200 and 3/4.\nStep 2: so it is $\\boxed{{{answer}}}$.\n#### {answer}",
        json.dumps({"answer": answer}),
        f"```python\nprint({answer!r})\n```",
        'Wait, no: é 日本 ( { " \\ ... ' * 40,
        *values,
    ]
