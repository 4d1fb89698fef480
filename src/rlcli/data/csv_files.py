"""The rows of a CSV or TSV file, with a word about those that are probably no rows, or not one row."""

import csv
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, tee

from rlcli.data.table import MAX_ROW_CHARACTERS, BadRows, Record, check_size
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
_SUMMARY_LABEL = re.compile(r"((grand |sub-? ?)?totals?|sum|average|mean)\s*:?", re.IGNORECASE)
_NUMBER_OR_BLANK = re.compile(r"[-+\d\s.,%$€£]*|=SUM\(.*\)")


def read_csv(lines: Iterator[str], delimiter: str, name: str) -> Iterator[Record]:
    """A column without a name, such as pandas' index, is left out. `Answer` is also known as `answer`."""
    rows = _csv_rows(lines, delimiter, name)
    header_origin, header = next(rows, ("", []))
    names = [cell.strip() for cell in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{header_origin}: two columns are named `{repeated[0]}`. Rename one.")
    places = {name: place for place, name in enumerate(names) if name}
    places |= {name.lower(): place for name, place in places.items() if name.lower() not in places}
    bad_rows, width = BadRows(), max(places.values(), default=-1) + 1
    doubts, folded_names = _Doubts(names, delimiter), _folded(names)
    for origin, cells in rows:
        folded = _folded(cells)
        if len(cells) < width or any(cells[width:]):
            bad_rows.add(
                f"{origin}: this row has {len(cells)} cells, but the header ({header_origin}) names {width}. "
                "Put quotes around a cell that holds the separator, and keep only the header above the rows."
            )
        elif folded[:width] == folded_names[:width]:  # Files that were joined repeat their header.
            continue
        elif sorted(folded[:width]) == sorted(folded_names[:width]):
            bad_rows.add(
                f"{origin}: this is the header ({header_origin}) again, but in another order, so the rows below it "
                "would be read into the wrong columns. Give them the same order, or a file of their own."
            )
        else:
            doubts.inspect(origin, cells)
            yield Record(origin, {name: cells[place] for name, place in places.items()})
    bad_rows.raise_any()
    doubts.warn()


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


class _Doubts:
    """Rows that are valid CSV, but look like a mistake. They are kept, and the first of each kind is named."""

    def __init__(self, names: list[str], delimiter: str) -> None:
        self._names = names
        self._delimiter = delimiter
        self._origins: dict[str, list[str]] = {}  # By doubt.
        self._summary_labels: set[str] = set()
        self._summary_at_end: str | None = None

    def inspect(self, origin: str, cells: list[str]) -> None:
        if self._holds_whole_rows(cells):
            self._add(
                origin,
                "a quote opens here and closes on a later line, which joins what look like several rows into one. "
                'If they are, put quotes around that cell and double its own: "".',
            )
        first = next(place for place, name in enumerate(self._names) if name)
        if len(self._names[first]) > 1 and cells[first].lower() == self._names[first].lower():
            self._add(origin, "this looks like another header, but is read as a row. Keep one table to a file.")

        # A label that comes up often is an ordinary value, such as the kind of a task.
        self._summary_at_end = None
        label, *others = [cell for cell in cells if cell] or [""]
        if len(cells) > 1 and _SUMMARY_LABEL.fullmatch(label) and all(map(_NUMBER_OR_BLANK.fullmatch, others)):
            if "total" in label.lower() and not all(cells[: len(self._names)]):
                self._add_summary(origin)
            elif label not in self._summary_labels:
                self._summary_at_end = origin
            self._summary_labels.add(label)

    def _holds_whole_rows(self, cells: list[str]) -> bool:
        """Whether each of the row's lines has as many cells as the header. In prose, a space follows a comma."""
        written = self._delimiter.join(cells)
        if "\n" not in written or len(self._names) == 1:
            return False
        if self._delimiter != "\t" and f"{self._delimiter} " in written:
            return False
        return all(line.count(self._delimiter) == len(self._names) - 1 for line in written.split("\n") if line)

    def _add_summary(self, origin: str) -> None:
        self._add(origin, "this looks like a spreadsheet's total, but is read as a row. If it is one, remove it.")

    def _add(self, origin: str, doubt: str) -> None:
        self._origins.setdefault(doubt, []).append(origin)

    def warn(self) -> None:
        if self._summary_at_end:
            self._add_summary(self._summary_at_end)
        for doubt, origins in self._origins.items():
            more = f" The same goes for {len(origins) - 1:,} more, up to {origins[-1]}." if origins[1:] else ""
            log.warning(f"{origins[0]}: {doubt}{more}")


def _csv_rows(lines: Iterator[str], delimiter: str, name: str) -> Iterator[tuple[str, list[str]]]:
    """The origin and the cells of each row that is not blank."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    # The reader does not say what was quoted, so a copy of the lines gives each row as it was written.
    lines, copies = tee(line.removeprefix("\ufeff").removesuffix("\x1a") for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        start = reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        origin, written = f"{name}:{start + 1}", "".join(islice(copies, reader.line_num - start))
        check_size(len(written), origin)
        if cells is None and delimiter == "\t" and reader.line_num == start + 1:  # Many TSV files quote nothing.
            cells = written.split("\t")
        if cells is None:
            raise UserError(f'{origin}: a quote is left open, or stands alone in a quoted cell. Double it: "".')
        is_excel_hint = start == 0 and re.fullmatch(r'"?sep=."?\n?', written)
        if any(map(str.strip, cells)) and not is_excel_hint:
            yield origin, [_trimmed(cell, written) for cell in cells]


def _trimmed(cell: str, written: str) -> str:
    """Spaces around a cell count only within quotes."""
    if cell != cell.strip() and '"' + cell.replace('"', '""') + '"' in written:
        return cell
    return cell.strip()


def find_delimiter(header: str, suffix: str) -> str:
    usual = "\t" if suffix == ".tsv" else ","
    sniffer = csv.Sniffer()
    # A column's name may hold a comma or a semicolon too, so the most frequent one is preferred.
    sniffer.preferred = sorted(usual + DELIMITERS, key=header.count, reverse=True)
    with suppress(csv.Error):  # A file of one column has no delimiter to find.
        return sniffer.sniff(header, DELIMITERS).delimiter
    return usual
