"""Which rows a `split` such as `train[:10%] + test` picks."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice

from rlcli.data.records import Records
from rlcli.system.errors import UserError


@dataclass(frozen=True)
class Split:
    size: int
    read: Callable[[range], Records]

    @classmethod
    def of(cls, read_all: Callable[[], Records]) -> "Split":
        """Reads everything once, since a late row may bring a new column. A row that lacks a column has None."""
        blank: dict[str, None] = {}
        size = 0
        for record in read_all():
            size += 1
            blank |= dict.fromkeys(record.row)

        def read(rows: range) -> Records:
            return (record._replace(row=blank | record.row) for record in islice(read_all(), rows.start, rows.stop))

        return cls(size, read)


def select(
    expression: str, names: Collection[str], open_split: Callable[[str], Split], place: str
) -> Iterator[tuple[Split, range]]:
    """With no `names`, as for a single file, any name means all rows."""
    for part in expression.replace(" ", "").split("+"):
        match = re.fullmatch(r"([\w.-]+)(?:\[(-?\d{1,15}%?)?:(-?\d{1,15}%?)?\])?", part)
        if not match or (names and match[1] not in names):
            raise UserError(
                f"{place} has no split `{part}`. "
                f"Use one of {list(names) or ['train']}, or a slice such as `train[:1000]` or `train[:10%]`."
            )
        split = open_split(match[1])
        start, stop = (_row_number(bound, split.size) for bound in (match[2], match[3]))
        yield split, range(split.size)[start:stop]


def _row_number(bound: str | None, rows: int) -> int | None:
    if bound is None:
        return None
    return round(int(bound[:-1]) * rows / 100) if bound.endswith("%") else int(bound)
