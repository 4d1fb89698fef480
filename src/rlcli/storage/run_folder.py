"""The output folder: claimed by one run at a time, and never overwritten unasked."""

import fcntl
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError

from rlcli.config.schema import Config
from rlcli.config.yaml_file import Dumper
from rlcli.system.errors import RunError, UserError
from rlcli.system.secrets import hide_in_data
from rlcli.types import Batch

METRICS, ROLLOUTS, EVALUATIONS = "metrics.jsonl", "rollouts.jsonl", "eval.jsonl"
RESOLVED_CONFIG, REPORT = "config.resolved.yaml", "report.html"
TENSORBOARD_EVENTS, WANDB_RUN_ID = "runs/events.out.tfevents.*.rlcli", "wandb/rlcli-run-id"

# If any of these is there, the folder holds someone's work.
WEIGHTS = ("checkpoint-*", "adapter_model.*", "model*.safetensors*", "pytorch_model*")
RESULTS = (METRICS, *WEIGHTS)
DRAFTS = (".*.partial",)
# These go with them. A stale adapter_config.json, for one, would make a new full model load as an adapter.
COMPANIONS = (
    *(ROLLOUTS, EVALUATIONS, REPORT, TENSORBOARD_EVENTS, WANDB_RUN_ID),
    *("adapter_config.json", "config.json", "generation_config.json", "chat_template.jinja"),
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check_free(self, config: Config, resumed_from: Path | None) -> None:
        """Refuse a folder with an earlier run's results, unless this run continues it or may replace it."""
        if config.overwrite_output_dir or self.holds(resumed_from):
            return
        # With --resume, logs alone are those of this run, killed before its first checkpoint.
        if found := _matching(self.path, WEIGHTS if config.auto_resume_from_checkpoints else RESULTS):
            raise UserError(
                f"`output_dir`: {self.path} holds an earlier run ({found[0].name}). Choose another folder, "
                "go on from a checkpoint with --resume, or replace the run with --overwrite-output-dir."
            )
        if not (self.path / RESOLVED_CONFIG).exists() and (found := _matching(self.path, COMPANIONS)):
            raise UserError(f"`output_dir`: a run would replace {found[0]}. Move it, or choose another folder.")

    def holds(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and checkpoint.resolve().parent == self.path.resolve()

    def start(self, config: Config, resumed_step: int | None) -> None:
        """Clear away an earlier run, or cut its logs back to the step that this one goes on from.

        This comes last in set-up, so that a run that cannot start loses nothing.
        """
        with self.writing():
            for file in _matching(self.path, DRAFTS if resumed_step else DRAFTS + RESULTS + COMPANIONS):
                shutil.rmtree(file) if file.is_dir() and not file.is_symlink() else file.unlink()
            for log in _matching(self.path, (METRICS, ROLLOUTS, EVALUATIONS)):
                ends = (end for end, step in _logged_steps(log) if step <= (resumed_step or 0))
                os.truncate(log, max(ends, default=0))
            settings = hide_in_data(config.as_written())
            text = yaml.dump(settings, Dumper=Dumper, sort_keys=False, allow_unicode=True)
            (self.path / RESOLVED_CONFIG).write_text(text, encoding="utf-8")

    def is_in_use(self) -> bool:
        handle = os.open(self.path, os.O_RDONLY)
        try:
            _lock(handle, self.path)
        except UserError:
            return True
        finally:
            os.close(handle)
        return False

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        lines = "".join(json.dumps(_as_json(record), default=str) + "\n" for record in records)
        with self.writing(), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(lines)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise RunError(f"Cannot write to {self.path}: {error}. Free some space, or change `output_dir`.") from None


def check_writable(config: Config) -> RunFolder:
    """Without making the folder."""
    path = Path(config.output_dir).expanduser()
    try:
        replaced = [path, *_matching(path, ("checkpoint-*", *RESULTS, *COMPANIONS))]
        for key, source in config.input_paths.items():
            found = config.find(source)
            is_data_folder = found and found.is_dir() and "datasets" in key
            if found and not is_data_folder and found.resolve() in [one.resolve() for one in replaced]:
                raise UserError(
                    f"`output_dir`: {path} holds `{key}`, which would be overwritten. Choose another folder."
                )
        tempfile.TemporaryFile(dir=next(one for one in (path, *path.absolute().parents) if one.exists())).close()
    except (OSError, ValueError) as error:
        raise _unwritable(path, error) from None
    return RunFolder(path)


def _unwritable(path: Path, error: Exception) -> UserError:
    cause = getattr(error, "strerror", None) or error
    return UserError(f"`output_dir`: cannot write to {path}: {cause}. Choose another folder.")


@contextmanager
def claim_folder(config: Config) -> Iterator[RunFolder]:
    path = check_writable(config).path
    try:
        path.mkdir(parents=True, exist_ok=True)
        handle = os.open(path, os.O_RDONLY)
    except (OSError, ValueError) as error:
        raise _unwritable(path, error) from None
    try:
        _lock(handle, path)
        yield RunFolder(path)
    finally:
        os.close(handle)


def _lock(handle: int, path: Path) -> None:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"`output_dir`: another run is writing to {path}. Choose another folder.") from None
    except OSError:
        pass  # Some network file systems have no locks.


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(folder.glob(pattern))]


def _logged_steps(log: Path) -> Iterator[tuple[int, int]]:
    """Where each whole line ends, and its step. A killed run may have left half a line."""
    with log.open("rb") as file:
        for line in file:
            if line.endswith(b"\n") and (step := re.match(rb'{"step": (\d+)', line)):
                yield file.tell(), int(step[1])


def _as_json(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int):  # Token ids need no look.
        return list(map(_as_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def rollout_records(step: int, batch: Batch) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(batch.groups):
        for rollout in group.rollouts:
            yield {
                "step": step,
                "group": number,
                "prompt": group.prompt.content,
                "completion": rollout.text,
                "prompt_ids": group.prompt.ids,
                "completion_ids": rollout.ids,
                "finish_reason": rollout.finish_reason,
                "rewards": rollout.rewards,
                "advantage": rollout.advantage,
                "policy_version": rollout.policy_version,
            } | {key: value for key in ("loss_mask", "messages", "extra") if (value := getattr(rollout, key))}
