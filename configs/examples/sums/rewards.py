"""The quickstart's rewards. Each gets a list of completions and returns a score for each."""

import re

NUMBER = re.compile(r"\d+(?:\.\d+)?")


def correctness(completions, question, answer, **kwargs):
    """1 if the reply ends on the sum. `question` and `answer` are columns of the dataset."""
    scores = []
    for completion, asked, expected in zip(completions, question, answer, strict=True):
        numbers = NUMBER.findall(completion[0]["content"])
        # Without this, a list of guesses would earn the reward whenever its last one is right.
        has_no_others = set(numbers) <= {expected, *NUMBER.findall(asked)}
        scores.append(float(numbers[-1:] == [expected] and has_no_others))
    return scores


def brevity(completion_ids, **kwargs):
    """From 1 for no tokens down to 0 for 20."""
    return [max(0.0, 1 - len(ids) / 20) for ids in completion_ids]
