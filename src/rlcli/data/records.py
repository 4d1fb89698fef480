"""A dataset's rows on their way in, each with the place that a message about it should name."""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from rlcli.system.errors import UserError

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_LISTED = 5


class Record(NamedTuple):
    origin: str  # Such as `train.jsonl:12`.
    row: dict[str, Any]


Records = Iterator[Record]


def cell_text(value: Any) -> str:
    """A value as a person would write it, and nothing for a blank. A gap makes pandas save 18 as 18.0, or as NaN."""
    if isinstance(value, float):
        return "" if math.isnan(value) else format(Decimal(repr(value)).normalize(), "f")
    return "" if value is None else str(value).strip()


class Media:
    """Stands for an image, a sound or a video, which is never decoded."""


class BadRows:
    """Lists the first few, so that they can be fixed in one go, and stops there, so that a wrong file fails fast."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    def add(self, message: str) -> None:
        self._messages.append(message)
        if len(self._messages) == MAX_LISTED:
            raise UserError(*self._messages[:-1], f"{message} Later rows were not checked.")

    def raise_any(self) -> None:
        if self._messages:
            raise UserError(*self._messages)


def too_large(origin: str) -> UserError:
    return UserError(
        f"{origin}: a row may have at most {MAX_ROW_CHARACTERS // 2**20} MiB. Is a quote or bracket left open?"
    )
