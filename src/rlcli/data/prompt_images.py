"""Which images a row shows to the model, and where in its messages, by the conventions of TRL and Axolotl."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlcli.config.specs import DatasetSpec, SearchPath
from rlcli.data.images import as_image, embedded_images, fetch, names_an_image
from rlcli.data.messages import is_list_of_dicts, parse_cell
from rlcli.system.errors import UserError
from rlcli.types import Image, Message

IMAGE_COLUMNS = ("images", "image")  # The first that has any wins.
MEDIA_COLUMNS = ("audio", "video", "videos")
IMAGE_BLOCKS = ("image", "image_url", "input_image")
PAYLOAD_KEYS = ("image", "image_url", "url", "path", "base64")
MARKER = "<image>"  # Datasets for LLaVA, verl and ms-swift mark an image's place in the text.

Prompt = str | list[Message]


class Media:
    """Stands for a sound, a video or a PDF, which is never decoded."""


def place_images(
    prompt: Prompt, columns: dict[str, Any], source: DatasetSpec, origin: str
) -> tuple[Prompt, tuple[Image, ...]]:
    """The prompt with an empty block `{"type": "image"}` for each image, and the images in that order."""
    search = _with_dataset_folder(source)
    in_columns = _column_images(columns, search)
    payloads = [_payload(block) for block in _blocks(prompt) if block.get("type") in IMAGE_BLOCKS]
    if not payloads and not in_columns:
        return prompt, ()
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not payloads:
        messages, payloads = _with_blocks_for(len(in_columns), messages, origin), [None] * len(in_columns)
    empty = sum(payload is None for payload in payloads)
    if empty != len(in_columns):
        raise UserError(
            f"{origin} has {empty} image block(s) without a picture, but {len(in_columns)} image(s) in `images` or "
            "`image`. Each such block takes the next image, so make the numbers equal."
        )
    values = [in_columns.pop(0) if payload is None else payload for payload in payloads]
    return list(map(_without_payloads, messages)), tuple(fetch(value, search, origin) for value in values)


def with_images_as_objects(value: Any) -> Any:
    """A column's pictures as `Image`, which a reward's worker opens."""
    if isinstance(value, list) and value and as_image(value[0]):
        return list(map(with_images_as_objects, value))
    image = as_image(value)
    return image if image and image.data else value


def unread_image_column(columns: dict[str, Any]) -> str | None:
    """For a row without images: a column that is named for them and is not empty."""
    return next((name for name in IMAGE_COLUMNS if columns.get(name) and str(columns[name]).strip() != "[]"), None)


def refuse_other_media(prompt: Prompt, row: dict[str, Any], has_images: bool, origin: str) -> None:
    """Training without them would look healthy, and teach the model to guess."""
    refusal = "but rlcli trains on text and images only"
    for block in _blocks(prompt):
        if not isinstance(block.get("text"), str) and block.get("type") != "image":
            raise UserError(f"{origin} has a part of type `{block.get('type')}`, {refusal}. Remove such rows.")
    for name, value in row.items():
        if isinstance(value, Media) or (name in MEDIA_COLUMNS and value not in (None, "", [])):
            raise UserError(f"{origin} has `{name}`, {refusal}. If it is not needed, remove that column.")
        if not has_images and any(embedded_images(value)):
            raise UserError(
                f"{origin} has a picture in `{name}`, but the model sees only those in `images` or `image`. "
                "Rename the column, or remove it if it is not needed."
            )


def _with_dataset_folder(source: DatasetSpec) -> SearchPath:
    """Paths in a dataset are usually meant from the folder that it is in."""
    local = source.search.find(source.path)
    if local is None:
        return source.search
    return SearchPath(list(dict.fromkeys([local if local.is_dir() else local.parent, *source.search.folders])))


def _column_images(columns: dict[str, Any], search: SearchPath) -> list[Any]:
    for name in IMAGE_COLUMNS:
        cell = columns.get(name)
        if isinstance(cell, str) and cell.lstrip().startswith("["):  # A list, as a CSV file holds it.
            cell = parse_cell(cell)
        values = list(cell) if isinstance(cell, list | tuple) else [cell]
        values = [_payload(value) or value if isinstance(value, dict) else value for value in values]
        if any(_is_image(value, search) for value in values):
            return [value for value in values if value is not None]
    return []


def _is_image(value: Any, search: SearchPath) -> bool:
    if isinstance(value, str | Path):
        return names_an_image(str(value).strip(), search)
    return isinstance(value, bytes) or as_image(value) is not None


def _payload(block: dict[str, Any]) -> Any:
    """Arrow gives every block the keys of all the others, so only a key with a value counts."""
    if as_image(block):
        return block
    payload = next((block[key] for key in PAYLOAD_KEYS if block.get(key)), None)
    return _payload(payload) if isinstance(payload, dict) else payload


def _with_blocks_for(count: int, messages: list[Message], origin: str) -> list[Message]:
    """At the markers, if there is one for each image. Otherwise before the text of the user's first message."""
    texts = {
        place: m["content"] for place, m in enumerate(messages) if m["role"] == "user" and m.get("content") is not None
    }
    if not texts:
        raise UserError(f"{origin} has images, but no `user` message to put them in. Add one, or an image block.")
    if sum(str(text).count(MARKER) for text in texts.values()) == count:
        parts = {place: str(text).split(MARKER) for place, text in texts.items()}
    else:
        first = min(texts)
        parts = {first: [*[""] * count, str(texts[first])]}
    return [m | {"content": list(_between_images(parts[n]))} if n in parts else m for n, m in enumerate(messages)]


def _between_images(texts: list[str]) -> Iterator[dict[str, str]]:
    for number, text in enumerate(texts):
        if number:
            yield {"type": "image"}
        if text:
            yield {"type": "text", "text": text}


def _without_payloads(message: Message) -> Message:
    if not is_list_of_dicts(message.get("content")):
        return message
    blocks = [{"type": "image"} if block.get("type") in IMAGE_BLOCKS else block for block in message["content"]]
    return message | {"content": blocks}


def _blocks(prompt: Prompt) -> list[dict[str, Any]]:
    """Only a message with more than text keeps its content as a list of blocks."""
    if isinstance(prompt, str):
        return []
    return [block for message in prompt if is_list_of_dicts(message.get("content")) for block in message["content"]]
