"""Open a text file however it was saved: compressed or not, as UTF-8 or UTF-16, with any line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from rlcli.data.records import MAX_ROW_CHARACTERS, Record, Records, too_large
from rlcli.system.errors import UserError

COMPRESSIONS = (".gz", ".bz2", ".zst", ".lz4")
BROKEN_CHARACTER = re.compile("[\ud800-\udfff\x00]")


def open_text(file: Path) -> TextIO:
    stream = io.BufferedReader(pa.input_stream(str(file)))
    is_utf16 = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bad bytes become surrogates, so that the error can name their line.
    return io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")


def check_encoding(text: str, name: str, first_line: int) -> None:
    if broken := BROKEN_CHARACTER.search(text):
        line = first_line + text.count("\n", 0, broken.start())
        cause = "a NUL byte is no text. Remove it, or save" if broken[0] == "\x00" else "this is not UTF-8 text. Save"
        raise UserError(f"{name}:{line}: {cause} the file as UTF-8.")


def numbered_lines(file: Path, name: str) -> Iterator[tuple[int, str]]:
    with open_text(file) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            check_encoding(line, name, number)
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(f"{name}:{number}")
            yield number, line


def read_lines(file: Path, name: str) -> Records:
    lines = numbered_lines(file, name)
    return (Record(f"{name}:{number}", {"text": line.removesuffix("\n")}) for number, line in lines if line.strip())
