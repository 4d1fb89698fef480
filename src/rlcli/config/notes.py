"""What a user should know about a valid config: above all, which of their keys do nothing."""

import logging
import re
from collections.abc import Iterator
from itertools import chain

from rlcli.config.axolotl.templates import template_note
from rlcli.config.mix import reward_lists
from rlcli.config.players import has_rewards, player_keys
from rlcli.config.schema import Config
from rlcli.config.specs import AGENT, ENVIRONMENT, FACTORY
from rlcli.config.trl_section import TrlConfig

log = logging.getLogger(__name__)

# A backslash and a letter where a line break or a tab was meant, but not LaTeX's `\\neq`, `\\right` or `\\text`.
_UNREAD_ESCAPE = re.compile(r"\\n(?!(?:abla|e|eg|eq|ewline|i|mid|oindent|ot|otin|u)\b)|\\[rt](?![a-z])")

KEYS_OF_ONE_LOSS = {
    "sapo": ["sapo_temperature_pos", "sapo_temperature_neg"],
    "vespo": ["vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"],
    "dppo": ["dppo_kl_coef"],
    "score_centering": ["num_sampler_logprobs", "score_centering_min", "score_centering_max"],
}
_CLIP = ["epsilon", "epsilon_high", "delta"]
_CORRECTION = [f"vllm_importance_sampling_{key}" for key in ("correction", "mode", "clip_min", "clip_max")]
KEYS_THAT_A_LOSS_IGNORES = {
    "sapo": _CLIP,
    "cispo": ["epsilon", "delta"],
    "vespo": [*_CLIP, "importance_sampling_level"],
    "dppo": ["delta", "importance_sampling_level", *_CORRECTION],
    "score_centering": [*_CLIP, "importance_sampling_level", *_CORRECTION],
}


def log_notes(config: Config, processes: int) -> None:
    for warning in config._origin.warnings:
        log.warning(warning)
    for warning in doubtful_values(config):
        log.warning(config._origin.locate(warning))
    for note in config_notes(config, processes):
        log.info(note)


def doubtful_values(config: Config) -> Iterator[str]:
    """Values that are valid, but seldom what was meant."""
    if config.learning_rate == 0:
        yield "`learning_rate` is 0, so the weights will not change. Raise it, for example to 1e-6."
    if config.trl.top_k == 1:
        yield "`trl.top_k` is 1, so a group's completions are all the same and nothing is learned. Raise it, or use 0."
    if config.warm_start and config.warm_start.learning_rate == 0:
        yield "`warm_start.learning_rate` is 0, so the supervised steps will change nothing. Raise it."
    if config.has_rl and config.trl.num_generations == 1 and config.teacher and has_rewards(config):
        yield "`trl.num_generations` is 1, so the rewards are logged but teach nothing. To learn from them, raise it."
    yield from _doubtful_loss(config.trl)
    texts = {f"rollout.stop[{index}]": stop for index, stop in enumerate(config.rollout.stop)}
    texts |= {f"{key}.system_prompt": source.system_prompt or "" for key, source in config.all_datasets.items()}
    for key, text in texts.items():
        if "\n" not in text and (escape := _UNREAD_ESCAPE.search(text)):
            yield (
                f"`{key}` has `{escape[0]}` as a backslash and a letter. "
                f'YAML reads an escape only in double quotes, as in "{escape[0]}".'
            )


def _doubtful_loss(trl: TrlConfig) -> Iterator[str]:
    if trl.loss_type == "luspo" and trl.importance_sampling_level != "sequence":
        yield "`trl.loss_type`: `luspo` is meant for `trl.importance_sampling_level: sequence`. Set that too."
    if trl.delta and trl.delta <= 1:
        yield "`trl.delta` is at most 1, so it stops the gradient of every unchanged token. Raise it, for example to 4."
    is_cut = trl.top_k > 0 or trl.top_p < 1 or trl.min_p > 0 or trl.repetition_penalty != 1
    if trl.loss_type == "score_centering" and is_cut:
        yield (
            "`trl.loss_type`: `score_centering` takes its expectation over the whole vocabulary, from which top-k, "
            "top-p, min-p and a repetition penalty do not sample. Remove those."
        )


def config_notes(config: Config, processes: int = 1) -> Iterator[str]:
    yield from config._origin.notes
    if note := template_note(config.chat_template):
        yield note
    idle = (
        _idle_in_sources(config),
        _overruled_keys(config, processes),
        _idle_in_loss(config),
        _idle_in_rollouts(config),
    )
    named: set[str] = set()
    for reason, keys in chain(*idle):
        if changed := [key for key in keys if _differs_from_default(config, key) and key not in named]:
            named.update(changed)
            yield f"No effect {reason}: {', '.join(changed)}."
    for index, source in enumerate(config.warm_start.datasets if config.warm_start else []):
        if source.reward_funcs or source.reward_weights:
            yield f"No effect on examples, which are not scored: the rewards of warm_start.datasets[{index}]."
        if source.environment:
            yield f"No effect on examples, which are not played: warm_start.datasets[{index}].environment."
    if config.updates_per_step > 1 and config.has_rl:
        yield (
            f"Each step makes {config.updates_per_step} updates. "
            "`max_steps` and the schedule count steps, where Axolotl counts updates."
        )


def note_without_images(config: Config) -> None:
    keys = ["processor_kwargs", "image_size", "freeze_mm_modules"]
    if changed := [key for key in keys if getattr(config, key) != Config.model_fields[key].default]:
        log.info(f"No effect without images in the data: {', '.join(changed)}.")


def _idle_in_sources(config: Config) -> Iterator[tuple[str, list[str]]]:
    """What goes unused because of where the run's signal comes from."""
    filters, lists = ["rollout.filter_zero_std", "rollout.active_sampling"], reward_lists(config).values()
    if not config.has_rl:
        of_loss = [f"trl.{key}" for key in config.trl.loss_keys]
        yield "without RL", ["teacher", "objective", "rollout.async_steps", *filters, *of_loss]
        of_steps = ["num_epochs", "prompts_per_step", "micro_batch_size", "gradient_accumulation_steps"]
        yield "beside `warm_start.max_steps` and `warm_start.examples_per_step`, which size the warm start", of_steps
    elif config.teacher:
        yield "with a `teacher`, from whom every group learns", filters
    if not any(listed.rewards for listed in lists):
        yield "without reward functions", ["rewards"]
    if not has_rewards(config):
        yield "without rewards", ["trl.scale_rewards", "objective.max_reward_clip"]
    if all(listed.key != "trl" for listed in lists):
        yield "as every dataset has its own", ["trl.reward_funcs", "trl.reward_weights"]
    of_the_run = {ENVIRONMENT, AGENT, FACTORY} - set(player_keys(config).values())
    yield "as every dataset has its own `environment`", sorted(of_the_run)
    best = ["metric_for_best_model", "greater_is_better"]
    if not config.has_held_out_data:
        yield "without evaluation data", ["load_best_model_at_end", "early_stopping_patience", *best]
    elif not config.tracks_best:
        yield "without `load_best_model_at_end` or `early_stopping_patience`", best


def _overruled_keys(config: Config, processes: int) -> Iterator[tuple[str, list[str]]]:
    trl = config.trl
    batch_keys = ["micro_batch_size", "gradient_accumulation_steps"]
    lora_keys = [key for key in Config.model_fields if key.startswith(("lora_", "peft_")) and key != "lora_model_dir"]
    if config.adapter is None:
        yield "without `adapter`", lora_keys
    elif config.lora_model_dir:
        yield "beside `lora_model_dir`", lora_keys
    if processes == 1:
        yield "with one process", ["fsdp_config.offload_params", "fsdp_config.reshard_after_forward", "ddp_timeout"]
    if config.launcher != "ray":
        yield "without `launcher: ray`", ["ray"]
    elif trl.use_vllm is False or config.chooses_servers:
        yield "unless Ray starts vLLM", ["ray.vllm_servers"]
    else:
        yield "where Ray starts vLLM", ["vllm.host", "vllm.port"]
    if config.save_strategy == "no":
        yield "with `save_strategy: no`", ["save_steps", "saves_per_epoch", "save_minutes"]
    elif config.save_steps:
        yield "beside `save_steps`", ["saves_per_epoch"]
    if not config.logs_to_wandb:
        yield "without W&B", [key for key in Config.model_fields if key.startswith("wandb_")]
    if not config.hub_model_id:
        yield "without `hub_model_id`", ["hub_private_repo"]
    if config.prompts_per_step:
        yield "beside `prompts_per_step`", [*batch_keys, "trl.generation_batch_size"]
    elif trl.generation_batch_size:
        yield "beside `trl.generation_batch_size`", batch_keys
    if config.max_steps:
        yield "beside `max_steps`", ["num_epochs"]
    if not config.optimizer.startswith("adamw"):
        yield f"on {config.optimizer}", ["adam_beta1", "adam_beta2", "adam_epsilon"]
    if config.lr_scheduler == "constant":
        yield "on the `constant` schedule", ["warmup_steps", "warmup_ratio"]
    if config.lr_scheduler in ("constant", "constant_with_warmup"):
        yield "on a constant schedule", ["lr_scheduler_kwargs"]
    if not config.has_held_out_data:
        yield "without evaluation data", ["eval_steps", "evals_per_epoch", "trl.num_generations_eval"]
    elif config.eval_steps:
        yield "beside `eval_steps`", ["evals_per_epoch"]
    if config.bf16 is False:
        yield "without `bf16`", ["trl.cast_lm_head_to_fp32"]
    if not config.image_size:
        yield "without `image_size`", ["image_resize_algorithm"]
    if not trl.log_completions:
        yield "without `trl.log_completions`", ["trl.num_completions_to_print"]


def _idle_in_loss(config: Config) -> Iterator[tuple[str, list[str]]]:
    trl = config.trl
    if config.is_gdpo:
        yield "under GDPO", ["trl.scale_rewards"]
    for loss, keys in KEYS_OF_ONE_LOSS.items():
        if trl.loss_type != loss:
            yield f"except under `{loss}`", [f"trl.{key}" for key in keys]
    yield f"under `{trl.loss_type}`", [f"trl.{key}" for key in KEYS_THAT_A_LOSS_IGNORES.get(trl.loss_type, [])]
    if config.updates_per_step == 1:
        bounds = [] if trl.loss_type in KEYS_THAT_A_LOSS_IGNORES else ["trl.epsilon", "trl.epsilon_high", "trl.delta"]
        yield "with one update per step, where the ratio is 1", [*bounds, "objective.early_stop_kl"]
    if not trl.use_adaptive_entropy:
        steering = ("entropy_target", "entropy_coef_delta", "entropy_coef_min", "entropy_coef_max")
        yield "without `trl.use_adaptive_entropy`", [f"trl.{key}" for key in steering]
    if trl.beta == 0:
        yield "without `trl.beta`", ["trl.use_bias_correction_kl", "trl.sync_ref_model"]
    if not trl.sync_ref_model:
        yield "without `trl.sync_ref_model`", ["trl.ref_model_mixup_alpha", "trl.ref_model_sync_steps"]


def _idle_in_rollouts(config: Config) -> Iterator[tuple[str, list[str]]]:
    rollout = config.rollout
    if config.trl.use_vllm is False:
        idle = [f"trl.{key}" for key in type(config.trl).model_fields if key.startswith("vllm_")]
        idle = [key for key in idle if not (rollout.async_steps and "importance_sampling" in key)]
        yield "with the built-in sampler", [*idle, "vllm", "rollout.inflight_updates"]
    elif not rollout.async_steps:
        yield "without `rollout.async_steps`", ["rollout.inflight_updates"]
    if rollout.async_steps:
        yield "as the lag of `rollout.async_steps` is always corrected", ["trl.vllm_importance_sampling_correction"]
    if not rollout.tools:
        limits = ("max_tool_calls", "tool_timeout", "max_tool_output", "tool_workers")
        yield "without `rollout.tools`", [f"rollout.{key}" for key in limits]
    if not rollout.tools and not config.trl.environment_factory:
        yield "without `rollout.tools`", ["trl.max_tool_calling_iterations"]
    if not player_keys(config):
        yield "without an environment or an agent", ["rollout.turn_timeout", "rollout.max_concurrent_episodes"]
    if not player_keys(config) and not rollout.tools:
        yield "as every episode is a single turn", ["rollout.max_turns", "rollout.max_turn_length"]
    if not config.rewards.workers:
        yield "with `rewards.workers: 0`", ["rewards.timeout"]


def _differs_from_default(config: Config, key: str) -> bool:
    section_name, _, name = key.rpartition(".")
    section = getattr(config, section_name) if section_name else config
    if section is None:
        return False
    value, default = getattr(section, name), type(section).model_fields[name].default
    if key in ("greater_is_better", "trl.off_policy_mask_threshold", "trl.max_tool_calling_iterations"):
        return value is not None
    return bool(value != default and (value or default))  # Elsewhere a value of 0 counts as unset.
