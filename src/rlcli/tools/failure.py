"""How a tool reports a failed call in words of its own. An exception would put its class's name before them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFailure:
    cause: str
