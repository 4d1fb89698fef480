"""The forms in which rewards like an answer written, such as between tags. The audit tries each, and takes the best."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

THOUGHT, ANSWER = "\0thought\0", "\0answer\0"
SOME_THOUGHT = "Let me work this out step by step."
MOST_PARTS = 6

# Simplest first, since a tie goes to the earlier.
USUAL = [
    ANSWER,
    f"The answer is {ANSWER}.",
    f"{THOUGHT}\n#### {ANSWER}",
    f"{THOUGHT} So it is $\\boxed{{{ANSWER}}}$.",
    f"<think>{THOUGHT}</think> <answer>{ANSWER}</answer>",
]

_TAG = re.compile(r"(?<!\?P)<\\?/?([a-zA-Z_]{2,})>")
_LABEL = re.compile(r"(?:^|(?<=['\"`^]))([A-Z][A-Za-z]+(?: [A-Za-z]+)?):", re.MULTILINE)
JSON_KEY = re.compile(r"""\\?"(\w+)\\?"\s*:""")
_LIST_OF_KEYS = re.compile(r"(?i:keys|fields)\W+((?:['\"]\w+['\"],? ?(?:and )?)+)")
_HOLDS_THE_ANSWER = re.compile("answer|solution|final|result|output", re.IGNORECASE)


@dataclass(frozen=True)
class Form:
    template: str
    is_json: bool = False

    def fill(self, answer: str, thought: str = SOME_THOUGHT) -> str:
        if self.is_json:
            answer, thought = json.dumps(answer, ensure_ascii=False), json.dumps(thought)
        return self.template.replace(THOUGHT, thought).replace(ANSWER, answer)


def likely_forms(hints: list[str]) -> list[Form]:
    """`hints` are texts that may show what is wanted: the prompt, a reward's code, or the model's own attempts."""
    forms = [*map(Form, USUAL), _json_form(["answer"])]
    for hint in hints:
        forms += hinted_forms(hint)
    return list(dict.fromkeys(forms))


def hinted_forms(hint: str) -> Iterator[Form]:
    if tags := _first_few(_TAG.findall(hint)):
        slots = _slots(tags)
        yield Form("".join(f"<{tag}>{slot}</{tag}>" for tag, slot in slots))
        yield Form("".join(f"<{tag}>\n{slot}\n</{tag}>\n" for tag, slot in slots))
    if labels := _first_few(_LABEL.findall(hint)):
        yield Form("\n".join(f"{label}: {slot}" for label, slot in _slots(labels)))
    listed = re.findall(r"['\"](\w+)", " ".join(_LIST_OF_KEYS.findall(hint)))
    if keys := _first_few(listed or JSON_KEY.findall(hint)):
        yield _json_form(keys)


def _json_form(keys: list[str]) -> Form:
    return Form("{" + ", ".join(f'"{key}": {ANSWER}' for key in keys) + "}", is_json=True)


def _slots(names: list[str]) -> list[tuple[str, str]]:
    """The answer goes last, under a name that suits it. The other parts hold reasoning."""
    *others, last = sorted(names, key=lambda name: bool(_HOLDS_THE_ANSWER.search(name)))
    return [*((name, THOUGHT) for name in others), (last, ANSWER)]


def _first_few(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))[:MOST_PARTS]
