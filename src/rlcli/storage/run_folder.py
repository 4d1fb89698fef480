"""The output folder: claimed by one run at a time, and never overwritten unasked."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from rlcli.config.specs import OutputSpec
from rlcli.config.yaml_file import Dumper
from rlcli.reporting import logs
from rlcli.reporting.model_card import CARD, is_model_card
from rlcli.reporting.thumbnails import remove_thumbnails
from rlcli.storage import checkpoint_folders
from rlcli.storage.claim import Claim
from rlcli.storage.ownership import Record, model_files, remove_model, set_aside, set_aside_together
from rlcli.system.errors import UserError
from rlcli.system.secrets import hide_in_data

MERGED = "merged"
BEFORE_THE_START = -1  # As a step to go back to: not even the first evaluation stays.
LOGS = (logs.METRICS, logs.ROLLOUTS, logs.EVALUATIONS)
# If any of these is there, the folder holds someone's work.
WEIGHTS = ("checkpoint-*", "adapter_model.*", "model*.safetensors*", "pytorch_model*")
RESULTS = (logs.METRICS, *WEIGHTS)
# These go with them. A stale adapter_config.json, for one, would make a new full model load as an adapter.
COMPANIONS = (
    *(logs.ROLLOUTS, logs.EVALUATIONS, logs.REPORT, logs.TENSORBOARD_EVENTS, logs.WANDB_RUN_ID),
    *("adapter_config.json", "config.json", "generation_config.json", "chat_template.jinja"),
)
_DRAFT = re.compile(
    r"\.(checkpoint-\d+|model|report\.html|rlcli-\w+\.(json|npz)|config\.resolved\.yaml|[0-9a-f]{32})\.partial"
)
_ROW_START = b'{"step": '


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
    """The checkpoint may be a link in the folder to another disk, or a link from elsewhere into the folder."""
    if checkpoint is None:
        return False
    homes = checkpoint.parent.resolve(), checkpoint.resolve().parent
    return folder.resolve() in homes or (folder / logs.WARM_START).resolve() in homes


def check_writable(output: OutputSpec) -> None:
    """Check that the folder can be written and holds none of the run's inputs, without making it."""
    path = output.folder
    try:
        replaced = [file.resolve() for file in (path, *_matching(path, RESULTS + COMPANIONS))]
        checkpoints = [file.resolve() for _, file in checkpoint_folders.numbered(path)]
        for key, found in output.inputs.items():
            is_data_folder = found.is_dir() and "datasets" in key
            is_in_checkpoint = any(found.resolve().is_relative_to(file) for file in checkpoints)
            if is_in_checkpoint or (not is_data_folder and found.resolve() in replaced):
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
def claim_folder(output: OutputSpec) -> Iterator[Claim]:
    check_writable(output)
    path = output.folder
    try:
        path.mkdir(parents=True, exist_ok=True)
        claim = Claim(path)
    except (OSError, ValueError) as error:
        raise _unwritable(path, error) from None
    with closing(claim):
        if not claim.try_lock():
            raise UserError(f"`output_dir`: another run is writing to {path}. Choose another folder.")
        yield claim


def is_in_use(folder: Path) -> bool:
    with closing(Claim(folder)) as claim:
        return not claim.try_lock()


# One of the next two comes last in set-up, so that a run that cannot start loses nothing.


def start_run(output: OutputSpec, settings: dict[str, Any], started_at: datetime, began_from: Path | None) -> None:
    """Clear away an earlier run. `began_from` is another run's checkpoint, if this one goes on from it."""
    folder = output.folder
    with logs.writing_to(folder):
        _clear_the_way(folder)
        if not (folder / logs.RESOLVED_CONFIG).exists():  # Other trainers write logs that look like ours.
            set_aside_together(_matching(folder, LOGS), folder / "superseded-files")
        remove_model(folder)
        remove_thumbnails(folder)
        _set_merged_aside(output)
        checkpoint_folders.remove_all(folder, Record.read(folder).started_at)
        for file in _summaries(folder) + _matching(folder, (*LOGS, logs.TENSORBOARD_EVENTS, logs.WANDB_RUN_ID)):
            file.unlink()
        Record(started_at.isoformat(), str(began_from.resolve()) if began_from else None).write(folder)
        _write_settings(folder, settings)


def resume_run(output: OutputSpec, settings: dict[str, Any], started_at: datetime, step: int, last_step: int) -> None:
    """Take the folder back to the step that the run goes on from."""
    folder = output.folder
    with logs.writing_to(folder):
        _clear_the_way(folder)
        if not step == last_logged_step(folder) == last_step:  # The result will be another one.
            if files := model_files(folder):
                set_aside_together(files + _summaries(folder), folder / "superseded-model")
            for file in _summaries(folder):
                file.unlink()
            _set_merged_aside(output)
        checkpoint_folders.set_aside_later(folder, step)
        for log in _matching(folder, LOGS):
            _cut_back(log, step)
        record = Record.read(folder)
        record.started_at = started_at.isoformat()
        record.write(folder)
        _write_settings(folder, settings)


def last_logged_step(folder: Path) -> int:
    return max((row["step"] for row in logs.History.read(folder).steps), default=0)


def _clear_the_way(folder: Path) -> None:
    """Remove what a killed run had half written, and set aside the user's files that have the names of ours."""
    for path in folder.iterdir():
        if _DRAFT.fullmatch(path.name) and not path.is_symlink():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    paths = [folder / name for name in (*LOGS, logs.RESOLVED_CONFIG, logs.REPORT)]
    others = [path for path in paths if os.path.lexists(path) and not _is_ours(path)]
    set_aside_together(others, folder / "superseded-files")


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.name in LOGS:
        with path.open("rb") as file:
            return _ROW_START.startswith(file.read(len(_ROW_START)))  # A killed run may have written even less.
    if path.name == logs.REPORT:
        return b"<title>rlcli report</title>" in path.read_bytes()
    return b"\nsearch_paths:" in path.read_bytes()


def _summaries(folder: Path) -> list[Path]:
    """The files that describe a result, and would mislead beside another."""
    return _matching(folder, [logs.REPORT, CARD] if is_model_card(folder / CARD) else [logs.REPORT])


def _set_merged_aside(output: OutputSpec) -> None:
    merged = output.folder / MERGED
    if (merged / "config.json").exists() and not input_within(merged, output):
        set_aside(merged)


def set_warm_start_aside(output: OutputSpec) -> None:
    """An earlier run's would pass for that of a run which has none."""
    folder = output.folder / logs.WARM_START
    if (folder / logs.RESOLVED_CONFIG).exists() and not input_within(folder, output):
        set_aside(folder)


def input_within(folder: Path, output: OutputSpec) -> str | None:
    """The key of something that the run reads from this folder."""
    return next((key for key, path in output.inputs.items() if path.resolve().is_relative_to(folder.resolve())), None)


def _write_settings(folder: Path, settings: dict[str, Any]) -> None:
    text = yaml.dump(hide_in_data(settings), Dumper=Dumper, sort_keys=False, allow_unicode=True)
    draft = folder / f".{logs.RESOLVED_CONFIG}.partial"
    draft.write_text(text, encoding="utf-8")
    draft.replace(folder / logs.RESOLVED_CONFIG)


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
