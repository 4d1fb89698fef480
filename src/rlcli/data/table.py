"""Rows, each with the place that a message about it should name, and the Arrow table that keeps them on disk."""

import mmap
import pickle
from collections.abc import Iterator
from itertools import islice
from tempfile import TemporaryFile, gettempdir
from typing import Any, NamedTuple

import pyarrow as pa

from rlcli.system.errors import Problems, UserError, first_line

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_BAD_ROWS = 5
ROWS_PER_BATCH = 250
# Rows are pickled, because Arrow's own types would turn a tuple into a list and refuse a column of mixed types.
SCHEMA = pa.schema({"origin": pa.string(), "row": pa.large_binary()})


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
    """A memory-mapped Arrow file. It never has a name, so not even a killed run leaves it behind."""

    def __init__(self, records: Iterator[Record], key: str) -> None:
        self.size = 0
        self.columns: dict[str, None] = {}
        try:
            with TemporaryFile() as file:
                with pa.ipc.new_file(file, SCHEMA) as writer:
                    while batch := list(islice(records, ROWS_PER_BATCH)):
                        self.size += len(batch)
                        self.columns |= {name: None for record in batch for name in record.row}
                        writer.write_batch(pa.RecordBatch.from_pylist(list(map(_stored, batch)), SCHEMA))
                file.flush()
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise UserError(f"`{key}`: cannot copy its rows to {gettempdir()}: {error}. Set TMPDIR.") from None
        self._reader = pa.ipc.open_file(pa.py_buffer(self._map))

    def read(self, start: int, stop: int) -> Iterator[Record]:
        """A column that a row lacks is None."""
        return (Record(origin, self.columns | row) for origin, row in self.read_as_stored(start, stop))

    def read_as_stored(self, start: int, stop: int) -> Iterator[Record]:
        for first in range(start - start % ROWS_PER_BATCH, stop, ROWS_PER_BATCH):
            self._map.madvise(mmap.MADV_DONTNEED)  # Pages that were read would go on counting as this process's memory.
            batch = self._reader.get_batch(first // ROWS_PER_BATCH)
            for stored in batch[max(start - first, 0) : stop - first].to_pylist():
                yield Record(stored["origin"], pickle.loads(stored["row"]))


def _stored(record: Record) -> dict[str, Any]:
    try:
        return {"origin": record.origin, "row": pickle.dumps(record.row)}
    except Exception as error:  # A transform can return anything.
        raise UserError(f"{record.origin}: cannot store this row: {first_line(error)}. Use plain values.") from None
