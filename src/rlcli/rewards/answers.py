"""Guess a row's right answer from its columns. No config names that column, but a made-up completion needs it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlcli.data.cells import cell_text
from rlcli.data.messages import text_of
from rlcli.types import Task

ANSWER_COLUMN = re.compile("answer|solution|label|target|truth|expected|gold|reference|output", re.IGNORECASE)
LONGEST_VALUE = 4000
SOME_ANSWER = "42"  # For rows that hold none.
CHOICE_LETTERS = "ABCDEFGHIJ"


def possible_answers(task: Task) -> dict[str, str]:
    """By column, the values that may be the row's answer, likeliest first."""
    values = {str(name): _as_text(value) for name, value in task.columns.items()}
    prompt = message_texts(task)
    names = [name for name, value in values.items() if value and (ANSWER_COLUMN.search(name) or value not in prompt)]
    return {name: values[name] for name in sorted(names, key=lambda name: not ANSWER_COLUMN.search(name))[:3]}


def written_answers(task: Task) -> dict[str, str]:
    """The possible answers and other ways in which a reply may put them, by a name that is the same in every row."""
    answers = possible_answers(task)
    scalars = {name: task.columns[name] for name in answers if isinstance(task.columns.get(name), str | int | float)}
    choices = next((value for value in task.columns.values() if isinstance(value, list)), [])
    for name, value in scalars.items():
        if isinstance(value, int):
            answers |= {f"{name} as {way}": text for way, text in _meanings_of(value, choices)}
    if len(scalars) > 1:  # In an extraction task, each field to extract has a column.
        answers["all as JSON"] = _as_text(json.dumps(scalars, ensure_ascii=False))
    return answers


def _meanings_of(label: int, choices: list[Any]) -> Iterator[tuple[str, str]]:
    """BoolQ stores "yes" as True, and MMLU stores "D" as 3, which is also the place of that choice in a list."""
    if label in (0, 1):
        yield "a word", "yes" if label else "no"
    if label in range(len(CHOICE_LETTERS)):
        yield "a letter", CHOICE_LETTERS[label]
    if label in range(len(choices)):
        yield "a choice", _as_text(choices[label])


def final_part(answer: str) -> str:
    """GSM8K puts its worked solution first."""
    return answer.rpartition("####")[2].strip()


def message_texts(task: Task) -> list[str]:
    if isinstance(task.prompt, str):
        return [task.prompt.strip()]
    return [text_of(message).strip() for message in task.prompt]


def _as_json(mapping: dict[Any, Any]) -> str:
    return json.dumps(mapping, ensure_ascii=False, skipkeys=True, default=str)


def _as_text(value: Any) -> str:
    """Of a list of accepted answers the first, and of a mapping its likeliest entry or else all as JSON."""
    if isinstance(value, dict):
        value = [value[key] for key in value if ANSWER_COLUMN.search(str(key))] or _as_json(value)
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, str | int | float):
        return ""
    return cell_text(value)[-LONGEST_VALUE:].encode(errors="replace").decode()
