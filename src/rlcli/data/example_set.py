"""The rows that the warm start trains on: those with a response that can be written out and fits the model."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlcli.data.examples import ExampleWriter
from rlcli.data.messages import as_conversation, without_padding
from rlcli.data.table import BadRows
from rlcli.data.task_set import TaskSet
from rlcli.system.errors import UserError, did_you_mean
from rlcli.types import Group

log = logging.getLogger(__name__)

ROWS_CHECKED_FOR_NULLS = 200


@dataclass(frozen=True)
class ExampleSet:
    tasks: TaskSet
    writer: ExampleWriter
    lengths: NDArray[np.int64]  # Of each example's longest sequence, with its prompt.
    response_lengths: NDArray[np.int64]  # Of each one's longest turn.

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, index: int) -> Group:
        group = self.writer.group(self.tasks[index])
        assert group
        return group


def usable_examples(tasks: TaskSet, writer: ExampleWriter, context_length: int | None) -> ExampleSet:
    """Without a word about the rows that are left out. The set may be empty."""
    lengths, response_lengths = _measure(tasks, writer)
    is_usable = (lengths > 0) & (lengths <= (context_length or np.inf))
    return ExampleSet(tasks.select(is_usable), writer, lengths[is_usable], response_lengths[is_usable])


def training_examples(tasks: TaskSet, writer: ExampleWriter, context_length: int | None) -> ExampleSet:
    field, columns = writer.response_field, tasks.columns
    if field and field not in columns:
        raise UserError(
            f"`warm_start.response_field`: the data has no column `{field}`, only {columns!s:.300}."
            f"{did_you_mean(field, map(str, columns))} Name the column that holds the responses."
        )
    lengths, response_lengths = _measure(tasks, writer)
    is_blank, is_too_long = lengths == 0, lengths > (context_length or np.inf)
    if is_blank.all() and field:
        raise UserError(f"`warm_start.response_field`: `{field}` is empty in every training row. Fill it in.")
    if is_blank.all():
        raise UserError(
            "`warm_start`: no row has a message of the assistant's to imitate. Name the column of the responses in "
            f"`warm_start.response_field`. The data has {columns!s:.300}."
        )
    is_usable = ~is_blank & ~is_too_long
    if not is_usable.any():
        raise UserError(
            f"`warm_start`: every example is longer than the model's {context_length} tokens. Shorten them."
        )

    def left_out(is_dropped: NDArray[np.bool_], why: str) -> str:
        count, first = f"{is_dropped.sum():,} of {len(tasks):,} rows", tasks[int(is_dropped.argmax())].origin
        return f"The warm start leaves out {count} that {why}. The first is {first}."

    first_rows = map(tasks.__getitem__, range(min(len(tasks), ROWS_CHECKED_FOR_NULLS)))
    if field and (padded := next((task for task in first_rows if _has_null(task.columns[field])), None)):
        log.warning(
            f"`warm_start.response_field`: {padded.origin} has a null in `{field}`, which is trained as written. "
            "Parquet files and `Dataset` objects give each row the keys of all others. "
            "If that is why, store the JSON as text."
        )
    if is_blank.any():  # This is usual, as RL needs no responses.
        log.info(left_out(is_blank, "have no response"))
    if is_too_long.any():
        log.warning(left_out(is_too_long, f"have over {context_length} tokens"))
    return ExampleSet(tasks.select(is_usable), writer, lengths[is_usable], response_lengths[is_usable])


def _has_null(response: Any) -> bool:
    """Within an object that is trained as JSON."""
    is_json = isinstance(response, dict | list) and not as_conversation(response, ())
    return is_json and "role" not in response and without_padding(response) != response


def _measure(tasks: TaskSet, writer: ExampleWriter) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Both lengths are 0 for a row without a response."""
    lengths, response_lengths = np.zeros((2, len(tasks)), dtype=np.int64)
    bad_rows = BadRows()
    for index in range(len(tasks)):
        with bad_rows.collecting():
            if group := writer.group(tasks[index]):
                turns = group.episodes[0].turns
                lengths[index] = max(len(turn.context.ids) + len(turn.completion.ids) for turn in turns)
                response_lengths[index] = max(len(turn.completion.ids) for turn in turns)
    bad_rows.raise_any()
    return lengths, response_lengths
