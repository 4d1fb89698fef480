"""Settle what a config leaves open."""

from rlcli.commands.prepare import Inputs
from rlcli.config.schema import Config
from rlcli.models.lora import stored_adapter
from rlcli.planning.gpus import visible_gpus
from rlcli.planning.plan import DevicePlan
from rlcli.sampling.vllm.installation import find_executable


def with_sampler_chosen(config: Config, assumes_vllm: bool = False) -> Config:
    """`trl.use_vllm` stays unset only where vLLM is at hand. There the plan uses it if it fits."""
    if config.trl.use_vllm is not None:
        return config
    is_at_hand = assumes_vllm or bool(visible_gpus() and find_executable(config))
    if config.vllm.servers or (is_at_hand and config.vllm.max_model_len):
        return _with_trl(config, use_vllm=True)
    return config if is_at_hand else _with_trl(config, use_vllm=False)


def _with_trl(config: Config, **settings: object) -> Config:
    return config.model_copy(update={"trl": config.trl.model_copy(update=settings)})


def with_adapters_own_settings(config: Config) -> Config:
    """The server and the resolved config must describe the adapter that is really trained."""
    if not config.lora_model_dir:
        return config
    lora = stored_adapter(config)
    targets = lora.target_modules
    settings = {
        "lora_r": max([lora.r, *(lora.rank_pattern or {}).values()]),
        "lora_alpha": int(lora.lora_alpha),
        "lora_dropout": lora.lora_dropout,
        "lora_target_linear": False,
        "lora_target_modules": targets if targets is None or isinstance(targets, str) else sorted(targets),
        "lora_modules_to_save": lora.modules_to_save or [],
        "peft_use_rslora": lora.use_rslora,
    }
    return config.model_copy(update=settings)


def as_used(config: Config, inputs: Inputs, devices: DevicePlan) -> Config:
    """The config with its defaults worked out, in a form that works from any folder.

    The server's place and memory stay as the user gave them, so that another machine gets a plan of its own.
    """
    return _with_trl(config, reward_weights=config.trl.weights, use_vllm=devices.uses_vllm).model_copy(
        update={
            "search_paths": [str(folder) for folder in config.folders],
            "prompts_per_step": inputs.plan.prompts_per_step,
            "max_steps": inputs.plan.steps,
            "warmup_steps": inputs.plan.warmup_steps,
            "warmup_ratio": None,
            "pack_length": devices.rows.pack_length,
            "gradient_checkpointing": devices.rows.gradient_checkpointing,
            # Running the copy must not wipe or rewind the run that it came from.
            "overwrite_output_dir": False,
            "resume_from_checkpoint": None,
        }
    )
