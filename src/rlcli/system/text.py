"""Fit text into a limit."""


def shortened(text: str, limit: int, marker: str = " [...] ") -> str:
    """Both ends stay, since a question opens a text, and an answer or an error closes it."""
    if len(text) <= limit:
        return text
    return text[: limit // 2] + marker + text[len(text) - limit // 2 :]
