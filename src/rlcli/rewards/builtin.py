"""Rewards for common jobs. Each is a factory, whose arguments are the `kwargs` of its entry in the config."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rlcli.data.cells import cell_text
from rlcli.system.errors import UserError, did_you_mean
from rlcli.types import Message

Completion = str | list[Message]
Scores = list[float | None]

_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def math_answer(column: str = "answer") -> Callable[..., Scores]:
    """1 if the completion's final answer is worked out, and mathematically equal to the column's value."""
    from rlcli.rewards.maths import score_answer  # sympy is slow to import.

    return _against(column, score_answer)


def exact_match(column: str = "answer", pattern: str | None = None, ignore_case: bool = False) -> Callable[..., Scores]:
    """1 if the completion, or the last match of `pattern` in it, is the column's value. Outer spaces do not count."""
    finder = re.compile(pattern, re.DOTALL) if pattern else None

    def score(text: str, expected: str, question: str) -> float:
        if finder:
            if not (matches := list(finder.finditer(text))):
                return 0.0
            text = matches[-1][min(finder.groups, 1)] or ""
        given, expected = text.strip(), expected.strip()
        return float(given.casefold() == expected.casefold() if ignore_case else given == expected)

    return _against(column, score)


def matches_regex(pattern: str, whole: bool = False) -> Callable[..., Scores]:
    """1 if `pattern` occurs in the completion, or matches all of it. A dot matches line breaks too."""
    compiled = re.compile(pattern, re.DOTALL)
    find = compiled.fullmatch if whole else compiled.search
    return lambda completions: [float(bool(find(_last_text(completion).strip()))) for completion in completions]


def valid_json(keys: Sequence[str] = (), allow_fence: bool = False) -> Callable[..., Scores]:
    """1 if the completion is a JSON object or array, or with `keys`, an object that has them all.

    With `allow_fence`, it may stand alone in a Markdown code fence.
    """
    wanted = {keys} if isinstance(keys, str) else set(keys)

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"JSON has no {constant}")

    def is_valid(text: str) -> bool:
        if allow_fence and (fenced := _CODE_FENCE.fullmatch(text.strip())):
            text = fenced[1]
        try:
            value = json.loads(text, parse_constant=refuse)
        except (ValueError, RecursionError):
            return False
        return wanted <= value.keys() if isinstance(value, dict) else isinstance(value, list) and not wanted

    return lambda completions: [float(is_valid(_last_text(completion))) for completion in completions]


def length(max_tokens: int, target: int = 0) -> Callable[..., Scores]:
    """1 at `target` tokens, falling in a straight line to 0 at `max_tokens`, and at no tokens."""
    if not 0 <= target < max_tokens:
        raise UserError("`target` must be at least 0, and below `max_tokens`.")

    def score(tokens: int) -> float:
        return tokens / target if tokens < target else max(0.0, (max_tokens - tokens) / (max_tokens - target))

    return lambda completion_ids: [score(len(ids)) for ids in completion_ids]


def _against(column: str, score: Callable[[str, str, str], float | None]) -> Callable[..., Scores]:
    """A row without a value in the column gets no score."""

    def reward(completions: list[Completion], **columns: Any) -> Scores:
        if column not in columns:
            raise UserError(
                f"the data has no column `{column}`.{did_you_mean(column, columns)} "
                "Name the answers' column with `kwargs: {column: ...}`."
            )
        prompts = columns.get("prompts") or [""] * len(completions)
        rows = zip(map(_last_text, completions), map(cell_text, columns[column]), map(_last_text, prompts), strict=True)
        return [score(given, expected, question) if expected else None for given, expected, question in rows]

    return reward


def _last_text(completion: Completion) -> str:
    return completion if isinstance(completion, str) else str(completion[-1].get("content") or "")
