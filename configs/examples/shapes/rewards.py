"""The counting example's reward."""

import re

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def count(completions, count, **kwargs):
    """1 if the reply names the right number and no other. It may be a word, so that only seeing earns more."""
    scores = []
    for completion, expected in zip(completions, count, strict=True):
        words = re.findall(r"[a-z]+|\d+", completion[0]["content"].lower())
        numbers = [int(word) for word in words if word.isdecimal()] + [WORDS.index(w) for w in words if w in WORDS]
        scores.append(float(set(numbers) == {expected}))
    return scores
