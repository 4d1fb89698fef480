"""What a run's folder says of it: which model is its result, and where it began. This imports no numpy or torch."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlcli.config.keys import with_settings
from rlcli.config.loading import load_config
from rlcli.config.schema import Config
from rlcli.reporting.logs import RESOLVED_CONFIG, WARM_START
from rlcli.storage.checkpoint_folders import STATE_FILE, is_own, numbered
from rlcli.storage.ownership import MODEL_MARKS, Record
from rlcli.storage.run_folder import holds, last_logged_step
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)


def has_result(folder: Path) -> bool:
    """Whether the folder holds a model, and not merely that of a shorter run which has since gone on."""
    if not any((folder / name).exists() for name in MODEL_MARKS):
        return False
    if Record.read(folder).started_at:  # Then any earlier result was set aside when the run went on.
        return True
    run = stored_config(folder)
    return run is None or not 0 < last_logged_step(folder) < (run.max_steps or 0)


def newest_checkpoint(folder: Path) -> Path | None:
    started_at = Record.read(folder).started_at
    return next((path for _, path in reversed(numbered(folder)) if is_own(path, started_at)), None)


def trained_model(config: Config, use: str) -> str | None:
    """The run's result, or else the furthest that it has got. `use` says what becomes of it, as in "scored"."""
    output = Path(config.output_dir).expanduser()
    warn_of_another_start(config)
    if has_result(output):
        return str(output)
    furthest, warm_start = newest_checkpoint(output), output / WARM_START
    if not furthest and config.warm_start:
        furthest = warm_start if has_result(warm_start) else newest_checkpoint(warm_start)
    if furthest:
        name = furthest.relative_to(output)
        log.warning(f"The run in {output} has not finished, so {name} is {use}. --model names another.")
        return str(furthest)
    log.info(f"There is no trained model in {output}, so only the base model is {use}. --model names another.")
    return None


def adapter_to_merge(config: Config, named: Path | None) -> Path:
    # Not the config's own `lora_model_dir`: that is where training started, not what it made.
    adapter = named or Path(config.output_dir).expanduser()
    if not named:
        warn_of_another_start(config)
        checkpoint = newest_checkpoint(adapter) or newest_checkpoint(adapter / WARM_START)
        if checkpoint and not has_result(adapter):
            raise UserError(
                f"The run in {adapter} has not finished. Go on with `rlcli train --resume`, or merge what it has "
                f"learned so far with --lora-model-dir {checkpoint}."
            )
    if not (adapter / "adapter_config.json").exists():
        raise UserError(f"There is no adapter in {adapter}. Train first, or name one with --lora-model-dir.")
    return adapter


def rl_starting_point(config: Config) -> str | None:
    """The model or adapter that RL begins from, as far as that exists yet. None stands for `base_model`."""
    warm_start = Path(config.output_dir, WARM_START).expanduser()
    if config.warm_start and has_result(warm_start):
        return str(warm_start.resolve())
    return config.lora_model_dir


def config_or_run(path: Path, overrides: Mapping[str, Any]) -> tuple[Config, str | None]:
    """From a config file or a run's folder. For a model within that, such as `merged`, also that model."""
    if not path.is_dir():
        return load_config(path, overrides), None
    for folder, model in ((path, None), (path.resolve().parent, str(path.resolve()))):
        is_model = any((path / name).exists() for name in (*MODEL_MARKS, STATE_FILE))
        if (folder / RESOLVED_CONFIG).exists() and (model is None or is_model):
            return load_config(folder / RESOLVED_CONFIG, {"output_dir": str(folder), **overrides}), model
    raise UserError(
        f"{path} holds no run: there is no {RESOLVED_CONFIG} in it. Give a run's `output_dir`, or a config."
    )


def with_sampling(config: Config, samples: int | None, temperature: float | None) -> Config:
    """For a command that only samples. A temperature of 0 takes the likeliest token."""
    settings = {"trl.num_generations_eval": samples, "trl.temperature": temperature}
    if temperature == 0:
        settings = {"trl.num_generations_eval": samples or 1, "trl.temperature": 1, "trl.top_k": 1}
    return with_settings(config, {key: value for key, value in settings.items() if value is not None})


def require_held_out_data(config: Config, name: object) -> None:
    if not config.has_held_out_data:
        raise UserError(f"{name}: there is no evaluation data. Add `test_datasets` or `val_set_size`.")


def starting_checkpoint(config: Config) -> Path | None:
    """The checkpoint of another run that this one began from, or will."""
    folder = Path(config.output_dir).expanduser()
    record = Record.read(folder)
    if record.started_at:
        return Path(record.began_from) if record.began_from else None
    named = config.find(config.resume_from_checkpoint) if config.resume_from_checkpoint else None
    return None if holds(folder, named) else named


def warn_of_another_start(config: Config) -> None:
    """The run may have had flags that this command lacks, or the config may have been edited since."""
    if run := stored_config(Path(config.output_dir).expanduser()):
        then, now = _start(run), _start(config)
        # A relative path stays the same when the whole project moves.
        differing = [key for key in then if then[key] != now[key] and getattr(run, key) != getattr(config, key)]
        if keys := [f"`{key}: {getattr(run, key) or 'null'}`" for key in differing]:
            log.warning(f"The run began from another model than this config names. It had {' and '.join(keys)}.")


def _start(config: Config) -> dict[str, object]:
    def place(name: str | None) -> object:
        found = config.find(name) if name else None
        return found.resolve() if found else name

    return {
        "base_model": place(config.base_model),
        "revision_of_model": config.revision_of_model,
        "lora_model_dir": place(config.lora_model_dir),
        "adapter": config.adapter == "qlora",
    }


def stored_config(folder: Path) -> Config | None:
    with suppress(UserError):
        return load_config(folder / RESOLVED_CONFIG)
    return None
