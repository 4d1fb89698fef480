"""Read JSON rows one by one, a line each or in an array, with every value as it was typed.

Arrow's reader would turn some strings into dates and refuse a column of mixed types, and it names no line.
"""

import json
import re
from pathlib import Path
from typing import Any, TextIO

from rlcli.data.records import MAX_ROW_CHARACTERS, BadRows, Record, Records, too_large
from rlcli.data.text_files import check_encoding, open_text
from rlcli.system.errors import UserError

BLOCK_CHARACTERS = 2**20
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")  # Joined files have a byte-order mark halfway.
_NEXT_ROW = re.compile(r"\n(?=\{)")


def read_json(file: Path, name: str) -> Records:
    bad = BadRows()
    with open_text(file) as text:
        scanner, is_in_array = _Scanner(text, name), False
        while first := scanner.peek():
            origin = f"{name}:{scanner.line}"
            if first == ("]" if is_in_array else "["):
                is_in_array = not is_in_array
                scanner.advance(scanner.position + 1)
                continue
            try:
                row = scanner.value()
            except (ValueError, RecursionError) as error:
                bad.add(f"{origin}: {_cause(error)}. Fix or remove this row.")
                if is_in_array or not scanner.skip_row():
                    break
            else:
                if isinstance(row, dict):
                    yield Record(origin, row)
                else:
                    bad.add(f'{origin}: {row!r:.40} is no row. Write each as an object, such as {{"prompt": "..."}}.')
        bad.raise_any()
        if is_in_array:
            raise UserError(f"{name}:{scanner.line}: the file ends before its array does. Was it cut short?")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"not valid JSON ({error.msg.removesuffix(' at').lower()}, near {near!r})"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs) and (twice := [key for key, value in pairs if mapping[key] != value]):
        raise ValueError(f"`{twice[0]}` has two different values")
    return mapping


class _Scanner:
    def __init__(self, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_conflicts)
        self._text = ""
        self.position = 0
        self.line = 1

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self.position)
            self.advance(gap.end() if gap else self.position)
            if self.position < len(self._text) or not self._read_more():
                return self._text[self.position : self.position + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self.position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not is_near_end or not self._read_more():
                    raise
            else:
                if end - self.position > MAX_ROW_CHARACTERS:
                    raise too_large(f"{self._name}:{self.line}")
                self.advance(end)
                return value

    def skip_row(self) -> bool:
        if found := _NEXT_ROW.search(self._text, self.position):
            self.advance(found.end())
        return bool(found)

    def _read_more(self) -> bool:
        rest = self._text[self.position :]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise too_large(f"{self._name}:{self.line}")
        block = self._file.read(max(BLOCK_CHARACTERS, len(rest)))
        check_encoding(block, self._name, self.line + rest.count("\n"))
        self._text, self.position = rest + block, 0
        return bool(block)
