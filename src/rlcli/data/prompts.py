"""From a row to its task: a prompt, which is text or a list of messages, and the images that go with it."""

from dataclasses import replace

from rlcli.config.specs import DatasetSpec
from rlcli.data.messages import looks_like_messages, parse_cell, read_messages, read_template_inputs
from rlcli.data.prompt_images import place_images, refuse_other_media, with_images_as_objects
from rlcli.data.renderer import Renderer
from rlcli.data.table import Record
from rlcli.system.errors import UserError
from rlcli.types import Message, Task


def read_task(record: Record, source: DatasetSpec, renderer: Renderer) -> Task:
    """The row as it is, without anything that the config adds to its prompt."""
    column = source.prompt_field or "prompt"
    others = {name: value for name, value in record.row.items() if name not in (column, "prompt")}
    prompt, images = place_images(_read_prompt(record, column, renderer), others, source, record.origin)
    refuse_other_media(prompt, others, bool(images), record.origin)
    columns = {name: with_images_as_objects(value) for name, value in record.row.items() if name != "prompt"}
    return Task(prompt, columns, record.origin, source.path, images, read_template_inputs(others, record.origin))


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
