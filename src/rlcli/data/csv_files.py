"""Read CSV and TSV as spreadsheets save it. Every cell stays text, so that `007` and `NA` survive."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from rlcli.data.records import MAX_ROW_CHARACTERS, BadRows, Record, Records, too_large
from rlcli.data.text_files import numbered_lines
from rlcli.system.errors import UserError

DELIMITERS = ",;\t|"


def read_csv(file: Path, name: str) -> Records:
    bad, rows = BadRows(), _rows(file, name)
    header_origin, header = next(rows, ("", []))
    places = _column_places(header, header_origin)
    width = max(places.values(), default=-1) + 1
    for origin, cells in rows:
        if len(cells) < width or any(cells[width:]):
            bad.add(
                f"{origin}: this row has {len(cells)} cells, but the header ({header_origin}) names {width}. "
                "Put quotes around a cell that holds the separator, and keep only the header above the rows."
            )
        elif cells != header:  # Joined files repeat it.
            yield Record(origin, {column: cells[place] for column, place in places.items()})
    bad.raise_any()


def _column_places(header: list[str], origin: str) -> dict[str, int]:
    """A column without a name, such as pandas' index, is left out. `Answer` is also known as `answer`."""
    names = [cell.strip() for cell in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{origin}: two columns are named `{twice[0]}`. Rename one.")
    places = {name: place for place, name in enumerate(names) if name}
    return places | {name.lower(): place for name, place in places.items() if name.lower() not in places}


def _rows(file: Path, name: str) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not blank, with its first line."""
    lines = numbered_lines(file, name)
    first = next((numbered for numbered in lines if numbered[1].strip()), (1, ""))
    candidates = "\t" * (".tsv" in file.name.lower()) + DELIMITERS  # With one column, the first is taken.
    if declared := re.fullmatch(r'"?sep=(.)"?\n?', first[1]):  # Excel's way to name it.
        delimiter = declared[1]
    else:
        delimiter, lines = max(candidates, key=re.sub('"[^"]*"', "", first[1]).count), chain([first], lines)
    taken: list[tuple[int, str]] = []

    def remembered() -> Iterator[str]:
        size = 0
        for number, line in lines:
            size = len(line) + (size if taken else 0)
            taken.append((number, line))
            if size > MAX_ROW_CHARACTERS:
                raise too_large(f"{name}:{taken[0][0]}")
            yield line.removeprefix("\ufeff").removesuffix("\x1a")

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error:
            if delimiter != "\t" or len(taken) > 1:
                raise UserError(
                    f'{name}:{taken[0][0]}: a quote is left open, or stands alone in a quoted cell. Double it: "".'
                ) from None
            cells = taken[0][1].removesuffix("\n").split("\t")  # Many TSV files quote nothing.
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            written = "".join(line for _, line in taken)
            yield f"{name}:{taken[0][0]}", [_trimmed(cell, written) for cell in cells]


def _trimmed(cell: str, written: str) -> str:
    """Spaces around a cell count only within quotes."""
    bare = cell.strip()
    return cell if bare != cell and '"{}"'.format(cell.replace('"', '""')) in written else bare
