"""Whether what a row says reaches the model, and nothing that should not. Templates drop text without a word."""

import json
import logging
import re
from collections import Counter
from typing import Any

from rlcli.config.specs import DatasetSpec
from rlcli.data.cells import cell_text
from rlcli.data.messages import LIST_INPUTS, VARIABLES_COLUMN, text_of
from rlcli.data.prompt_images import unread_image_column
from rlcli.data.prompts import CONVERSATION_COLUMNS
from rlcli.data.renderer import TAG, Renderer
from rlcli.data.table import check_size
from rlcli.system.errors import UserError, did_you_mean, first_line
from rlcli.types import Message, Task

log = logging.getLogger(__name__)

ANSWER_COLUMNS = ("answer", "solution", "label", "target", "ground_truth", "output", "response", "completion")
_SURROGATE = re.compile("[\ud800-\udfff]")
_FINAL_ANSWER = re.compile(r"(\\boxed\{.+\}|#### *\S+|</answer>)[\s.$\\\])]*$")
_FINISHED = re.compile(r"""([.!?。！？\d]["')*$]*|[}\]]\$*|</\w+>|\n```|^\w+)\n*$""")  # noqa: RUF001
_LEFT_OPEN = re.compile(r"<(think|reasoning|answer)>(?!.*</\1>)|(\.\.\.|\bStep \d+\.?|</think>)\s*$", re.DOTALL)
END_OF_ANSWER = 200  # Characters. How an answer ends is judged from these.


class PromptChecker:
    """Renders the prompts of one dataset. Lost text is an error at once, and `report` warns of the rest."""

    def __init__(self, source: DatasetSpec, renderer: Renderer) -> None:
        self._source = source
        self._renderer = renderer
        self._dropped_by_shape: dict[tuple[Any, ...], int | None] = {}
        self._rows = 0
        self._unused: Counter[str] = Counter()
        self._first_unused: dict[str, str] = {}
        self._answered = 0
        self._first_answered: Task | None = None
        self._answers_differ = False
        self._has_images = False
        self._first_unread: Task | None = None

    def text(self, task: Task) -> str:
        """The prompt as the model sees it, or an error that names its row."""
        if not isinstance(task.prompt, str) and not self._renderer.has_template:
            raise UserError(
                f"{task.origin} is a chat prompt, but the tokenizer has no chat template. "
                "Set `chat_template`, for example to `chatml`."
            )
        text = self._rendered(task.prompt, task)
        check_size(len(text), task.origin)
        if half := _SURROGATE.search(text):
            raise UserError(f"{task.origin}: {half[0]!a} is half of a character, such as a cut emoji. Remove it.")
        if not isinstance(task.prompt, str):
            self._check_messages(task, task.prompt, text)
            self._count_answer(task, task.prompt[-1])
        self._count_unused_inputs(task, text)
        self._has_images |= bool(task.images)
        if not task.images and unread_image_column(task.columns):
            self._first_unread = self._first_unread or task
        self._rows += 1
        return text

    def _rendered(self, prompt: str | list[Message], task: Task) -> str:
        try:
            return self._renderer.text(prompt, task.template_inputs)
        except Exception as error:  # A template can raise anything.
            cause = first_line(error)
            raise UserError(
                f"{task.origin}: the chat template failed: {cause}. Change the messages or the template."
            ) from None

    def _check_messages(self, task: Task, messages: list[Message], text: str) -> None:
        if (place := self._dropped_message(task, messages)) is not None:
            raise _lost(task, messages[place], text_of(messages[place]))
        for message in self._renderer.with_instructions(messages):
            if not self._is_shown(self._own_text(message), text):
                raise _lost(task, message, text_of(message))
            for name in _function_names(message.get("tool_calls")):
                if name not in text:
                    raise _lost(task, message, f"a call of {name}")

    def _dropped_message(self, task: Task, messages: list[Message]) -> int | None:
        """A short message, such as "2", may be found in a prompt that lacks it. So each sequence of roles is
        rendered once with texts that cannot be there by chance.
        """
        must_show = [isinstance(m.get("content"), str) and bool(self._own_text(m).strip()) for m in messages]
        shape = (*(message["role"] for message in messages), *must_show)
        if shape not in self._dropped_by_shape:
            marks = {place: f"rlcli{place}mark" for place in range(len(messages)) if must_show[place]}
            marked = list(messages)
            for place, mark in marks.items():
                marked[place] = messages[place] | {"content": mark}
            try:
                text = self._rendered(marked, task)
            except UserError:  # This template needs more of a text than a mark has, so only the real one is judged.
                marks, text = {}, ""
            self._dropped_by_shape[shape] = next((place for place in marks if marks[place] not in text), None)
        return self._dropped_by_shape[shape]

    def _own_text(self, message: Message) -> str:
        """Without an assistant's reasoning, which ends at a tag that the template knows, or leads up to a call."""
        text = text_of(message)
        if message["role"] != "assistant":
            return text
        if message.get("tool_calls"):
            return ""
        ends = [tag.end() for tag in TAG.finditer(text) if tag[0] in self._renderer.template_source]
        return text[max(ends, default=0) :]

    def _is_shown(self, part: str, text: str) -> bool:
        """A template may trim, escape or space a text anew, and may take out a switch of its own, as `/no_think`."""
        if part.strip() in text or json.dumps(part.strip())[1:-1] in text:
            return True
        words = set(re.findall(r"\w+", part))
        missing = words - set(re.findall(r"\w+", text))
        return all(word in text or f"/{word}" in self._renderer.template_source for word in missing)

    def _count_unused_inputs(self, task: Task, text: str) -> None:
        for name, value in task.template_inputs.items():
            is_used = not isinstance(task.prompt, str) and name in self._renderer.template_words
            if name == "tools":  # The row's own messages may list them, and the config's tools come first.
                is_used = all(tool in text for tool in _function_names(value))
            if not is_used:
                self._unused[name] += 1
                self._first_unused.setdefault(name, task.origin)

    def _count_answer(self, task: Task, last: Message) -> None:
        if last["role"] != "assistant" or not self._is_whole_answer(text_of(last), task.columns):
            return
        self._answered += 1
        self._first_answered = self._first_answered or task
        if last != self._first_answered.prompt[-1]:
            self._answers_differ = True

    def _is_whole_answer(self, text: str, columns: dict[str, Any]) -> bool:
        """In a `prompt`, a last assistant's message is a prefill by convention, so there it must give the answer."""
        if _LEFT_OPEN.search(text):
            return False
        end = text[-END_OF_ANSWER:]
        if _FINAL_ANSWER.search(end):
            return True
        for name in ANSWER_COLUMNS:
            answer = cell_text(columns.get(name)).rstrip(".")
            if answer and text.rstrip().rstrip(".").endswith(answer):
                return True
        is_conversation = self._source.prompt_field not in (None, "prompt") or columns.keys() & CONVERSATION_COLUMNS
        return bool(is_conversation and _FINISHED.search(end))

    def report(self) -> None:
        key, rows = self._source.key, f"{self._rows:,} rows"
        if self._has_images and (task := self._first_unread):
            column = unread_image_column(task.columns) or ""
            raise UserError(
                f"{task.origin}: `{column}` is {task.columns[column]!r:.80}, which is no image, although other rows "
                "have one there. Correct it, or leave it empty for a row of text alone."
            )
        # A prefill is often the same in every row, and answers are not.
        if self._first_answered and self._answers_differ and self._answered > self._rows / 2:
            column = self._source.prompt_field or "prompt"
            log.warning(
                f"`{key}`: {self._answered:,} of {rows} end in what looks like the assistant's whole answer, such as "
                f"{self._first_answered.origin}. The model would read it and go on from there. Leave it out with a "
                f'`type:` transform that returns {{"{column}": row["{column}"][:-1]}}, or add `warm_start`.'
            )
        for name, count in self._unused.items():
            place = f"does not reach the prompt in {count:,} of {rows}, such as {self._first_unused[name]}"
            if name == "documents":  # Such a column is often meant for a reward.
                log.info(f"`{key}`: `documents` {place}, as no chat template reads it there.")
            elif name == "tools" and self._renderer.offers_tools:
                log.warning(f"`{key}`: `tools` {place}, as the config's tools replace it. Remove one of the two.")
            else:
                shown = name if name in LIST_INPUTS else f"{VARIABLES_COLUMN}.{name}"
                log.warning(
                    f"`{key}`: `{shown}` {place}.{_nearest(name, self._renderer)} "
                    "It needs chat prompts and a `chat_template` that reads it. If it is for a reward, rename it."
                )


def warn_of_unread_variables(variables: dict[str, Any], renderer: Renderer, has_chats: bool) -> None:
    for name in variables:
        if name == "chat_template":  # transformers reads this one, to choose among a tokenizer's templates.
            continue
        place = f"`trl.{VARIABLES_COLUMN}.{name}` has no effect"
        if not has_chats:
            log.warning(f"{place}, as text prompts get no chat template. Set `prompt_field`, or remove it.")
        elif name not in renderer.template_words:
            advice = _nearest(name, renderer) or " Remove it."
            log.warning(f"{place}, as the chat template does not read it.{advice}")


def _nearest(name: str, renderer: Renderer) -> str:
    return did_you_mean(name, sorted(renderer.template_words - {name}))


def _lost(task: Task, message: Message, part: str) -> UserError:
    role = message["role"]
    advice = "Move the text into another message"
    if role not in ("system", "user", "assistant", "tool"):
        advice = "Use the roles `system`, `user`, `assistant` and `tool`"
    return UserError(
        f"{task.origin}: the chat template leaves out all or part of the `{role}` message with {part!r:.60}, "
        f"so the model would not see it. {advice}, or set a `chat_template` that shows it."
    )


def _function_names(entries: Any) -> list[str]:
    """Of tools or of calls. Either may be wrapped in `function`, as in OpenAI's API."""
    if not isinstance(entries, list):
        return []
    functions = [entry.get("function") or entry for entry in entries if isinstance(entry, dict)]
    return [str(function["name"]) for function in functions if isinstance(function, dict) and "name" in function]
