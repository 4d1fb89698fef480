"""Read the rows of one file. Arrow's text readers name no line and turn `007` into 7, so `json` and `csv` do those."""

import io
import json
import lzma
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Features

from rlcli.data.csv_files import find_delimiter, read_csv
from rlcli.data.prompt_images import Media
from rlcli.data.table import MAX_ROW_CHARACTERS, BadRows, Record, check_size
from rlcli.system.errors import UserError

FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
FORMATS |= {".parquet": "parquet", ".arrow": "arrow"}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
UNREADABLE: tuple[str, ...] = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".7z", ".rar", ".pkl", ".pdf")
UNREADABLE += (".png", ".jpg", ".jpeg", ".wav", ".mp3", ".mp4")
ROWS_PER_BATCH = 250
_NOT_TEXT = re.compile("[\ud800-\udfff\x00]")
_START_OF_ROW = re.compile(r"[^\s,\[\]\ufeff\x1a]")  # Files that were joined have a byte-order mark halfway.


def format_suffix(path: Path) -> str:
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def read_file(file: IO[bytes], path: Path, name: str, format_name: str | None) -> Iterator[Record]:
    """`path` tells the compression and, unless one is given, the format. Messages call the file `name`."""
    if not format_name and format_suffix(path) in UNREADABLE:
        raise UserError(
            f"{name}: rlcli reads text rows from JSONL, JSON, CSV, TSV or Parquet. Save it as one of those."
        )
    format_name = format_name or FORMATS.get(format_suffix(path), "json")
    if format_name == "parquet":
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return read_arrow(parquet.iter_batches(ROWS_PER_BATCH), parquet.schema_arrow, name)
    stream = _decompressed(file, COMPRESSIONS.get(path.suffix.lower()))
    head = stream.peek()
    if format_name == "arrow":
        if head.startswith(b"ARROW1"):  # Arrow's file format is its stream format after an 8-byte mark.
            stream.read(8)
        batches = pa.ipc.open_stream(stream)
        return read_arrow(batches, batches.schema, name)

    # Bytes that are no text become surrogates, so that the error can name their line.
    text = io.TextIOWrapper(stream, json.detect_encoding(head), errors="surrogateescape")
    first_line = next(filter(str.strip, head.decode(text.encoding, "ignore").splitlines()), "")
    if format_name == "csv":
        return read_csv(_lines(text, name), find_delimiter(first_line, format_suffix(path)), name)
    if format_name == "text":
        lines = enumerate(_lines(text, name), 1)
        return (Record(f"{name}:{number}", {"text": line.rstrip("\n")}) for number, line in lines if line.strip())
    if first_line.strip() == "{" or first_line.lstrip().startswith("["):  # Its rows are not one to a line.
        return _read_json([_checked(text.read(), name, 1)], name)
    return _read_json(_lines(text, name), name)


def _decompressed(file: IO[bytes], compression: str | None) -> io.BufferedReader:
    if compression == "xz":  # Arrow has no codec for it.
        return io.BufferedReader(pa.input_stream(lzma.LZMAFile(file)))
    return io.BufferedReader(pa.input_stream(file, compression=compression))


def read_arrow(batches: Iterable[pa.RecordBatch], schema: pa.Schema, name: str, start: int = 0) -> Iterator[Record]:
    """Images stay as `datasets` stores them, in a dict of `bytes` and `path`."""
    features = Features.from_arrow_schema(schema)
    images = [column for column, kind in features.items() if re.search(r"\bImage\(", repr(kind))]
    media = {column: Media() for column, kind in features.items() if re.search(r"\b(Audio|Video|Pdf)\(", repr(kind))}
    others = [column for column in features if column not in [*images, *media]]
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, start + 1):
        decoded = features.decode_example({column: row[column] for column in others})
        yield Record(f"{name} row {number}", row | decoded | media)


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        check_size(len(line), f"{name}:{number}")
        yield _checked(line, name, number)


def _checked(text: str, name: str, line: int) -> str:
    if broken := _NOT_TEXT.search(text):
        line += text.count("\n", 0, broken.start())
        raise UserError(f"{name}:{line}: this is not UTF-8 text, or it has a NUL byte. Save the file as UTF-8.")
    return text


def _read_json(texts: Iterable[str], name: str) -> Iterator[Record]:
    """`texts` are a file's lines, or all of it. With `raw_decode`, each row of an array keeps its line."""
    bad_rows, decoder = BadRows(), json.JSONDecoder(object_pairs_hook=_without_conflicts)
    for line, text in enumerate(texts, 1):
        start = end = 0
        with bad_rows.collecting():
            while found := _START_OF_ROW.search(text, end):
                line += text.count("\n", start, found.start())
                origin, start = f"{name}:{line}", found.start()
                row, end = _decode_row(decoder, text, start, origin)
                yield Record(origin, row)
            if re.match(r"\s*\[", text) and "]" not in text[end:]:
                line += text.count("\n", start)
                raise UserError(f"{name}:{line}: the file ends before its array does. Was it cut short?")
    bad_rows.raise_any()


def _decode_row(decoder: json.JSONDecoder, text: str, start: int, origin: str) -> tuple[dict[str, Any], int]:
    try:
        row, end = decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at').lower()}, near {text[max(0, error.pos - 20) : error.pos + 20]!r}"
        raise UserError(
            f"{origin}: not valid JSON ({cause}). Fix this row. In JSONL, it must be on one line."
        ) from None
    except RecursionError:
        raise UserError(f"{origin}: nested too deeply. Fix or remove this row.") from None
    except ValueError as error:
        raise UserError(f"{origin}: {error}. Fix or remove this row.") from None
    check_size(end - start, origin)
    if not isinstance(row, dict):
        raise UserError(f'{origin}: {row!r:.40} is no row. Write each as an object, such as {{"prompt": "..."}}.')
    return row, end


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs) and (conflicts := [key for key, value in pairs if row[key] != value]):
        raise ValueError(f"`{conflicts[0]}` has two different values")
    return row
