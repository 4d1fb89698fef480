"""The rules between keys. Each message starts with the key to look at."""

from collections.abc import Iterator

from rlcli.config.axolotl.templates import unknown_template
from rlcli.config.code_paths import (
    FUNCTION_FORMS,
    function_advice,
    is_function_path,
    is_model_path,
    meant_function,
    transform_path,
    transform_problem,
)
from rlcli.config.schema import Config


def broken_rules(config: Config) -> Iterator[str]:
    trl = config.trl
    weights, rewards = trl.reward_weights, len(trl.reward_funcs)
    if weights is not None and len(weights) != rewards:
        yield f"`trl.reward_weights` has {len(weights)} values for {rewards} rewards. Give one each."
    elif weights is not None and not any(weights):
        yield "`trl.reward_weights` are all 0, so nothing would be learned. Raise at least one."
    if config.rl == "gdpo" and trl.multi_objective_aggregation == "sum_then_normalize":
        yield (
            "`trl.multi_objective_aggregation` is `sum_then_normalize`, which is GRPO, but `rl` is `gdpo`. "
            "Remove that key or set `rl: grpo`."
        )
    if trl.use_vllm and (length := config.vllm.max_model_len) and length <= trl.max_completion_length:
        yield (
            f"`vllm.max_model_len` is {length}, which leaves no room for a prompt before a completion of "
            f"{trl.max_completion_length} tokens. Raise it, or lower `trl.max_completion_length`."
        )
    if config.vllm.servers and (trl.vllm_server_host or trl.vllm_server_port or trl.vllm_enable_sleep_mode):
        yield "`vllm.servers` replaces `trl.vllm_server_host` and `_port`, and has no sleep mode. Remove those keys."
    if len(set(config.vllm.servers)) < len(config.vllm.servers):
        yield "`vllm.servers` names a server twice. Keep one."
    if config.test_datasets and config.val_set_size:
        yield "`val_set_size` and `test_datasets` both name evaluation data. Keep one."
    if config.lora_model_dir and not config.adapter:
        yield "`lora_model_dir` is an adapter to continue from. Set `adapter: lora` too."
    if config.warmup_steps and config.warmup_ratio:
        yield "`warmup_ratio` and `warmup_steps` are both set. Keep one."
    if config.chat_template == "jinja" and not config.chat_template_jinja:
        yield "`chat_template` is `jinja`, so give the template in `chat_template_jinja`."
    if config.chat_template_jinja and config.chat_template not in (None, "jinja"):
        yield "`chat_template_jinja` and `chat_template` name different templates. Keep one."
    if config.objective.adaptive_kl and not trl.beta:
        yield "`objective.adaptive_kl` multiplies `trl.beta`, which is 0. Give that a starting value, such as 0.1."
    if trl.use_adaptive_entropy and trl.entropy_coef_min > trl.entropy_coef_max:
        yield "`trl.entropy_coef_min` is above `trl.entropy_coef_max`. Swap them."
    if trl.loss_type == "vespo" and trl.vllm_importance_sampling_mode.startswith("sequence"):
        yield (
            "`trl.vllm_importance_sampling_mode`: `vespo` multiplies the ratios of a completion's tokens itself. "
            "Use `token_truncate` or `token_mask`."
        )
    if config.rollout.async_steps and trl.vllm_enable_sleep_mode and trl.use_vllm is not False:
        yield (
            "`trl.vllm_enable_sleep_mode` stops vLLM while the trainer works, but `rollout.async_steps` needs it then. "
            "Keep one."
        )
    yield from unknown_template(config.chat_template)
    yield from _impossible_paths(config)


def _impossible_paths(config: Config) -> Iterator[str]:
    for index, reward in enumerate(config.trl.reward_funcs):
        if not is_function_path(reward.path) and not is_model_path(reward.path, config.search):
            advice = f"{FUNCTION_FORMS}, or give a reward model's Hub id or folder"
            if meant_function(reward.path, config.search):
                advice = function_advice(reward.path, config.search)
            yield f"`trl.reward_funcs[{index}]`: `{reward.path}` cannot name a reward. {advice}."
    for index, tool in enumerate(config.rollout.tools):
        if not is_function_path(tool.path):
            advice = function_advice(tool.path, config.search)
            yield f"`rollout.tools[{index}]`: `{tool.path}` cannot name a tool. {advice}."
    for key, sources in (("datasets", config.datasets), ("test_datasets", config.test_datasets)):
        for index, source in enumerate(sources):
            if source.type and (problem := transform_problem(transform_path(source.type), config.search)):
                yield f"`{key}[{index}].type`: {problem}"
