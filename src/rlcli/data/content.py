"""From a row to its prompt: text, or a list of messages."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlcli.config.sections import DatasetConfig
from rlcli.data.records import MAX_ROW_CHARACTERS, Media, Record, too_large
from rlcli.data.renderer import Renderer
from rlcli.system.errors import UserError, first_line
from rlcli.types import Message

MEDIA_COLUMNS = ("image", "images", "audio", "video", "videos")
TEXT_ONLY = "but rlcli trains on text only"
_SURROGATE = re.compile("[\ud800-\udfff]")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


@dataclass(frozen=True)
class PromptReader:
    source: DatasetConfig
    encoder: Renderer

    @property
    def column(self) -> str:
        return self.source.prompt_field or "prompt"

    def content(self, record: Record) -> str | list[Message]:
        value = _unpacked(record.row.get(self.column))
        system = [{"role": "system", "content": text} for text in [self.source.system_prompt] if text]
        if isinstance(value, str) and value.strip():
            is_chat = system or ((self.source.prompt_field or self.encoder.offers_tools) and self.encoder.has_template)
            return [*system, {"role": "user", "content": value}] if is_chat else value
        if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
            messages = [_as_text_message(message, record.origin) for message in value]
            if all(map(_is_message, messages)) and any(message.get("content") for message in messages):
                return messages if messages[0]["role"] == "system" else system + messages
        raise UserError(
            f"{record.origin}: `{self.column}` is {'missing' if value is None else format(repr(value), '.80')}. "
            "A prompt is text, or a list of messages that each have a `role` and a text `content`."
        )

    def text(self, record: Record) -> str:
        """The prompt as the model sees it."""
        origin, content = record.origin, self.content(record)
        for name, value in record.row.items():
            if isinstance(value, Media) or (name in MEDIA_COLUMNS and value is not None and value not in ("", [])):
                raise UserError(f"{origin} has `{name}`, {TEXT_ONLY}. If it is not needed, remove that column.")
        if not isinstance(content, str) and not self.encoder.has_template:
            raise UserError(
                f"{origin} is a chat prompt, but the tokenizer has no chat template. "
                "Set `chat_template`, for example to `chatml`."
            )
        try:
            text = self.encoder.text(content)
        except Exception as error:  # A template can raise anything.
            raise UserError(
                f"{origin}: the chat template failed: {first_line(error)}. Change the messages or the template."
            ) from None
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_large(origin)
        if half := _SURROGATE.search(text):
            raise UserError(f"{origin}: {half[0]!a} is half of a character, such as a cut emoji. Remove it.")
        return text


def _unpacked(value: Any) -> Any:
    """A table's cell holds messages as JSON, or as Python prints them."""
    if isinstance(value, str) and _LOOKS_LIKE_MESSAGES.match(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _as_text_message(message: Message, origin: str) -> Message:
    message = {key: value for key, value in message.items() if value is not None}  # Arrow gives each all keys.
    if isinstance(role := message.get("role"), str):  # Many templates drop a `User` message without a word.
        message["role"] = role.strip().lower()
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        if others := [part for part in parts if not isinstance(part.get("text"), str)]:
            raise UserError(f"{origin} has a part of type `{others[0].get('type')}`, {TEXT_ONLY}. Remove such rows.")
        message["content"] = "".join(part["text"] for part in parts)
    return message


def _is_message(message: Message) -> bool:
    has_content = isinstance(message.get("content"), str) or bool(message.get("tool_calls"))
    return has_content and isinstance(role := message.get("role"), str) and role.isascii() and role.isidentifier()
