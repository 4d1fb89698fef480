"""Write checkpoints, and choose the one that a run goes on from. docs/checkpoints.md has the format."""

import json
import logging
from collections.abc import Collection, Iterator
from concurrent import futures
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rlcli.config.specs import OutputSpec
from rlcli.reporting.logs import WARM_START, writing_to
from rlcli.storage.checkpoint_draft import CheckpointDraft
from rlcli.storage.checkpoint_folders import STATE_FILE, Checksums, crc32, is_own, numbered, prune
from rlcli.storage.export import Exporter
from rlcli.storage.stored_groups import from_format_1
from rlcli.system import interrupts
from rlcli.system.background import in_background
from rlcli.system.errors import UserError, first_line
from rlcli.types import Controls

log = logging.getLogger(__name__)

FORMAT = 3
LOOP_FILE = "loop.json"

# Settings that say where and how a run is carried out, and not what it learns.
PRACTICAL = (
    *("output_dir", "overwrite_", "search_paths", "save", "resume_", "auto_resume", "hub_", "log", "eval"),
    *("pack_length", "pad_to_", "context_parallel", "fsdp_", "dp_", "ddp_", "gradient_checkpointing", "launcher"),
    *("ray.", "vllm.", "trl.vllm_server", "trl.log_", "use_tensorboard", "use_wandb", "wandb_", "rewards."),
    *("trl.vllm_enable_sleep_mode", "teacher.server", "load_best_", "early_stopping_", "torch_compile"),
    "warm_start.learning_rate",  # A warm start's checkpoint has it as `learning_rate`, which is compared.
)


class DamagedCheckpoint(UserError):
    """Files are missing or differ from those that were written."""


@dataclass(frozen=True)
class Checkpoint:
    """Where a run stands. The schedule and every random stream follow from it."""

    path: Path
    format: int
    step: int
    config: dict[str, Any]
    data_fingerprint: str
    has_optimizer: bool
    started_at: datetime  # A chat template that writes the date gets this one for the whole run.
    stream: dict[str, Any]
    controls: Controls
    input_fingerprints: dict[str, str]  # Of code and weights. Older checkpoints have none.
    is_warm_start: bool  # Its step and its place are those of the supervised steps.

    def has_state_of(self, optimizer: str) -> bool:
        stored: str = self.config["optimizer"]
        return self.has_optimizer and stored.removesuffix("_fused") == optimizer.removesuffix("_fused")


class Tensors(Protocol):
    def save(self, folder: Path, with_optimizer: bool) -> futures.Future[Checksums]: ...

    def load(self, folder: Path, stored_format: int, with_optimizer: bool) -> None: ...


@dataclass
class Checkpointer:
    """A checkpoint is written in the background, from `begin` on. `finish` must come before the next one begins."""

    output: OutputSpec
    tensors: Tensors
    exporter: Exporter
    settings: dict[str, Any]
    data_fingerprint: str
    started_at: datetime
    input_fingerprints: dict[str, str]
    is_warm_start: bool = False
    _draft: CheckpointDraft | None = field(default=None, init=False)
    _writing: futures.Future[None] | None = field(default=None, init=False)

    def begin(self, folder: Path, step: int, stream: dict[str, Any], controls: Controls) -> Path:
        """Returns where the checkpoint will be, as soon as the weights may change again."""
        assert not self.is_unfinished
        path, started_at = folder / f"checkpoint-{step}", self.started_at.isoformat()
        if is_own(path, started_at):
            return path
        progress = {
            "step": step,
            "data_position": stream["position"],
            "data_fingerprint": self.data_fingerprint,
            "has_optimizer": not self.output.save_only_model,
            "config": self.settings,
            "started_at": started_at,
            "input_fingerprints": self.input_fingerprints,
            "is_warm_start": self.is_warm_start,
        }
        loop = {
            "stream": stream,
            "beta": controls.beta,
            "entropy_coef": controls.entropy_coef,
            "is_entropy_low": controls.is_entropy_low,
        }
        with interrupts.deferred():
            draft = CheckpointDraft(path)
            with draft.begun() as hidden:
                if self.exporter.has_adapter:  # So that peft and `lora_model_dir` can load the checkpoint too.
                    self.exporter.save_adapter(hidden)
                (hidden / LOOP_FILE).write_text(json.dumps(loop, default=str))
                tensor_files = self.tensors.save(hidden, with_optimizer=not self.output.save_only_model)
            state = {"format": FORMAT, "progress": progress}
            self._draft, self._writing = draft, in_background(partial(draft.publish, tensor_files, state))
        return path

    @property
    def is_unfinished(self) -> bool:
        return self._writing is not None

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def wait(self) -> None:
        """Until nothing is being written. A failure is left for `finish` to raise."""
        if self._writing:
            futures.wait([self._writing])

    def finish(self) -> None:
        """Until the checkpoint has its name. Raises if it could not be written."""
        with interrupts.deferred():
            self.wait()
            writing, self._draft, self._writing = self._writing, None, None
            if writing:
                writing.result()

    def abandon(self) -> None:
        """A checkpoint whose tensors are still being written never gets its name."""
        if self._draft:
            self._draft.is_abandoned = True

    def prune(self, folder: Path, protected: Collection[Path]) -> None:
        with interrupts.deferred(), writing_to(folder):
            prune(folder, self.started_at.isoformat(), self.output.save_total_limit, protected)

    def load_weights(self, checkpoint: Checkpoint) -> None:
        self.tensors.load(checkpoint.path, checkpoint.format, with_optimizer=False)

    def load_tensors(self, checkpoint: Checkpoint) -> None:
        self.tensors.load(checkpoint.path, checkpoint.format, checkpoint.has_state_of(self.settings["optimizer"]))


def _checksums(folder: Path, names: list[str]) -> Checksums:
    with futures.ThreadPoolExecutor(8) as threads:
        return dict(zip(names, threads.map(crc32, [folder / name for name in names]), strict=True))


def find_checkpoint(output: OutputSpec) -> Checkpoint | None:
    # The run's own checkpoints come first: a restarted job must not go back to the one that it was first given.
    if output.auto_resume_from_checkpoints:
        for folder in (output.folder, output.folder / WARM_START):
            if checkpoint := newest_whole(folder):
                return checkpoint
    if named := output.resume_from_checkpoint:
        path = output.search.find(named)
        if path is None:
            raise UserError(f"`resume_from_checkpoint`: there is no `{named}`. Give a checkpoint's folder.")
        return open_checkpoint(path)
    if output.auto_resume_from_checkpoints:
        log.info(f"There is no checkpoint in {output.folder} to resume from, so the run starts at the beginning.")
    return None


def newest_whole(folder: Path) -> Checkpoint | None:
    found = numbered(folder)
    for step, path in reversed(found):
        try:
            checkpoint = open_checkpoint(path)
        except DamagedCheckpoint as damage:
            log.warning(str(damage))
            continue
        if checkpoint.step == step:
            return checkpoint
        log.warning(f"{path} holds step {checkpoint.step}, so it is passed over. `resume_from_checkpoint` can name it.")
    if found:
        raise UserError(f"No checkpoint in {folder} is whole. Choose another `output_dir`, or start anew.")
    return None


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        state = json.loads((path / STATE_FILE).read_text(encoding="utf-8"))
        if state["format"] > FORMAT:
            raise UserError(f"{path} has format {state['format']}, but this rlcli reads up to {FORMAT}. Upgrade it.")
        for name, checksum in _checksums(path, list(state["checksums"])).items():
            if checksum != state["checksums"][name]:
                raise ValueError(f"{name} has changed since it was written")
        return _read(path, state)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{path} is not a whole rlcli checkpoint: {first_line(error)}.") from None


def _read(path: Path, state: dict[str, Any]) -> Checkpoint:
    progress = state["progress"]
    loop: dict[str, Any] = {"loader": {"position": progress["data_position"], "jobs": []}, "beta": None}
    if (path / LOOP_FILE).exists():  # The earliest checkpoints of format 1 have none.
        loop = json.loads((path / LOOP_FILE).read_text())
    if state["format"] == 1:
        stream = from_format_1(loop["loader"], progress["step"])
        started_at = datetime.fromtimestamp((path / STATE_FILE).stat().st_mtime)
    else:
        stream, started_at = loop["stream"], datetime.fromisoformat(progress["started_at"])
    fields = {name: progress[name] for name in ("step", "config", "data_fingerprint", "has_optimizer")}
    fields["input_fingerprints"] = progress.get("input_fingerprints", {})
    fields["is_warm_start"] = progress.get("is_warm_start", False)
    controls = Controls(loop["beta"], loop.get("entropy_coef"), loop.get("is_entropy_low", False))
    return Checkpoint(path, state["format"], **fields, started_at=started_at, stream=stream, controls=controls)


def report_changes(checkpoint: Checkpoint, settings: dict[str, Any], data_fingerprint: str, last_step: int) -> None:
    subject, key = ("the warm start ", "warm_start.max_steps") if checkpoint.is_warm_start else ("", "max_steps")
    log.info(f"Resuming {subject}after step {checkpoint.step} from {checkpoint.path}.")
    if checkpoint.step > last_step:
        raise UserError(f"{checkpoint.path} is beyond this run's {last_step} steps. Raise `{key}`.")
    if checkpoint.data_fingerprint != data_fingerprint:
        log.warning("The training data has changed since the checkpoint, so prompts may be repeated or skipped.")
    before = dict(_flat(checkpoint.config))
    changes = [
        f"{key} {before[key]} -> {value}"
        for key, value in _flat(settings)
        if _differs(before.get(key, value), value) and not key.startswith(PRACTICAL)
    ]
    for section in ("teacher", "warm_start"):  # Their keys have no counterparts to compare with.
        if bool(checkpoint.config.get(section)) != bool(settings[section]):
            changes.append(f"{section} {'added' if settings[section] else 'removed'}")
    if changes:
        log.warning(f"Settings have changed since the checkpoint: {'; '.join(changes)}.")
    if not checkpoint.has_state_of(settings["optimizer"]):
        log.warning("The checkpoint has no state for this optimiser, which starts anew.")


def report_replaced_inputs(checkpoint: Checkpoint, fingerprints: dict[str, str]) -> None:
    before = checkpoint.input_fingerprints
    if replaced := [name for name, now in fingerprints.items() if before.get(name, now) != now]:
        log.warning(f"Changed since the checkpoint: {', '.join(replaced)}. The run goes on with what is there now.")


def _differs(stored: Any, now: Any) -> bool:
    """An entry of a list may have gained keys since an older release stored it."""
    if isinstance(stored, list) and isinstance(now, list):
        return len(stored) != len(now) or any(map(_differs, stored, now))
    if isinstance(stored, dict) and isinstance(now, dict):
        return any(_differs(stored.get(key), now.get(key)) for key in stored.keys() | now.keys())
    return bool(stored != now)


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and not key.endswith("kwargs"):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
