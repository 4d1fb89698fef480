"""One dataset's checked rows. They stay on disk until a step needs them."""

import hashlib
import json
import pickle
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rlcli.data.content import PromptReader
from rlcli.data.records import BadRows, Record, Records, cell_text
from rlcli.system.errors import UserError, did_you_mean, first_line
from rlcli.types import Prompt

ROWS_PER_CHUNK = 1000  # Stored fingerprints depend on this.
CHARACTERS_PER_BATCH = 2**20  # Tokenising takes about a hundred bytes for each.
MOST_CHARACTERS_PER_TOKEN = 128


class Table:
    def __init__(self, file: Path, reader: PromptReader, key: str) -> None:
        self.columns: dict[str, None] = {}
        self.lengths = array("q")
        self.blanks: Counter[str] = Counter()  # Rows without a value, by column.
        self.first_blank: dict[str, str] = {}
        self.reader = reader
        self._file = file
        self._key = key
        self._starts = array("q")

    def fill(self, records: Records, digest: "hashlib._Hash", token_limit: int | None) -> None:
        """Check, measure and store the rows. Everything that a run could see of them goes into the digest."""
        bad = BadRows()
        with self._file.open("wb") as file:
            while chunk := list(islice(records, ROWS_PER_CHUNK)):
                self.columns |= {name: None for record in chunk for name in record.row}
                self._check_prompt_column()
                texts = []
                for record in chunk:
                    self._starts.append(file.tell())
                    self._count_blanks(record)
                    try:
                        texts.append(self.reader.text(record))
                        file.write(_pickled(record))
                    except UserError as error:
                        bad.add(str(error))
                by_column = {name: [record.row.get(name) for record in chunk] for name in self.columns}
                digest.update(
                    json.dumps([texts, by_column], skipkeys=True, default=lambda v: type(v).__name__).encode()
                )
                self.lengths.extend(self._measured(texts, token_limit))
        bad.raise_any()

    def prompt(self, index: int, columns: list[str]) -> Prompt:
        record = self.record(index)
        [ids] = self.reader.encoder.encode([self.reader.text(record)])
        return Prompt(ids, self.reader.content(record), {name: record.row.get(name) for name in columns}, record.origin)

    def record(self, index: int) -> Record:
        with self._file.open("rb") as file:
            file.seek(self._starts[index])
            return Record(*pickle.load(file))

    def origins(self) -> Iterator[str]:
        with self._file.open("rb") as file:
            for _ in self._starts:
                yield pickle.load(file)[0]

    def _count_blanks(self, record: Record) -> None:
        for name in self.columns:
            if isinstance(value := record.row.get(name), str | float | None) and not cell_text(value):
                self.blanks[name] += 1
                self.first_blank.setdefault(name, record.origin)

    def _check_prompt_column(self) -> None:
        if (wanted := self.reader.column) not in self.columns:
            raise UserError(
                f"`{self._key}`: `{self.reader.source.path}` has no column `{wanted}`, "
                f"only {list(self.columns)!s:.300}.{did_you_mean(wanted, map(str, self.columns))} "
                "Name the prompt's column in `prompt_field`, or return `prompt` from a `type:` transform."
            )

    def _measured(self, texts: list[str], token_limit: int | None) -> Iterator[int]:
        """Of a text that is far beyond the limit, only the start is counted."""
        enough = token_limit and max(1, token_limit + 1) * MOST_CHARACTERS_PER_TOKEN
        batch: list[str] = []
        size = 0
        for number, text in enumerate(texts, 1):
            batch.append(text[: enough or None])
            size += len(batch[-1])
            if size > CHARACTERS_PER_BATCH or number == len(texts):
                yield from map(len, self.reader.encoder.encode(batch))
                batch, size = [], 0


def _pickled(record: Record) -> bytes:
    try:
        return pickle.dumps(tuple(record))
    except Exception as error:  # A transform can return anything.
        raise UserError(f"{record.origin}: cannot store this row: {first_line(error)}. Use plain values.") from None
