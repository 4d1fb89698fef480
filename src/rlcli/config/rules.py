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
from rlcli.config.mix import labels_of, reward_lists, reward_table
from rlcli.config.players import broken_player_rules, has_rewards, player_keys
from rlcli.config.schema import Config


def broken_rules(config: Config) -> Iterator[str]:
    trl = config.trl
    yield from _broken_rewards(config)
    yield from _broken_mix(config)
    yield from broken_player_rules(config)
    yield from _broken_teacher(config)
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


def _broken_rewards(config: Config) -> Iterator[str]:
    lists, played = reward_lists(config), player_keys(config)
    needs_rewards = config.has_rl and not config.teacher
    given = {"trl": (config.trl.reward_weights, config.trl.reward_funcs)}
    given |= {key: (config.all_datasets[key].reward_weights, listed.rewards) for key, listed in lists.items()}
    for key, (weights, rewards) in given.items():
        if weights is not None and len(weights) != len(rewards):
            yield f"`{key}.reward_weights` has {len(weights)} values for {len(rewards)} rewards. Give one each."
        elif weights is not None and not any(weights) and needs_rewards and not played:
            yield f"`{key}.reward_weights` are all 0, so nothing would be learned. Raise at least one."
    if not needs_rewards:
        return
    if config.trl.num_generations < 2:
        yield (
            "`trl.num_generations` must be at least 2, because a completion is judged against the others in its group."
        )
    unscored = [key for key, listed in lists.items() if not listed.rewards and key not in played]
    if len(unscored) == len(lists):
        advice = (
            "For supervised steps alone, set `max_steps: 0`"
            if config.warm_start
            else "Or set a `teacher` or a `rollout.environment`"
        )
        yield f"`trl.reward_funcs` is missing. List the rewards, each as a path such as `rewards.score`. {advice}."
    elif unscored:
        yield f"`{unscored[0]}` has no rewards. Give it `reward_funcs`, or give the run `trl.reward_funcs`."


def _broken_mix(config: Config) -> Iterator[str]:
    lists = {"datasets": config.datasets, "test_datasets": config.test_datasets}
    if config.warm_start:
        lists["warm_start.datasets"] = config.warm_start.datasets
    for key, entries in lists.items():
        shares, labels = [entry.share for entry in entries], labels_of(entries)
        if any(shares) and None in shares:
            yield f"`{key}[{shares.index(None)}]` has no `share`, but another entry has. Give one to each, or to none."
        for index, label in enumerate(labels):
            if label in labels[:index]:
                yield f"`{key}[{index}].label`: two datasets are called `{label}`. Rename one."


def _broken_teacher(config: Config) -> Iterator[str]:
    if not (teacher := config.teacher) or not config.has_rl:
        return
    if teacher.is_the_policy and not teacher.context_field and not has_rewards(config):
        yield "`teacher` is the model itself, which knows nothing more. Set its `model`, `server` or `context_field`."
    if teacher.server and config.trl.temperature != 1:
        yield (
            "`teacher.server`: vLLM scores given tokens only at temperature 1, and the policy's log-probs are at "
            f"{config.trl.temperature:g}. Set `trl.temperature: 1`, or remove `server` to load `teacher.model` here."
        )


def _impossible_paths(config: Config) -> Iterator[str]:
    for key, reward in reward_table(config).rewards.items():
        if not is_function_path(reward.path) and not is_model_path(reward.path, config.search):
            advice = f"{FUNCTION_FORMS}, or give a reward model's Hub id or folder"
            if meant_function(reward.path, config.search):
                advice = function_advice(reward.path, config.search)
            yield f"`{key}`: `{reward.path}` cannot name a reward. {advice}."
    for index, tool in enumerate(config.rollout.tools):
        if not is_function_path(tool.path):
            advice = function_advice(tool.path, config.search)
            yield f"`rollout.tools[{index}]`: `{tool.path}` cannot name a tool. {advice}."
    for key, source in config.all_datasets.items():
        if source.type and (problem := transform_problem(transform_path(source.type), config.search)):
            yield f"`{key}.type`: {problem}"
