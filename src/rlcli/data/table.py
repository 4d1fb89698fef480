"""Rows, each with the place that a message about it should name, and the table that keeps them on disk."""

import os
import pickle
import weakref
from array import array
from collections.abc import Iterator
from itertools import pairwise
from tempfile import TemporaryFile, gettempdir
from typing import Any, NamedTuple

from rlcli.system.errors import Problems, UserError, first_line

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_BAD_ROWS = 5


class Record(NamedTuple):
    origin: str  # Such as `train.jsonl:12`.
    row: dict[str, Any]


class BadRows(Problems):
    """Lists the first few, so that they can be fixed in one go, and stops there, so that a wrong file fails fast."""

    def add(self, *messages: str) -> None:
        super().add(*messages)
        if len(self.found) >= MAX_BAD_ROWS:
            raise UserError(*self.found[:-1], f"{self.found[-1]} Later rows were not checked.")


def check_size(characters: int, origin: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(f"{origin}: a row may have at most 16 MiB. Is a quote or bracket left open?")


class Table:
    """Rows in a temporary file. It never has a name, so not even a killed run leaves it behind.

    Rows are pickled, because Arrow's types would turn a tuple into a list and refuse a column of mixed types.
    """

    def __init__(self, records: Iterator[Record], key: str) -> None:
        self.columns: dict[str, None] = {}
        self._offsets = array("q", [0])
        try:
            with TemporaryFile() as file:
                for record in records:
                    self.columns |= dict.fromkeys(record.row)
                    self._offsets.append(self._offsets[-1] + file.write(_pickled(record)))
                self._handle = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._handle)
        except OSError as error:
            raise UserError(f"`{key}`: cannot copy its rows to {gettempdir()}: {error}. Set TMPDIR.") from None
        self.size = len(self._offsets) - 1

    def read(self, start: int, stop: int) -> Iterator[Record]:
        """A column that a row lacks is None."""
        for offset, end in pairwise(self._offsets[start : stop + 1]):
            origin, row = pickle.loads(os.pread(self._handle, end - offset, offset))
            yield Record(origin, self.columns | row)


def _pickled(record: Record) -> bytes:
    try:
        return pickle.dumps((record.origin, record.row))
    except Exception as error:  # A transform can return anything.
        raise UserError(f"{record.origin}: cannot store this row: {first_line(error)}. Use plain values.") from None
