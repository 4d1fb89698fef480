"""Choose the checkpoint that a run goes on from, and say what has changed since."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlcli.config.schema import Config
from rlcli.storage.checkpoints import Checkpoint, newest_whole, open_checkpoint
from rlcli.system.errors import UserError
from rlcli.system.secrets import hide_in_data

log = logging.getLogger(__name__)

# Settings that say where and how a run is carried out, and not what it learns.
PRACTICAL = (
    *("output_dir", "overwrite_", "search_paths", "save", "resume_", "auto_resume", "hub_", "log", "eval"),
    *("pack_length", "pad_to_", "context_parallel", "fsdp_", "dp_", "ddp_", "gradient_checkpointing", "launcher"),
    *("ray.", "vllm.", "trl.vllm_server", "trl.log_", "use_tensorboard", "use_wandb", "wandb_", "rewards."),
    "trl.vllm_enable_sleep_mode",
)


def find_checkpoint(config: Config, folder: Path) -> Checkpoint | None:
    # The run's own checkpoints first: a restarted job must not go back to the one that it was first given.
    if config.auto_resume_from_checkpoints and (checkpoint := newest_whole(folder)):
        return checkpoint
    if named := config.resume_from_checkpoint:
        path = config.find(named)
        if path is None:
            raise UserError(f"`resume_from_checkpoint`: there is no `{named}`. Give a checkpoint's folder.")
        return open_checkpoint(path)
    if config.auto_resume_from_checkpoints:
        log.info(f"There is no checkpoint in {folder} to resume from, so the run starts at the beginning.")
    return None


def with_stored_step_size(config: Config, checkpoint: Checkpoint) -> Config:
    """By default a step grows with the number of processes, which must not change a run halfway."""
    stored = checkpoint.progress.config["prompts_per_step"]
    if config.prompts_per_step not in (None, stored):
        log.warning(f"`prompts_per_step` stays {stored}, as in the checkpoint, and not {config.prompts_per_step}.")
    return config.model_copy(update={"prompts_per_step": stored})


def report_changes(checkpoint: Checkpoint, config: Config, data_fingerprint: str) -> None:
    progress = checkpoint.progress
    log.info(f"Resuming after step {progress.step} from {checkpoint.path}.")
    if config.max_steps and progress.step > config.max_steps:
        raise UserError(f"{checkpoint.path} is beyond this run's {config.max_steps} steps. Raise `max_steps`.")
    if progress.data_fingerprint != data_fingerprint:
        log.warning("The training data has changed since the checkpoint, so prompts may be repeated or skipped.")
    before, now = dict(_flat(progress.config)), dict(_flat(stored_settings(config)))
    changes = [
        f"{key} {before[key]} -> {value}"
        for key, value in now.items()
        if before.get(key, value) != value and not key.startswith(PRACTICAL)
    ]
    if changes:
        log.warning(f"Settings have changed since the checkpoint: {'; '.join(changes)}.")
    if not keeps_optimizer(checkpoint, config):
        log.warning("The checkpoint has no state for this optimiser, which starts anew.")


def keeps_optimizer(checkpoint: Checkpoint, config: Config) -> bool:
    stored: str = checkpoint.progress.config["optimizer"]
    return checkpoint.progress.has_optimizer and stored.removesuffix("_fused") == config.optimizer.removesuffix(
        "_fused"
    )


def stored_settings(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = hide_in_data(config.model_dump(mode="json", exclude={"search_paths"}))
    return settings


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and not key.endswith("kwargs"):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
