"""From a row to its task: a prompt, which is text or a list of messages, and the images that go with it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets

from rlcli.config.specs import DatasetSpec
from rlcli.data.messages import is_list_of_dicts, looks_like_messages, parse_cell, read_messages, read_template_inputs
from rlcli.data.renderer import Renderer
from rlcli.data.table import Record
from rlcli.system.errors import UserError
from rlcli.types import Image, Message, Task

IMAGE_COLUMNS = ("image", "images")
MEDIA_COLUMNS = ("audio", "video", "videos")
# A URL, the start of a PNG or JPEG file in base64, or a file's name. Other text may be the tag of a Docker image.
_NAMES_AN_IMAGE = re.compile(r"^(https?://|data:image/|iVBORw0KGgo|/9j/)|\.(png|jpe?g|gif|webp|bmp|tiff?|avif)$", re.I)


class Media:
    """Stands for a sound, a video or a PDF, which is never decoded."""


def read_task(record: Record, source: DatasetSpec, renderer: Renderer) -> Task:
    """The row as it is, without anything that the config adds to its prompt."""
    column = source.prompt_field or "prompt"
    prompt = _read_prompt(record, column, renderer)

    # As in TRL, an image block that holds no image stands for the next one in the columns.
    columns = {name: value for name, value in record.row.items() if name != "prompt"}
    in_columns = (image for name in columns if name != column for image in find_images(columns[name], name))
    images = []
    for block in _blocks(prompt):
        if "image" in str(block.get("type")):
            images.append(next(find_images(block, "image"), None) or next(in_columns, None))
    inputs = read_template_inputs({name: columns[name] for name in columns if name != column}, record.origin)
    return Task(prompt, columns, record.origin, source.path, (*filter(None, images), *in_columns), inputs)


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


def _blocks(prompt: str | list[Message]) -> list[dict[str, Any]]:
    """Only a message with more than text keeps its content as a list of blocks."""
    if isinstance(prompt, str):
        return []
    return [block for message in prompt if is_list_of_dicts(message.get("content")) for block in message["content"]]
