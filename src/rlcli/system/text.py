"""Text for people to read."""


def content_as_text(content: object) -> str:
    """A message's content for people to read, with a mark for each image."""
    if not isinstance(content, list):
        return str(content)
    return "".join(block.get("text", "[image] ") if isinstance(block, dict) else str(block) for block in content)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def shortened(text: str, limit: int, marker: str = " [...] ") -> str:
    """Both ends stay, since a question opens a text, and an answer or an error closes it."""
    if len(text) <= limit:
        return text
    return text[: limit // 2] + marker + text[len(text) - limit // 2 :]
