"""A run's metrics and evaluations so far, as diagnoses, summaries and the report read them."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, TypeGuard

from rlcli.reporting.metrics import reward_means
from rlcli.storage.run_folder import EVALUATIONS, METRICS

Row = dict[str, Any]


@dataclass
class History:
    steps: list[Row] = field(default_factory=list)
    evaluations: list[Row] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "History":
        return cls(list(_rows(folder / METRICS)), list(_rows(folder / EVALUATIONS)))

    @property
    def reward_names(self) -> list[str]:
        return list(reward_means((self.steps or self.evaluations or [{}])[-1]))

    def influence(self) -> dict[str, float]:
        """Each reward's mean share of the advantage. Nothing for a single reward."""
        shares = {name: mean_of(self.steps, f"rewards/{name}/influence") for name in self.reward_names}
        return {name: share for name, share in shares.items() if share is not None}


def values_of(rows: Iterable[Row], key: str) -> list[float]:
    return [value for row in rows if is_number(value := row.get(key))]


def mean_of(rows: Iterable[Row], key: str) -> float | None:
    values = values_of(rows, key)
    return fmean(values) if values else None


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def _rows(log: Path) -> Iterator[Row]:
    """A run that is writing, or was killed, may have left half a line."""
    with suppress(FileNotFoundError), log.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                    yield row
