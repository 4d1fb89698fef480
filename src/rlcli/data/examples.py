"""A row's response as the episode that the model would have played, had it written just that.

Each context is rendered as RL renders a prompt, and each turn ends with the token that would end a sampled one. So the
warm start trains on the same tokens, in the same places, that RL then samples.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from rlcli.data.cells import cell_text
from rlcli.data.messages import (
    ANSWERING_ROLES,
    as_conversation,
    text_of,
    with_readable_calls,
)
from rlcli.data.prompts import as_chat
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.data.tool_formats import TagFormat, ToolFormat
from rlcli.data.turn_end import MARK, after_answer
from rlcli.system.errors import UserError, first_line
from rlcli.types import Completion, Episode, Group, Message, ModelInput, Task, Turn

_OPENED_REASONING = re.compile(r"<(think\w*|reason\w*)>\s*$")


@dataclass(frozen=True)
class ExampleWriter:
    renderer: Renderer
    decoder: CompletionDecoder
    tool_format: ToolFormat | None
    response_field: str | None

    def group(self, task: Task) -> Group | None:
        """A group of the one episode to imitate, or None if the row has no response."""
        if not task.prompt:  # An environment writes it.
            return None
        if task.player and self.renderer.has_template:
            task = replace(task, prompt=as_chat(task.prompt))
        answer = self._answer(task)
        if isinstance(task.prompt, str):
            return self._plain_example(task, answer)
        messages = with_readable_calls([*task.prompt, *answer])
        roles = [message["role"] for message in messages]
        # The prompt's own answers, such as few-shot ones, are trained only if no column is named for the response.
        earliest = len(task.prompt) if self.response_field else 1
        if "assistant" not in roles[earliest:]:
            return None
        first = roles.index("assistant", earliest)
        try:
            turns = list(self._turns(task, messages[:first], messages[first:]))
        except UserError:
            raise
        except Exception as error:  # A template can raise anything.
            cause = f"the chat template failed on its response: {first_line(error)}"
            raise UserError(f"{task.origin}: {cause}. Change the messages or the template.") from None
        if not turns:
            return None
        episode = self._episode(turns)
        if messages[first + 1 :] or messages[first].get("tool_calls"):
            episode.messages = messages[first:]
        return Group(replace(task, prompt=messages[:first]), [episode])

    def _answer(self, task: Task) -> list[Message]:
        if not self.response_field:
            return task.answer
        value = task.columns.get(self.response_field)
        if messages := as_conversation([value] if _is_message(value) else value, self.renderer.template_words):
            asked = [place for place, message in enumerate(messages, 1) if message["role"] not in ANSWERING_ROLES]
            return messages[asked[-1] :] if asked and messages[0]["role"] != "assistant" else messages
        if isinstance(value, dict | list):
            value = json.dumps(value, ensure_ascii=False, default=str)
        if not cell_text(value):
            return []
        is_continuation = isinstance(task.prompt, str) or task.prompt[-1]["role"] == "assistant"
        # Where a response goes on from the prompt's own text, a space at its start is part of it.
        text = value.rstrip() if is_continuation and isinstance(value, str) else cell_text(value)
        return [{"role": "assistant", "content": text}]

    def _plain_example(self, task: Task, answer: list[Message]) -> Group | None:
        if not answer:
            return None
        ids = self._ended(self._encoded(self.renderer.text(task.prompt), text_of(answer[0])), task)
        return Group(task, [self._episode([_turn(self.renderer.render(task), ids)])])

    def _episode(self, turns: list[Turn]) -> Episode:
        return Episode(turns, "stop", "\n".join(self.decoder.whole_text(turn.completion.ids) for turn in turns))

    def _turns(self, task: Task, history: list[Message], rest: list[Message]) -> Iterator[Turn]:
        for is_answer, alike in groupby(rest, key=lambda message: message["role"] in ANSWERING_ROLES):
            exchange = list(alike)
            if is_answer:
                yield from self._exchange(task, history, exchange)
            if is_answer and self.tool_format:
                exchange = self.tool_format.as_history(exchange)
            history = [*history, *exchange]

    def _exchange(self, task: Task, history: list[Message], exchange: list[Message]) -> Iterator[Turn]:
        """The assistant's turns between two of the user's. With the run's tools, results are added as in RL."""
        if isinstance(self.tool_format, TagFormat):
            exchange = list(_one_call_a_turn(exchange))
        last: Turn | None = None
        results: list[Message] = []
        for place, message in enumerate(exchange):
            if message["role"] == "tool":
                results.append({"role": "tool", "name": message["name"], "content": text_of(message)})
                continue
            before = [*history, *exchange[:place]]
            if self.tool_format and last and results:
                added = self.tool_format.encode_results(results, self.decoder, task.template_inputs)
                context = last.context.followed_by(last.completion.ids + added)
            else:
                context = self.renderer.render(replace(task, prompt=before, images=task.images[: _images_in(before)]))
            last, results = _turn(context, self._response_ids(task, before, message)), []
            if message.get("weight") != 0:  # OpenAI's way to mark a turn as context only.
                yield last

    def _response_ids(self, task: Task, before: list[Message], message: Message) -> list[int]:
        is_after_result = before[-1]["role"] == "tool"
        if isinstance(self.tool_format, TagFormat) and (message.get("tool_calls") or is_after_result):
            text = self.tool_format.written(message)
            if message.get("tool_calls"):  # The closing tag ends this turn.
                return self._encoded("", text)
            return self._ended(self._encoded("", text + self._closing), task)
        prompt = self.renderer.text(before, task.template_inputs)
        if before[-1]["role"] == "assistant":  # A prefill, which the response may repeat.
            text = text_of(message).removeprefix(text_of(before[-1])) + self._closing
        else:
            text = _after_opened_reasoning(self._as_templated(task, prompt, before, message), prompt)
        return self._ended(self._encoded(prompt, text), task)

    def _as_templated(self, task: Task, prompt: str, before: list[Message], message: Message) -> str:
        """What the template makes of a turn, unless it drops part of it, as some do with reasoning."""
        whole, written = self.renderer.conversation([*before, message], task.template_inputs), ""
        if not whole.startswith(prompt):  # The prompt ends in something that a finished turn lacks.
            marked = [*before, {"role": "assistant", "content": MARK}]
            prompt = self.renderer.conversation(marked, task.template_inputs).rpartition(MARK)[0]
        if whole.startswith(prompt):
            written = whole.removeprefix(prompt)
        names = [call["function"]["name"] for call in message.get("tool_calls") or []]
        if lost := [name for name in names if name not in written]:
            raise UserError(
                f"{task.origin}: the chat template leaves out the call of `{lost[0]}`, so it could not be trained. "
                "List the tool in `rollout.tools`, or set a `chat_template` that shows calls."
            )
        if written and (names or text_of(message).strip() in written):
            return written
        return text_of(message) + self._closing

    @cached_property
    def _closing(self) -> str:
        return after_answer(self.renderer)

    def _encoded(self, prompt: str, response: str) -> list[int]:
        """As part of the whole text, unless a token then spans the boundary, which a sampler could not produce."""
        start, whole = self.renderer.encode([prompt, prompt + response])
        if prompt and whole[: len(start)] == start:
            return whole[len(start) :]
        return list(self.renderer.tokenizer.encode(response, add_special_tokens=False, verbose=False))

    def _ended(self, ids: list[int], task: Task) -> list[int]:
        """Up to and including the token that ends the turn, which is added if there is none."""
        end_ids = self.decoder.end_ids
        end = next((place for place, token in enumerate(ids, 1) if token in end_ids), None)
        if end is None:
            usual = self.renderer.tokenizer.eos_token_id
            return [*ids, usual] if usual in end_ids else [*ids, *sorted(end_ids)[:1]]
        rest = self.decoder.whole_text(ids[end:]).strip()
        if rest and rest not in self._closing:
            token = self.renderer.tokenizer.decode(ids[end - 1])
            raise UserError(f"{task.origin}: its response goes on after `{token}`, which ends a turn. Take that out.")
        return ids[:end]


def _turn(context: ModelInput, ids: list[int]) -> Turn:
    return Turn(context, Completion(ids, None, "stop"))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and value.get("role") == "assistant"


def _images_in(messages: list[Message]) -> int:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return sum(block.get("type") == "image" for content in contents for block in content)


def _after_opened_reasoning(text: str, prompt: str) -> str:
    """Where the prompt ends in `<think>`, the response must not open that tag again, and must close it."""
    opened = _OPENED_REASONING.search(prompt)
    if not opened:
        return text
    text = re.sub(rf"^\s*<{opened[1]}>\n?", "", text)
    return text if f"</{opened[1]}>" in text else f"\n</{opened[1]}>\n\n{text}"


def _one_call_a_turn(exchange: list[Message]) -> Iterator[Message]:
    """In tags, the first call ends a turn. So each later one becomes a turn after the result before it."""
    waiting: list[Message] = []
    for message in exchange:
        if message["role"] == "assistant" and message.get("tool_calls"):
            first, *waiting = message["tool_calls"]
            yield message | {"tool_calls": [first]}
            continue
        yield message
        if message["role"] == "tool" and waiting:
            yield {"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]}
