"""Rows marked `is_flat` always score 0, so that active sampling has groups to drop."""


def written(completion):
    return " ".join(message["content"] for message in completion if message["role"] == "assistant")


def closeness(completions, answer, is_flat, trainer_state, log_extra, log_metric):
    """Higher the nearer the last digit is to the answer."""
    digits = [[int(c) for c in written(completion) if c.isdigit()] for completion in completions]
    guesses = [found[-1] if found else None for found in digits]
    log_extra("guess", guesses)
    log_metric("guessed", sum(guess is not None for guess in guesses) / len(guesses))
    log_metric("scored_after_step", trainer_state.global_step)
    rows = zip(guesses, answer, is_flat, strict=True)
    return [0.0 if flat or guess is None else 1 / (1 + abs(guess - right)) for guess, right, flat in rows]


def brevity(completion_ids, is_flat):
    return [0.0 if flat else 1 - len(ids) / 32 for ids, flat in zip(completion_ids, is_flat, strict=True)]
