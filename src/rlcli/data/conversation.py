"""From the messages of an episode to what the model reads next, without encoding its own words again.

Decoded text often encodes to other ids than were sampled. So a context is the last one, then the sampled ids, then
only what the template adds. That is right as long as the template leaves earlier turns as they were. If it does not,
as when it drops old reasoning, the conversation is encoded anew, as a server would do, and a new sequence begins.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from rlcli.data.messages import ANSWERING_ROLES, text_of, with_readable_calls
from rlcli.data.renderer import MOST_CHARACTERS_PER_TOKEN, TAG, CompletionDecoder, Renderer
from rlcli.data.tool_formats import Schema, ToolFormat, defused
from rlcli.system.errors import UserError, first_line
from rlcli.types import Message, ModelInput, Task, Turn

_REASONING_TAG = re.compile(r"</?(think|reason)\w*>")  # It marks no turn, and a task may well mention it.
_SURROGATES = re.compile("[\ud800-\udfff]")


class TooLong(Exception):
    """A text is so far beyond the limit that its tokens were not counted."""


@dataclass(frozen=True)
class ChatFormat:
    """A model without a chat template reads the messages as lines of text."""

    decoder: CompletionDecoder
    tools: ToolFormat
    markers: list[str]
    most_tokens: int | None  # In a context.

    @classmethod
    def of(cls, decoder: CompletionDecoder, tools: ToolFormat, most_tokens: int | None) -> "ChatFormat":
        return cls(decoder, tools, [*tools.markers, *_tags_between_turns(tools.renderer)], most_tokens)

    def offering(self, schemas: list[Schema]) -> "ChatFormat":
        return replace(self, tools=self.tools.offering(schemas))

    @cached_property
    def renderer(self) -> Renderer:
        return self.tools.renderer

    def as_text(self, data: Any) -> Any:
        """Messages or schemas from outside, in which no string can end a turn or pose as another speaker."""
        if isinstance(data, dict):
            return {self.as_text(key): self.as_text(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self.as_text, data))
        return defused(_SURROGATES.sub("?", data), self.markers) if isinstance(data, str) else data

    def prompt(self, messages: list[Message]) -> str | list[Message]:
        if not self.renderer.has_template:
            return "".join(f"{text_of(message)}\n" for message in messages)
        history: list[Message] = []
        for is_answer, alike in groupby(with_readable_calls(messages), lambda one: one["role"] in ANSWERING_ROLES):
            run = list(alike)
            history += self.tools.as_history(run) if is_answer else run
        return history

    def first_context(self, task: Task, messages: list[Message]) -> ModelInput:
        self._text(task, messages)
        return self.renderer.render(replace(task, prompt=self.prompt(messages)))

    def reply(self, turn: Turn) -> Message:
        """As an assistant's message. It has calls only if tools were offered."""
        ids = turn.completion.ids
        message = self.tools.parse(turn.context.ids, ids, self.decoder)
        if message.get("tool_calls") and not self.renderer.offers_tools:
            return {"role": "assistant", "content": self.decoder.text(ids)}
        return message

    def after_results(self, turn: Turn, results: list[Message]) -> ModelInput:
        self._check_size(sum(len(result["content"]) for result in results))
        added = self.tools.encode_results(results, self.decoder, turn.context.template_inputs)
        return turn.context.followed_by(turn.completion.ids + added)

    def after_messages(self, task: Task, turn: Turn, history: list[Message], news: list[Message]) -> ModelInput:
        """`history` ends with the reply that `turn` made."""
        before, whole = self._text(task, history[:-1]), self._text(task, [*history, *news])
        written = self.as_text(self.decoder.text(turn.completion.ids))
        rest = whole.removeprefix(before).lstrip()  # Some templates trim a reply, which is no reason to begin anew.
        if not (whole.startswith(before) and rest.startswith(written.strip())):
            return self.first_context(task, [*history, *news])
        added = rest.removeprefix(written.strip()).removeprefix(written[len(written.rstrip()) :])
        return turn.context.followed_by(turn.completion.ids + self._encoded(added, turn))

    def _encoded(self, added: str, turn: Turn) -> list[int]:
        """If the model has ended its turn, the template's token for that must not follow too."""
        ids: list[int] = self.renderer.tokenizer.encode(added, add_special_tokens=False, verbose=False)
        if turn.completion.ids[-1] in self.decoder.end_ids:
            for place, token in enumerate(ids):
                if token in self.decoder.end_ids:
                    return ids[place + 1 :]
                if str(self.renderer.tokenizer.decode([token])).strip():
                    break
        return ids

    def _text(self, task: Task, messages: list[Message]) -> str:
        try:
            text = self.renderer.text(self.prompt(messages), task.template_inputs)
        except Exception as error:  # A template can raise anything.
            roles = ", ".join(message["role"] for message in messages[-8:])
            raise UserError(f"The chat template failed on messages from {roles}: {first_line(error)}.") from None
        self._check_size(len(text))
        return text

    def _check_size(self, characters: int) -> None:
        if self.most_tokens and characters > self.most_tokens * MOST_CHARACTERS_PER_TOKEN:
            raise TooLong


def _tags_between_turns(renderer: Renderer) -> list[str]:
    """They need not be special tokens: Llama 2's `[INST]` is plain text."""
    chat = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
    with suppress(Exception):  # A template can raise anything, and there may be none.
        tags = set(TAG.findall(renderer.offering([]).apply_template(chat, {})))
        return sorted(tag for tag in tags if not _REASONING_TAG.fullmatch(tag))
    return []


def joined(prompt: list[Message], opening: list[Message], separator: str) -> list[Message]:
    """A row's prompt, and then an environment's first words. Templates want one system message, and turns by turns."""
    messages: list[Message] = []
    systems = [message for message in opening[:1] if message["role"] == "system"]
    own_system = [message for message in prompt[:1] if message["role"] == "system"]
    for part in (own_system, systems, prompt[len(own_system) :], opening[len(systems) :]):
        said = [message for message in part if message.get("content") or message.get("tool_calls")]
        if messages and said and messages[-1]["role"] == said[0]["role"]:
            messages[-1] = _continued(messages[-1], separator + text_of(said.pop(0)))
        messages += said
    return messages or prompt


def _continued(message: Message, text: str) -> Message:
    content = message["content"]
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": text}]}
    return message | {"content": content + text}
