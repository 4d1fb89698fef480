"""Choose the checkpoint that a run goes on from, and say what has changed since."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlcli.config.specs import OutputSpec
from rlcli.storage.checkpoints import Checkpoint, DamagedCheckpoint, numbered, open_checkpoint
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)

# Settings that say where and how a run is carried out, and not what it learns.
PRACTICAL = (
    *("output_dir", "overwrite_", "search_paths", "save", "resume_", "auto_resume", "hub_", "log", "eval"),
    *("pack_length", "pad_to_", "context_parallel", "fsdp_", "dp_", "ddp_", "gradient_checkpointing", "launcher"),
    *("ray.", "vllm.", "trl.vllm_server", "trl.log_", "use_tensorboard", "use_wandb", "wandb_", "rewards."),
    "trl.vllm_enable_sleep_mode",
)


def find_checkpoint(output: OutputSpec) -> Checkpoint | None:
    # The run's own checkpoints come first: a restarted job must not go back to the one that it was first given.
    if output.auto_resume_from_checkpoints and (checkpoint := _newest_whole(output.folder)):
        return checkpoint
    if named := output.resume_from_checkpoint:
        path = output.search.find(named)
        if path is None:
            raise UserError(f"`resume_from_checkpoint`: there is no `{named}`. Give a checkpoint's folder.")
        return open_checkpoint(path)
    if output.auto_resume_from_checkpoints:
        log.info(f"There is no checkpoint in {output.folder} to resume from, so the run starts at the beginning.")
    return None


def _newest_whole(folder: Path) -> Checkpoint | None:
    found = numbered(folder)
    for _, path in reversed(found):
        try:
            return open_checkpoint(path)
        except DamagedCheckpoint as damage:
            log.warning(str(damage))
    if found:
        raise UserError(f"No checkpoint in {folder} is whole. Choose another `output_dir`, or start anew.")
    return None


def report_changes(checkpoint: Checkpoint, settings: dict[str, Any], data_fingerprint: str) -> None:
    progress = checkpoint.progress
    log.info(f"Resuming after step {progress.step} from {checkpoint.path}.")
    if progress.step > settings["max_steps"]:
        raise UserError(f"{checkpoint.path} is beyond this run's {settings['max_steps']} steps. Raise `max_steps`.")
    if progress.data_fingerprint != data_fingerprint:
        log.warning("The training data has changed since the checkpoint, so prompts may be repeated or skipped.")
    before, now = dict(_flat(progress.config)), dict(_flat(settings))
    changes = [
        f"{key} {before[key]} -> {value}"
        for key, value in now.items()
        if before.get(key, value) != value and not key.startswith(PRACTICAL)
    ]
    if changes:
        log.warning(f"Settings have changed since the checkpoint: {'; '.join(changes)}.")
    if not checkpoint.has_state_of(settings["optimizer"]):
        log.warning("The checkpoint has no state for this optimiser, which starts anew.")


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and not key.endswith("kwargs"):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
