"""Where a config's keys were written, and what reading them turned up."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlcli.config.yaml_file import KeyPath

COMMAND_LINE = "command line"


def key_path(key: str) -> KeyPath:
    """`datasets[0].path` or `datasets.0.path` as `("datasets", 0, "path")`."""
    return tuple(int(part) if part.isdecimal() else part for part in re.sub(r"\[(\d+)]", r".\1", key).split("."))


def dotted(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")


def without_indices(path: KeyPath) -> str:
    return ".".join(part for part in path if isinstance(part, str))


def section_of(data: Any, path: KeyPath) -> dict[Any, Any]:
    """The mapping that holds the key, or an empty one. The schema reports sections that are not mappings."""
    for part in path[:-1]:
        is_list_entry = isinstance(data, list) and isinstance(part, int)
        if not is_list_entry and not (isinstance(data, dict) and part in data):
            return {}
        data = data[part]
    return data if isinstance(data, dict) else {}


@dataclass(frozen=True)
class Origin:
    """None of this is a setting, so none of it counts when configs are compared."""

    places: Mapping[KeyPath, str] = field(default_factory=dict, compare=False)  # Such as `config.yaml:7`.
    notes: list[str] = field(default_factory=list, compare=False)
    warnings: list[str] = field(default_factory=list, compare=False)
    for_transforms: dict[KeyPath, Any] = field(default_factory=dict, compare=False)
    objects: dict[str, Any] = field(default_factory=dict, compare=False)  # As `in_memory.py` has taken them out.

    def place_of(self, path: KeyPath) -> str | None:
        """The key's own place, or else that of the nearest section around it."""
        around = (path[:length] for length in range(len(path), -1, -1))
        return next((self.places[known] for known in around if known in self.places), None)

    def locate(self, message: str) -> str:
        """A message that starts with a key in backticks gets that key's place."""
        key = re.match(r"`([^`:]+)[`:]", message)
        if key and (place := self.place_of(key_path(key[1]))):
            return f"{place}: {message}"
        return message
