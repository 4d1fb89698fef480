"""Rewards that a tiny random model earns now and then."""

import random


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def letters(completions):
    return [sum(c.isascii() and c.isalpha() for c in text_of(completion)) for completion in completions]


def low_ids(completion_ids):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def constant(completions):
    return [1.0] * len(completions)


def lottery(completions):
    return [random.random() for _ in completions]


def rarely(completions):
    return [float(random.random() < 0.15) for _ in completions]
