"""The output folder: claimed by one run at a time, and never overwritten unasked."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from rlcli.config.specs import OutputSpec
from rlcli.config.yaml_file import Dumper
from rlcli.reporting import logs
from rlcli.system.errors import UserError
from rlcli.system.secrets import hide_in_data

# If any of these is there, the folder holds someone's work.
WEIGHTS = ("checkpoint-*", "adapter_model.*", "model*.safetensors*", "pytorch_model*")
RESULTS = (logs.METRICS, *WEIGHTS)
DRAFTS = (".*.partial",)
# These go with them. A stale adapter_config.json, for one, would make a new full model load as an adapter.
COMPANIONS = (
    *(logs.ROLLOUTS, logs.EVALUATIONS, logs.REPORT, logs.TENSORBOARD_EVENTS, logs.WANDB_RUN_ID),
    *("adapter_config.json", "config.json", "generation_config.json", "chat_template.jinja"),
)


def check_free(output: OutputSpec, resumed_from: Path | None) -> None:
    """Refuse a folder with an earlier run's results, unless this run continues it or may replace it."""
    folder = output.folder
    if output.overwrite_output_dir or holds(folder, resumed_from):
        return
    # With --resume, logs alone are those of this run, killed before its first checkpoint.
    if found := _matching(folder, WEIGHTS if output.auto_resume_from_checkpoints else RESULTS):
        raise UserError(
            f"`output_dir`: {folder} holds an earlier run ({found[0].name}). Choose another folder, "
            "go on from a checkpoint with --resume, or replace the run with --overwrite-output-dir."
        )
    if not (folder / logs.RESOLVED_CONFIG).exists() and (found := _matching(folder, COMPANIONS)):
        raise UserError(f"`output_dir`: a run would replace {found[0]}. Move it, or choose another folder.")


def holds(folder: Path, checkpoint: Path | None) -> bool:
    return checkpoint is not None and checkpoint.resolve().parent == folder.resolve()


def check_writable(output: OutputSpec) -> None:
    """Check that the folder can be written and holds none of the run's inputs, without making it."""
    path = output.folder
    try:
        replaced = [file.resolve() for file in (path, *_matching(path, RESULTS + COMPANIONS))]
        for key, found in output.inputs.items():
            is_data_folder = found.is_dir() and "datasets" in key
            if not is_data_folder and found.resolve() in replaced:
                raise UserError(
                    f"`output_dir`: {path} holds `{key}`, which would be overwritten. Choose another folder."
                )
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except (OSError, ValueError) as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: Exception) -> UserError:
    cause = getattr(error, "strerror", None) or error
    return UserError(f"`output_dir`: cannot write to {path}: {cause}. Choose another folder.")


@contextmanager
def claim_folder(output: OutputSpec) -> Iterator[None]:
    check_writable(output)
    path = output.folder
    try:
        path.mkdir(parents=True, exist_ok=True)
        handle = os.open(path, os.O_RDONLY)
    except (OSError, ValueError) as error:
        raise _unwritable(path, error) from None
    try:
        if not _try_lock(handle):
            raise UserError(f"`output_dir`: another run is writing to {path}. Choose another folder.")
        yield
    finally:
        os.close(handle)


def is_in_use(folder: Path) -> bool:
    handle = os.open(folder, os.O_RDONLY)
    try:
        return not _try_lock(handle)
    finally:
        os.close(handle)


def _try_lock(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks, and there a run goes on without one.
        return not isinstance(error, BlockingIOError)
    return True


def start_run(folder: Path, settings: dict[str, Any], resumed_step: int | None) -> None:
    """Clear away an earlier run, or cut its logs back to the step that this one goes on from.

    This comes last in set-up, so that a run that cannot start loses nothing.
    """
    with logs.writing_to(folder):
        for file in _matching(folder, DRAFTS if resumed_step else DRAFTS + RESULTS + COMPANIONS):
            if file.is_dir() and not file.is_symlink():
                shutil.rmtree(file)
            else:
                file.unlink()
        for log in _matching(folder, (logs.METRICS, logs.ROLLOUTS, logs.EVALUATIONS)):
            _cut_back(log, resumed_step or 0)
        text = yaml.dump(hide_in_data(settings), Dumper=Dumper, sort_keys=False, allow_unicode=True)
        (folder / logs.RESOLVED_CONFIG).write_text(text, encoding="utf-8")


def _cut_back(log: Path, last_step: int) -> None:
    """Keep whole lines up to a step. A killed run may have left half a line."""
    end = 0
    with log.open("rb") as file:
        for line in file:
            step = re.match(rb'{"step": (\d+)', line)
            if step and int(step[1]) <= last_step and line.endswith(b"\n"):
                end = file.tell()
    os.truncate(log, end)


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(folder.glob(pattern))]
