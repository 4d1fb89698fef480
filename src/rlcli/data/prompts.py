"""From a row to its task: a prompt, which is text or a list of messages, and the images that go with it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from rlcli.config.specs import DatasetSpec
from rlcli.data.messages import (
    ANSWERING_ROLES,
    as_conversation,
    looks_like_messages,
    parse_cell,
    read_messages,
    read_template_inputs,
    text_of,
)
from rlcli.data.prompt_images import place_images, refuse_other_media, with_images_as_objects
from rlcli.data.renderer import Renderer
from rlcli.data.table import Record
from rlcli.system.errors import UserError
from rlcli.types import Message, Task

CONVERSATION_COLUMNS = ("messages", "conversation", "conversations")


def prompt_column(source: DatasetSpec, columns: Collection[str]) -> str:
    if source.prompt_field or "prompt" in columns or not source.ends_in_answers:
        return source.prompt_field or "prompt"
    return next((name for name in CONVERSATION_COLUMNS if name in columns), "prompt")


def read_task(record: Record, source: DatasetSpec, renderer: Renderer) -> Task:
    """The row as it is, without anything that the config adds to its prompt."""
    column = prompt_column(source, record.row)
    others = {name: value for name, value in record.row.items() if name not in (column, "prompt")}
    prompt: str | list[Message] = ""  # An environment or an agent may write all of it.
    answer: list[Message] = []
    if needs_prompt(source) or record.row.get(column):
        prompt = _read_prompt(record, column, renderer)
    if source.ends_in_answers:
        prompt, answer = _apart_from_answer(prompt, others, renderer)
    prompt, images = place_images(prompt, others, source, record.origin)
    refuse_other_media(prompt, others, bool(images), record.origin)
    columns = {name: with_images_as_objects(value) for name, value in record.row.items() if name != "prompt"}
    inputs = read_template_inputs(others, record.origin)
    use = source.reward_weights, _player_of(record, source)
    return Task(prompt, columns, record.origin, source.label, images, inputs, answer, *use)


def needs_prompt(source: DatasetSpec) -> bool:
    return bool(source.prompt_field or not source.player)


def _player_of(record: Record, source: DatasetSpec) -> str:
    if not source.routes:
        return source.player
    if (name := record.row.get("environment")) not in source.routes:
        raise UserError(
            f"{record.origin}: `environment` is {name!r:.80}, but `{source.player}` has {', '.join(source.routes)}. "
            "Give each row one of those names."
        )
    return f"{source.player}.{name}"


def _apart_from_answer(
    prompt: str | list[Message], others: dict[str, Any], renderer: Renderer
) -> tuple[str | list[Message], list[Message]]:
    """The prompt up to the user's last words, and what follows them. That may stand in a column of its own."""
    if isinstance(prompt, list):
        asked = [place for place, message in enumerate(prompt, 1) if message["role"] not in ANSWERING_ROLES]
        if asked and prompt[asked[-1] :]:
            return prompt[: asked[-1]], prompt[asked[-1] :]
    question = prompt if isinstance(prompt, str) else text_of(prompt[-1])
    for name in CONVERSATION_COLUMNS:
        conversation = as_conversation(others.get(name), renderer.template_words) or []
        for place, message in enumerate(conversation, 1):
            if message["role"] not in ANSWERING_ROLES and text_of(message).strip() == question.strip():
                return conversation[:place] if isinstance(prompt, str) else prompt, conversation[place:]
    return prompt, []


def _read_prompt(record: Record, column: str, renderer: Renderer) -> str | list[Message]:
    value = record.row.get(column)
    if isinstance(value, str) and looks_like_messages(value):
        if messages := read_messages(parse_cell(value), renderer.template_words):
            return messages
        raise UserError(
            f"{record.origin}: `{column}` looks like messages, but is no whole list of them: {value!r:.80}. Write it "
            'as JSON, as in [{"role": "user", "content": "..."}]. If it is meant as text, make it such a `content`.'
        )
    if isinstance(value, str) and value.strip():
        return value
    if messages := read_messages(value, renderer.template_words):
        return messages
    shown = "missing" if value is None else repr(value)
    raise UserError(
        f"{record.origin}: `{column}` is {shown:.80}. "
        "A prompt is text, or a list of messages that each have a `role` and a text `content`."
    )


def as_configured(task: Task, source: DatasetSpec, renderer: Renderer) -> Task:
    """With the config's system prompt, and as a chat if the config calls for one."""
    prompt = task.prompt
    if isinstance(prompt, str):
        uses_template = renderer.has_template and (source.prompt_field or renderer.offers_tools)
        if not uses_template and not source.system_prompt:
            return task
        prompt = [{"role": "user", "content": prompt}]
    if source.system_prompt and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": source.system_prompt}, *prompt]
    return replace(task, prompt=prompt)


def as_chat(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def opening_of(prompt: str | list[Message]) -> str | list[Message]:
    """What comes before the user's words: an empty text for a text prompt, or else a list with any system message."""
    if isinstance(prompt, str):
        return ""
    return [{"role": "system", "content": text_of(first)} for first in prompt[:1] if first["role"] == "system"]
