"""Chat messages and a template's other inputs, from the forms in which datasets store them."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from rlcli.system.errors import UserError
from rlcli.types import Message

# ShareGPT's names, and those of a few APIs.
ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "ai": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
ANSWERING_ROLES = ("assistant", "tool")  # What follows a question is written by these.
LIST_INPUTS = ("tools", "documents")
VARIABLES_COLUMN = "chat_template_kwargs"

_ROLES = "|".join(["system", "user", "assistant", "tool", *ROLE_ALIASES])
_OPENS_WITH_MESSAGE = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_QUOTE = r"""\\?["'“”]"""  # It may be escaped, or made curly by an editor.
_WRAPPING = r"""[\s"*\[(]|array\(|<[bip]>|\x1b\[\d+m"""  # Brackets, and markup that was pasted along.
_OPENS_WITH_OBJECT = re.compile(rf"(?:{_WRAPPING})*\{{\s*{_QUOTE}")
_NAMES_A_SPEAKER = re.compile(rf"{_QUOTE}(role|from){_QUOTE}\s*:\s*{_QUOTE}({_ROLES}){_QUOTE}", re.IGNORECASE)
# Strings are matched too, and left as they are, so that nothing within one is taken for NumPy's syntax.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(?P<gap>(?<=\})\s+(?=\{))|\barray(?=\()|,\s*dtype=\w+"""
)


def looks_like_messages(text: str) -> bool:
    if _OPENS_WITH_MESSAGE.match(text):
        return True
    return bool(_OPENS_WITH_OBJECT.match(text) and _NAMES_A_SPEAKER.search(text))


def parse_cell(text: str) -> Any:
    """The value that a cell holds as JSON, or as Python or NumPy prints it. None if it is none of these."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_NUMPY_SYNTAX.sub(_as_python, text.strip()))
    return None


def _as_python(found: re.Match[str]) -> str:
    """NumPy puts no commas between the objects of an array, and wraps inner lists in `array(..., dtype=object)`."""
    if found["gap"]:
        return ", "
    return found["string"] or ""


def read_messages(value: Any, template_words: Collection[str]) -> list[Message] | None:
    """None if the value is no conversation."""
    if not is_list_of_dicts(value):
        return None
    messages = [_with_usual_keys(_without_nulls(message)) for message in value]
    for message in messages:
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or not (role.strip().isascii() and role.strip().isidentifier()):
            return None
        message["role"] = _role_for_template(role.strip().lower(), template_words)
        if is_list_of_dicts(content):
            message["content"] = blocks = list(map(_without_nulls, message["content"]))
            if all(isinstance(block.get("text"), str) for block in blocks):
                message["content"] = "".join(block["text"] for block in blocks)
        elif not isinstance(content, str) and not message.get("tool_calls"):
            return None
    if not any(message.get("content") or message.get("tool_calls") for message in messages):
        return None
    return messages


def as_conversation(cell: Any, template_words: Collection[str]) -> list[Message] | None:
    """As `read_messages`, also for a conversation that a CSV file holds as text."""
    if isinstance(cell, str) and looks_like_messages(cell):
        cell = parse_cell(cell)
    return read_messages(cell, template_words)


def _with_usual_keys(message: Message) -> Message:
    """ShareGPT has `from` and `value` in place of `role` and `content`."""
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    return message


def _role_for_template(role: str, template_words: Collection[str]) -> str:
    """A template that was written for `human`, and knows no `user`, still gets `human`."""
    usual = ROLE_ALIASES.get(role, role)
    if role in template_words and usual not in template_words:
        return role
    return usual


def read_template_inputs(row: dict[str, Any], origin: str) -> dict[str, Any]:
    """The row's `chat_template_kwargs`, `tools` and `documents`, as variables of the template.

    A column of such a name that holds something else, such as the names of tools, is an ordinary column.
    """
    inputs = {}
    variables = _structured(row, VARIABLES_COLUMN, r"\s*\{", origin)
    if isinstance(variables, dict):
        inputs = {str(name): value for name, value in _without_nulls(variables).items()}
    for name in LIST_INPUTS:
        entries = _structured(row, name, r"""\s*\[\s*\{\s*["']""", origin)
        if entries and is_list_of_dicts(entries):
            inputs[name] = without_padding(entries)
    return inputs


def _structured(row: dict[str, Any], column: str, opening: str, origin: str) -> Any:
    value = row.get(column)
    if not isinstance(value, str) or not re.match(opening, value):
        return value
    if (parsed := parse_cell(value)) is None:
        raise UserError(f"{origin}: `{column}` is not valid JSON: {value!r:.80}. Fix it, or rename the column.")
    return parsed


def text_of(message: Message) -> str:
    """Without its images."""
    content = message.get("content") or ""
    if isinstance(content, list):
        return " ".join(block["text"] for block in content if isinstance(block.get("text"), str))
    return str(content)


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every message and block the keys of all the others."""
    return {key: value for key, value in mapping.items() if value is not None}


def without_padding(value: Any) -> Any:
    """Arrow also gives every tool the parameters of all the others, as nulls. Only a `default` may mean its null."""
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None or key == "default"}
    return value


def with_readable_calls(messages: list[Message]) -> list[Message]:
    """OpenAI's format has a call's arguments as JSON text and no name on a result. Templates want both otherwise."""
    readable, unanswered = [], list[Message]()
    for message in messages:
        if message["role"] == "assistant":
            unanswered = list(map(_readable_call, message.get("tool_calls") or []))
            message = {"content": ""} | message | {"tool_calls": list(unanswered)}
            if not unanswered:
                del message["tool_calls"]
        elif message["role"] == "tool":
            own = [call for call in unanswered if call.get("id") == message.get("tool_call_id")] or unanswered
            message = {"name": own[0]["function"]["name"] if own else "tool"} | message
            unanswered = [call for call in unanswered if call is not own[0]]
        readable.append(message)
    return readable


def _readable_call(call: Any) -> Message:
    call = call if isinstance(call, dict) else {}
    function = call.get("function") or call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and isinstance(parsed := parse_cell(arguments), dict):
        arguments = parsed
    readable = {
        "type": "function",
        "function": {"name": str(function.get("name")), "arguments": without_padding(arguments)},
    }
    return readable | ({"id": call["id"]} if call.get("id") else {})
