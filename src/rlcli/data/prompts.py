"""From a row to its task: a prompt, which is text or a list of messages, and the images that go with it."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets

from rlcli.config.specs import DatasetSpec
from rlcli.data.renderer import Renderer
from rlcli.data.table import Record, check_size
from rlcli.system.errors import UserError, first_line
from rlcli.types import Image, Message, Task

IMAGE_COLUMNS = ("image", "images")
MEDIA_COLUMNS = ("audio", "video", "videos")
# A URL, the start of a PNG or JPEG file in base64, or a file's name. Other text may be the tag of a Docker image.
_NAMES_AN_IMAGE = re.compile(r"^(https?://|data:image/|iVBORw0KGgo|/9j/)|\.(png|jpe?g|gif|webp|bmp|tiff?|avif)$", re.I)
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Media:
    """Stands for a sound, a video or a PDF, which is never decoded."""


def make_task(record: Record, source: DatasetSpec, renderer: Renderer) -> Task:
    column = source.prompt_field or "prompt"
    prompt = _unpacked(record.row.get(column))
    if isinstance(prompt, str) and prompt.strip():
        if source.system_prompt or (renderer.has_template and (source.prompt_field or renderer.offers_tools)):
            prompt = [{"role": "user", "content": prompt}]
    elif messages := _as_messages(prompt):
        prompt = messages
    else:
        shown = "missing" if prompt is None else repr(prompt)
        raise UserError(
            f"{record.origin}: `{column}` is {shown:.80}. "
            "A prompt is text, or a list of messages that each have a `role` and a text `content`."
        )
    if source.system_prompt and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": source.system_prompt}, *prompt]

    # As in TRL, an image block that holds no image stands for the next one in the columns.
    columns = {name: value for name, value in record.row.items() if name != "prompt"}
    in_columns = (image for name in columns if name != column for image in find_images(columns[name], name))
    images = []
    for block in _blocks(prompt):
        if "image" in str(block.get("type")):
            images.append(next(find_images(block, "image"), None) or next(in_columns, None))
    return Task(prompt, columns, record.origin, source.path, (*filter(None, images), *in_columns))


def find_images(value: Any, column: str) -> Iterator[Image]:
    """Bytes, paths and PIL's objects count only in a column that is named for images."""
    is_expected = column in IMAGE_COLUMNS
    if isinstance(value, Image):
        yield value
    elif isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes | None):
        yield Image(value["bytes"], value["path"])
    elif isinstance(value, dict):
        yield from find_images(list(value.values()), column)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_images(item, column)
    elif is_expected and isinstance(value, bytes):
        yield Image(data=value)
    elif is_expected and isinstance(value, str | Path) and _NAMES_AN_IMAGE.search(str(value).strip()):
        yield Image(path=str(value))
    elif is_expected and type(value).__module__.startswith("PIL."):
        yield from find_images(datasets.Image().encode_example(value), column)


def refuse_media(task: Task) -> None:
    """Tasks carry images, but nothing trains on them yet."""
    refusal = "but rlcli trains on text only"
    for block in _blocks(task.prompt):
        if not isinstance(block.get("text"), str):
            raise UserError(f"{task.origin} has a part of type `{block.get('type')}`, {refusal}. Remove such rows.")
    for name, value in task.columns.items():
        is_media = isinstance(value, Media) or (name in MEDIA_COLUMNS and value not in (None, "", []))
        if is_media or (task.images and any(find_images(value, name))):
            raise UserError(f"{task.origin} has `{name}`, {refusal}. If it is not needed, remove that column.")


def prompt_text(task: Task, renderer: Renderer) -> str:
    """The prompt as the model sees it, or an error that names its row."""
    if not isinstance(task.prompt, str) and not renderer.has_template:
        raise UserError(
            f"{task.origin} is a chat prompt, but the tokenizer has no chat template. "
            "Set `chat_template`, for example to `chatml`."
        )
    try:
        text = renderer.text(task.prompt)
    except Exception as error:  # A template can raise anything.
        cause = first_line(error)
        raise UserError(
            f"{task.origin}: the chat template failed: {cause}. Change the messages or the template."
        ) from None
    check_size(len(text), task.origin)
    if half := _SURROGATE.search(text):
        raise UserError(f"{task.origin}: {half[0]!a} is half of a character, such as a cut emoji. Remove it.")
    return text


def _unpacked(value: Any) -> Any:
    """A cell of a CSV file holds messages as JSON, or as Python prints them."""
    if isinstance(value, str) and _LOOKS_LIKE_MESSAGES.match(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _as_messages(value: Any) -> list[Message] | None:
    if not _is_list_of_dicts(value):
        return None
    messages = [_without_nulls(message) for message in value]
    for message in messages:
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or not (role.strip().isascii() and role.strip().isidentifier()):
            return None
        message["role"] = role.strip().lower()  # Many templates drop a `User` message without a word.
        if _is_list_of_dicts(content):
            message["content"] = blocks = list(map(_without_nulls, message["content"]))
            if all(isinstance(block.get("text"), str) for block in blocks):
                message["content"] = "".join(block["text"] for block in blocks)
        elif not isinstance(content, str) and not message.get("tool_calls"):
            return None
    return messages if any(message.get("content") for message in messages) else None


def _blocks(prompt: str | list[Message]) -> list[dict[str, Any]]:
    """Only a message with more than text keeps its content as a list of blocks."""
    if isinstance(prompt, str):
        return []
    return [block for message in prompt if _is_list_of_dicts(message.get("content")) for block in message["content"]]


def _is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every message and block the keys of all the others."""
    return {key: value for key, value in mapping.items() if value is not None}
