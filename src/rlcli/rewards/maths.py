"""Judge a reply to a maths question. math-verify says whether two expressions are equal, but not all are answers.

It takes "68 * 78" for 5304, and picks one number out of a list, so alone it would pay for copying and for guessing.
"""

import re
from decimal import Decimal
from typing import Any, NamedTuple

from math_verify import parse, verify

NO_ANSWER = {"n/a", "#n/a", "nan", "null", "unknown", "tbd", "-", "--", "?"}

_ANSWER_BLOCK = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3}")
_SCIENTIFIC = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?!\w)")

# These three apply to text without spaces.
_OPERATION = re.compile(r"[\d)}][-+*×÷/^][-\d({]|[!|]|\\(?!circ|text|math|left|right|approx|in\d|pi)[a-z]{2}")  # noqa: RUF001
_FRACTION = re.compile(r"-?(\d*\\frac\{-?\d+\}\{\d+\}|\d+/\d+)")
_POWER_OF_TEN = re.compile(r"-?(\d(\.\d+)?(\\times|\\cdot|\*))?10\^\{?-?\d+\}?")

_NUMBER = r"-?\$?\d+(?:[.,/]\d+)*"
_GUESSES = re.compile(rf"{_NUMBER}(?:(?:(?:, +|\n+){_NUMBER}){{2}}|,? or {_NUMBER})\D*$")
_GUESSES_CHARACTERS = 200  # Only the end of a reply is searched, which keeps a long one quick.


class _Answer(NamedTuple):
    value: Any  # A sympy expression. Of an equation, this and the text are the right side.
    text: str

    @classmethod
    def of(cls, parsed: list[Any]) -> "_Answer":
        value = parsed[0].rhs if getattr(parsed[0], "is_Equality", False) else parsed[0]
        return cls(value, _without_spaces(str(parsed[-1]).rpartition("=")[2]))

    @property
    def is_worked_out(self) -> bool:
        """As 12, 7/2, 15% and 3 * 10^8 are, and 68 * 78 and 144/12 are not."""
        if _FRACTION.fullmatch(self.text):
            return not _is_whole_quotient(self.text)
        return bool(_POWER_OF_TEN.fullmatch(self.text)) or not _OPERATION.search(self.text)


def score_answer(reply: str, expected: str, question: str) -> float | None:
    """None if `expected` holds no answer."""
    final = expected.rpartition("####")[2].strip()  # GSM8K puts its worked solution first.
    if final.casefold() in NO_ANSWER or not (gold := _parse_alone(final)):
        return None

    if blocks := _ANSWER_BLOCK.findall(reply):  # math-verify sees no number that touches a tag.
        reply = blocks[-1].strip()
    parsed = _parse_alone(reply) if blocks and not _WORD.search(reply) else parse(_in_decimals(reply))
    if not verify(gold, parsed):
        return 0.0

    given, wanted = _Answer.of(parsed), _Answer.of(gold)
    if getattr(wanted.value, "is_number", False) and wanted.is_worked_out:
        ends_on_guesses = "\\boxed" not in reply and _GUESSES.search(reply[-_GUESSES_CHARACTERS:])
        if ends_on_guesses or not given.is_worked_out:
            return 0.0
    # Whatever a question asks to simplify, expand or convert is equal to its answer.
    is_copied = _OPERATION.search(given.text) and given.text in _without_spaces(question)
    return float(not is_copied or given.text == wanted.text or given.value == wanted.value)


def _parse_alone(answer: str) -> list[Any]:
    """The expression and its text, of an answer that stands without a sentence around it."""
    answer = _in_decimals(answer)
    has_markup = "$" in answer or "\\boxed" in answer
    return list(parse(answer if has_markup else f"${answer}$") or parse(answer))


def _in_decimals(text: str) -> str:
    """math-verify would read the `e` of 1e-3 as Euler's number."""
    return _SCIENTIFIC.sub(lambda found: format(Decimal(found[0]), "f"), text)


def _is_whole_quotient(fraction: str) -> bool:
    *_, numerator, denominator = map(int, re.findall(r"\d+", fraction))
    return denominator > 0 and numerator % denominator == 0


def _without_spaces(text: str) -> str:
    return "".join(text.split())
