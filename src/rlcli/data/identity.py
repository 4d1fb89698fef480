"""When two rows are the same prompt, so that what is trained on never passes for held out."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlcli.data.messages import ROLE_ALIASES
from rlcli.types import Image, Message, Task


@dataclass(frozen=True)
class RunPrompts:
    """The identities of the prompts that a run trained on, and of those that `val_set_size` held out."""

    trained: NDArray[np.uint64]
    held_out: NDArray[np.uint64]


def prompt_identity(
    prompt: str | list[Message], images: Sequence[Image] = (), template_inputs: Mapping[str, Any] | None = None
) -> int:
    """A 64-bit digest of a row's own prompt. Run folders store it, so the same row must always give the same number.

    A text and a lone user message with that text are the same prompt. All runs of whitespace are alike.
    """
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    content = [list(map(_essence, prompt)), [image.digest for image in images], _canonical(template_inputs)]
    digest = hashlib.blake2b(json.dumps(content).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big")


def task_identity(task: Task) -> int:
    """An environment or an agent makes its prompt from the whole row. An empty row stands for seeds of its own."""
    inputs = task.template_inputs
    if task.player:
        inputs = {"columns": task.columns, "origin": None if task.prompt or task.columns else task.origin}
    return prompt_identity(task.prompt, task.images, inputs)


def _essence(message: Message) -> list[str]:
    """Other keys, such as an id or a weight, are not part of the prompt."""
    text = message.get("content") or ""
    if isinstance(text, list):
        text = " ".join(block.get("text", "<image>") for block in text)
    role: str = message["role"]
    return [ROLE_ALIASES.get(role, role), " ".join(text.split()), _canonical(message.get("tool_calls"))]


def _canonical(value: Any) -> str:
    """JSON with sorted keys. The first pass turns all keys into strings, which can be compared."""
    if not value:
        return ""
    return json.dumps(json.loads(json.dumps(value, skipkeys=True, default=str)), sort_keys=True)
