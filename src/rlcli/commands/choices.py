"""Settle what a config leaves open. Each choice becomes a setting, and so is recorded in config.resolved.yaml."""

import json
import logging
from dataclasses import asdict

from rlcli.config.keys import with_settings
from rlcli.config.resolve import model_spec, samples_anything, server_spec
from rlcli.config.schema import Config
from rlcli.config.specs import Schedule
from rlcli.models.lora import stored_lora
from rlcli.planning.plan import DevicePlan, visible_gpus
from rlcli.sampling.vllm.command import find_executable
from rlcli.storage.checkpoints import Checkpoint
from rlcli.training.tensor_store import PUBLISHED_NAMES_FORMAT

log = logging.getLogger(__name__)


def with_sampler_chosen(config: Config, assumes_vllm: bool = False) -> Config:
    """`trl.use_vllm` stays unset only where vLLM is at hand. There the plan uses it if it fits."""
    if config.trl.use_vllm is not None:
        return config
    if not samples_anything(config):
        return with_settings(config, {"trl.use_vllm": False})
    is_at_hand = assumes_vllm or bool(visible_gpus() and find_executable(server_spec(config, model_spec(config))))
    if config.vllm.servers or (is_at_hand and config.vllm.max_model_len):
        return with_settings(config, {"trl.use_vllm": True})
    return config if is_at_hand else with_settings(config, {"trl.use_vllm": False})


def with_adapters_own_settings(config: Config) -> Config:
    """The server and the resolved config must describe the adapter that is really trained."""
    if not config.lora_model_dir:
        return config
    lora = asdict(stored_lora(config.locate(config.lora_model_dir)))
    settings = {f"lora_{name}": value for name, value in lora.items() if f"lora_{name}" in Config.model_fields}
    return with_settings(config, settings | {f"peft_{name}": lora[name] for name in ("use_rslora", "use_dora")})


def with_stored_step_size(config: Config, checkpoint: Checkpoint) -> Config:
    """By default a step grows with the number of processes, which must not change a run halfway."""
    if checkpoint.is_warm_start:  # RL has not begun, and after plain SFT the stored size is only a default.
        return config
    stored = checkpoint.config["prompts_per_step"]
    if config.prompts_per_step not in (None, stored):
        log.warning(f"`prompts_per_step` stays {stored}, as in the checkpoint, and not {config.prompts_per_step}.")
    return with_settings(config, {"prompts_per_step": stored})


def with_stored_targets(config: Config, checkpoint: Checkpoint) -> Config:
    """On a mixture of experts, a regex once adapted more layers than it matches. Such a run goes on with them all."""
    regex, adapter = config.lora_target_modules, checkpoint.path / "adapter_config.json"
    is_same_regex = isinstance(regex, str) and regex == checkpoint.config["lora_target_modules"]
    if checkpoint.format >= PUBLISHED_NAMES_FORMAT or not is_same_regex or not adapter.exists():
        return config
    stored = json.loads(adapter.read_bytes())
    if isinstance(stored["target_modules"], str):
        return config
    weights = [name.removesuffix(".weight") for name in stored["target_parameters"] or []]
    return with_settings(config, {"lora_target_modules": sorted({*stored["target_modules"], *weights})})


def as_used(config: Config, schedule: Schedule, warm_start: Schedule | None, devices: DevicePlan) -> Config:
    """The config with its defaults worked out, in a form that works from any folder.

    The server's place and memory stay as the user gave them, so that another machine gets a plan of its own.
    """
    settings: dict[str, object] = {
        "search_paths": [str(folder) for folder in config.folders],
        "prompts_per_step": schedule.prompts_per_step,
        "max_steps": schedule.steps,
        "pack_length": devices.rows.pack_length,
        "gradient_checkpointing": devices.rows.gradient_checkpointing,
        "trl.reward_weights": config.trl.weights or None,
        "trl.use_vllm": devices.uses_vllm,
        # Running the copy must not wipe or rewind the run that it came from.
        "overwrite_output_dir": False,
        "resume_from_checkpoint": None,
    }
    if warm_start:  # Each of the two stages then works its warm-up out from its own steps.
        settings["warm_start.max_steps"] = warm_start.steps
    else:
        settings |= {"warmup_steps": schedule.warmup_steps, "warmup_ratio": None}
    return with_settings(config, settings)
