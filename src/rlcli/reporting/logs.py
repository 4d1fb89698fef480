"""A run's logs: writing their rows, and reading them back. docs/output.md describes the fields."""

import errno
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, TypeGuard

from pydantic_core import to_json
from safetensors import SafetensorError

from rlcli.reporting.metrics import reward_means
from rlcli.reporting.thumbnails import image_reference
from rlcli.system.errors import RunError
from rlcli.system.secrets import Secrets
from rlcli.types import Batch, Episode, TokenSequence

METRICS, ROLLOUTS, EVALUATIONS = "metrics.jsonl", "rollouts.jsonl", "eval.jsonl"
RESOLVED_CONFIG, REPORT = "config.resolved.yaml", "report.html"
TENSORBOARD_EVENTS, WANDB_RUN_ID = "runs/events.out.tfevents.*.rlcli", "wandb/rlcli-run-id"
WARM_START = "warm-start"  # A run folder of its own, within the run's.

HIDDEN_ID = -1
TOKEN_LISTS = ("prompt_ids", "completion_ids", "loss_mask")

Row = dict[str, Any]


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        advice = "Free some space, or change `output_dir`."
        if isinstance(error, FileNotFoundError):
            advice = "Was the folder moved or deleted during the run?"
        elif isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            advice = "Check its permissions, or change `output_dir`."
        raise RunError(f"Cannot write to {folder}: {error}. {advice}") from None


def append_rows(log: Path, rows: Iterable[Row]) -> None:
    secrets = Secrets.known()
    lines = [_line(row, secrets) + "\n" for row in rows]
    with writing_to(log.parent), log.open("a", encoding="utf-8") as file:
        file.writelines(lines)


def _line(row: Row, secrets: Secrets) -> str:
    line = _dumped(row)
    if secrets.has_key_in_json(line):  # Searching the finished line is much quicker than visiting each value.
        return json.dumps(_without_ids(secrets.without_keys(json.loads(line))))
    return line


def _dumped(row: Row) -> str:
    """Most of a rollout is lists of integers, which pydantic writes four times as fast as `json` does."""
    parts = []
    for are_tokens, items in groupby(row.items(), key=_is_token_list):
        fields = dict(items)
        text = to_json(fields).decode() if are_tokens else json.dumps(_as_json(fields), default=str)
        parts.append(text[1:-1])
    return "{" + ", ".join(parts) + "}"


def _is_token_list(item: tuple[str, Any]) -> bool:
    return item[0] in TOKEN_LISTS and isinstance(item[1], list)


def _without_ids(row: Row) -> Row:
    """The token ids of a rollout would spell the key that was taken out of its text."""
    for sequence in (row, *row.get("sequences", [])):
        for name in sequence.keys() & {"prompt_ids", "completion_ids"}:
            sequence[name] = [HIDDEN_ID] * len(sequence[name])
    return row


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int):  # Lists of token ids are skipped.
        return list(map(_as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def rollout_rows(step: int, batch: Batch) -> Iterator[Row]:
    secrets = Secrets.known()
    for number, group in enumerate(batch.groups):
        dataset = secrets.without_any(group.task.dataset)
        references = secrets.without_any(list(map(image_reference, group.task.images)))
        for episode in group.episodes:
            sequences = [_sequence_row(sequence, episode) for sequence in episode.sequences]
            first = sequences[0] if sequences else {"prompt_ids": [], "completion_ids": [], "loss_mask": []}
            row = {
                "step": step,
                "group": number,
                "dataset": dataset,
                "prompt": group.prompt_of(episode),
                "completion": episode.text,
                "prompt_ids": first["prompt_ids"],
                "completion_ids": first["completion_ids"],
                "finish_reason": "length" if episode.stop_reason == "length" else "stop",
                "stop_reason": episode.stop_reason,
                "rewards": episode.rewards,
                "advantage": episode.advantage,
                "policy_version": episode.policy_version,
            }
            if group.task.images:
                row["images"] = references
            if episode.messages is not None:
                row |= {"loss_mask": first["loss_mask"], "messages": episode.messages, "turns": _turn_rows(episode)}
            if len(sequences) > 1:
                row["sequences"] = sequences
            if episode.last_observation:
                row["last_observation"] = episode.last_observation
            if episode.error:
                row["error"] = episode.error
            if episode.extra:
                row["extra"] = secrets.without_any(episode.extra)
            yield row


def _sequence_row(sequence: TokenSequence, episode: Episode) -> Row:
    ids = sequence.ids
    mask = [0] * len(ids) if episode.error else sequence.loss_mask
    return {"prompt_ids": sequence.prompt.ids, "completion_ids": ids, "loss_mask": mask}


def _turn_rows(episode: Episode) -> list[Row]:
    return [
        {
            "sequence": number,
            "tokens": len(turn.completion.ids),
            "stop_reason": turn.completion.stop_reason,
            "rewards": turn.rewards,
        }
        for number, sequence in enumerate(episode.sequences)
        for turn in sequence.turns
    ]


@dataclass
class History:
    """The metrics and evaluations so far."""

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


def where_it_trained(folder: Path, is_supervised: bool) -> Path:
    """A run without RL has its logs and checkpoints in the folder of its warm start."""
    return folder / WARM_START if is_supervised and (folder / WARM_START).is_dir() else folder


def first_prompt(folder: Path) -> Any:
    """Of the logged rollouts, or None."""
    return next((row.get("prompt") for row in _rows(folder / ROLLOUTS)), None)


def _rows(log: Path) -> Iterator[Row]:
    """A run that is writing, or was killed, may have left half a line."""
    with suppress(FileNotFoundError), log.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                    yield row


def values_of(rows: Iterable[Row], key: str) -> list[float]:
    return [value for row in rows if is_number(value := row.get(key))]


def mean_of(rows: Iterable[Row], key: str) -> float | None:
    values = values_of(rows, key)
    return fmean(values) if values else None


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
