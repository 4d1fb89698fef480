"""A reward gets a list entry per completion, and returns a score for each."""

import re

NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def correctness(completions: list[list[dict[str, str]]], question: list[str], answer: list[str]) -> list[float]:
    """1 if the reply ends on the right number. Name any column of the data as an argument, as `answer` is here."""
    scores = []
    for messages, asked, expected in zip(completions, question, answer, strict=True):
        numbers = NUMBER.findall(messages[-1]["content"])
        has_no_guesses = set(numbers) <= {expected, *NUMBER.findall(asked)}
        scores.append(1.0 if numbers[-1:] == [expected] and has_no_guesses else 0.0)
    return scores
