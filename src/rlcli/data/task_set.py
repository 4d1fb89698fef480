"""The tasks of several datasets, which stay on disk until they are read."""

import hashlib
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlcli.config.specs import DatasetSpec
from rlcli.data.prompts import as_configured, read_task
from rlcli.data.renderer import Renderer
from rlcli.data.table import Table
from rlcli.types import Task


@dataclass(frozen=True)
class TaskSet:
    """Rows of several datasets. A column that a dataset lacks is None in its tasks."""

    tables: list[tuple[DatasetSpec, Table]]
    entries: NDArray[np.int64]  # For each task: its table, its row there, and the tokens in its prompt.
    identities: NDArray[np.uint64]  # For each task, its `prompt_identity`.
    content_digest: bytes
    renderer: Renderer
    has_chats: bool  # Some prompts go through the chat template.
    most_images: int  # In one prompt.
    is_trained_on: bool = False  # An evaluation set of which no prompt is held out.

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Task:
        number, row, _ = self.entries[index].tolist()
        source, table = self.tables[number]
        task = read_task(next(table.read(row, row + 1)), source, self.renderer)
        task = as_configured(task, source, self.renderer)
        return replace(task, columns=dict.fromkeys(self.columns) | task.columns)

    @property
    def columns(self) -> list[str]:
        return list({name: None for _, table in self.tables for name in table.columns if name != "prompt"})

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.entries[:, 2]

    @property
    def dataset_numbers(self) -> NDArray[np.int64]:
        return self.entries[:, 0]

    @property
    def labels(self) -> list[str]:
        return [source.label for source, _ in self.tables]

    @property
    def shares(self) -> dict[str, float]:
        """By label. Without any, a dataset counts by its size."""
        return {source.label: source.share for source, _ in self.tables if source.share}

    @property
    def fingerprint(self) -> str:
        """Changes if any row, the template or the choice of rows does."""
        return hashlib.sha256(self.content_digest + self.entries.tobytes()).hexdigest()

    def first_of_each_dataset(self) -> list[Task]:
        return [self[index] for index in np.unique(self.dataset_numbers, return_index=True)[1].tolist()]

    def played_with(self, player: str, count: int) -> list[Task]:
        """The first tasks of an environment or an agent."""
        numbers = [
            number
            for number, (source, _) in enumerate(self.tables)
            if source.player and player.startswith(source.player)
        ]
        tasks = map(self.__getitem__, np.flatnonzero(np.isin(self.dataset_numbers, numbers)).tolist())
        return list(islice((task for task in tasks if task.player == player), count))

    def select(self, mask: NDArray[Any]) -> "TaskSet":
        return replace(self, entries=self.entries[mask], identities=self.identities[mask])
