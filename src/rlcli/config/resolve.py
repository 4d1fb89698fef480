"""From a Config to the specs that the parts of a run take."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from rlcli.config import specs
from rlcli.config.code_paths import transform_path
from rlcli.config.fields import PathAlone
from rlcli.config.mix import labels_of, reward_table
from rlcli.config.players import has_rewards, player_keys, players, routes
from rlcli.config.schema import Config
from rlcli.config.sections import DatasetConfig, ObjectiveConfig
from rlcli.config.specs import FunctionSpec
from rlcli.config.trl_section import TrlConfig
from rlcli.system.secrets import hide_in_data

Spec = TypeVar("Spec")

JUDGE_PATHS = ("rlcli.rewards.judge", "rlcli.rewards:judge")


def _copy(spec: type[Spec], *sections: object, **given: Any) -> Spec:
    """A spec whose fields, unless they are given, come from the keys of the same names in these sections."""
    for field in fields(spec):  # type: ignore[arg-type]
        for section in sections:
            if field.name not in given and hasattr(section, field.name):
                given[field.name] = getattr(section, field.name)
    return spec(**given)


def model_spec(config: Config) -> specs.ModelSpec:
    return _copy(
        specs.ModelSpec,
        config,
        config.trl,
        name=config.base_model,
        source=config.locate(config.base_model),
        revision=config.revision_of_model,
        tokenizer=tokenizer_spec(config),
        lora=_lora_spec(config) if config.adapter else None,
        is_quantised=config.adapter == "qlora",
        gradient_checkpointing=config.fsdp.activation_checkpointing or config.gradient_checkpointing,
        sharding=specs.ShardingSpec(config.fsdp.offload_params, config.fsdp.reshard_after_forward is not False),
        images=_copy(specs.ImageSpec, config),
    )


def _lora_spec(config: Config) -> specs.LoraSpec:
    keys = {key.removeprefix("lora_"): value for key, value in config if key.startswith("lora_")}
    source = keys.pop("model_dir")
    keys |= {"use_rslora": config.peft_use_rslora, "use_dora": config.peft_use_dora}
    return specs.LoraSpec(**keys, source=source and config.locate(source))


def tokenizer_spec(config: Config) -> specs.TokenizerSpec:
    return _copy(
        specs.TokenizerSpec,
        config,
        name=config.tokenizer_config or config.base_model,
        key="tokenizer_config" if config.tokenizer_config else "base_model",
        revision=config.revision_of_model,
        special_tokens=config.special_tokens.model_dump(exclude_none=True),
    )


def samples_anything(config: Config) -> bool:
    """Plain SFT samples only to evaluate with rewards."""
    return config.has_rl or (config.has_held_out_data and has_rewards(config))


def room_for_completion(config: Config) -> int:
    return config.trl.max_completion_length if samples_anything(config) else 1


def data_spec(config: Config) -> specs.DataSpec:
    warm_start = config.warm_start
    examples = warm_start.datasets if warm_start else []
    imitates_chats = warm_start is not None and not warm_start.response_field
    return _copy(
        specs.DataSpec,
        config,
        max_completion_length=room_for_completion(config),
        datasets=_dataset_specs(config, "datasets", config.datasets, imitates_chats and not examples),
        test_datasets=_dataset_specs(config, "test_datasets", config.test_datasets, imitates_chats and not examples),
        warm_start_datasets=_dataset_specs(config, "warm_start.datasets", examples, imitates_chats),
        settings=config.as_written(),
    )


def _dataset_specs(
    config: Config, list_key: str, entries: list[DatasetConfig], end_in_answers: bool
) -> list[specs.DatasetSpec]:
    weights, objects, sources = reward_table(config).weights, config._origin.objects, []
    for index, (entry, label) in enumerate(zip(entries, labels_of(entries), strict=True)):
        key, transform = f"{list_key}[{index}]", None
        if entry.type and entry.type != "passthrough":
            transform = FunctionSpec(
                transform_path(entry.type), f"{key}.type", config.search, in_memory=objects.get(entry.type)
            )
        place = {"key": key, "index": index, "is_for_evaluation": list_key == "test_datasets", "label": label}
        use = {"transform": transform, "reward_weights": weights.get(key, ()), "ends_in_answers": end_in_answers}
        player = player_keys(config).get(key, "")
        play = {"player": player, "routes": routes(config) if player == specs.FACTORY else ()}
        sources.append(
            _copy(
                specs.DatasetSpec,
                entry,
                search=config.search,
                in_memory=objects.get(entry.path),
                **place,
                **use,
                **play,
            )
        )
    return sources


def _function_specs(config: Config, entries: Mapping[str, PathAlone]) -> list[FunctionSpec]:
    objects = config._origin.objects
    return [
        _copy(FunctionSpec, entry, config, key=key, in_memory=objects.get(entry.path)) for key, entry in entries.items()
    ]


def rewards_spec(config: Config) -> specs.RewardsSpec:
    table = reward_table(config)
    functions = _function_specs(config, table.rewards)
    own = {"weights": table.usual_weights, "has_environments": bool(config.trl.environment_factory)}
    return _copy(specs.RewardsSpec, config.rewards, config, functions=functions, **own)


def tools_spec(config: Config) -> specs.ToolsSpec:
    functions = _function_specs(config, {f"rollout.tools[{i}]": tool for i, tool in enumerate(config.rollout.tools)})
    return _copy(specs.ToolsSpec, config.rollout, functions=functions)


def player_specs(config: Config) -> dict[str, specs.PlayerSpec]:
    found = players(config)
    functions = _function_specs(config, {key: player.entry for key, player in found.items()})
    return {
        function.key: specs.PlayerSpec(kind, function, getattr(entry, "weights", {}))
        for function, (kind, entry) in zip(functions, found.values(), strict=True)
    }


def episode_limits(config: Config, longest_prompt: int | None = None) -> specs.EpisodeLimits:
    return _copy(specs.EpisodeLimits, config.rollout, config.trl, longest_prompt=longest_prompt)


def sampling_spec(config: Config) -> specs.SamplingSpec:
    likeliest = config.trl.num_sampler_logprobs if config.trl.loss_type == "score_centering" else 0
    return _copy(specs.SamplingSpec, config.trl, likeliest=likeliest)


def server_spec(config: Config, model: specs.ModelSpec) -> specs.ServerSpec:
    # Every way of writing a folder's path must give the same name.
    folder = config.find(model.source)
    name = str(folder.resolve()) if folder else model.name
    return _copy(
        specs.ServerSpec,
        config.vllm,
        config.rollout,
        model_name=f"{name}@{model.revision}" if model.revision else name,
        search=config.search,
        server_host=config.trl.vllm_server_host,
        server_port=config.trl.vllm_server_port,
        timeout=config.trl.vllm_server_timeout,
        temperature=config.trl.temperature,
    )


def stream_spec(config: Config) -> specs.StreamSpec:
    return _copy(
        specs.StreamSpec,
        config.rollout,
        seed=config.seed,
        group_size=config.trl.num_generations,
        evaluation_group_size=config.trl.num_generations_eval or config.trl.num_generations,
        shuffles=config.shuffle_merged_datasets,
        drops_groups=config.rollout.drops_groups and not config.teacher,
        active_sampling=config.rollout.active_sampling and not config.teacher,
    )


def credit_spec(config: Config) -> specs.CreditSpec:
    corrects = bool(config.trl.use_vllm) and config.corrects_sampler
    table = reward_table(config)
    judges = tuple(index for index, reward in enumerate(table.rewards.values()) if reward.path in JUDGE_PATHS)
    own = {
        "weights": table.usual_weights,
        "is_gdpo": config.is_gdpo,
        "corrects_every_token": corrects,
        "judges": judges,
    }
    return _copy(specs.CreditSpec, config.objective, config.trl, **own)


def supervised_credit_spec() -> specs.CreditSpec:
    """None of the run's settings for RL applies."""
    own = {"weights": [], "is_gdpo": False, "corrects_every_token": False, "loss_type": "supervised"}
    return _copy(specs.CreditSpec, ObjectiveConfig(), TrlConfig(), **own)


def _loss_spec(trl: TrlConfig) -> specs.LossSpec:
    return _copy(
        specs.LossSpec,
        trl,
        adaptive_entropy=_copy(specs.AdaptiveEntropySpec, trl) if trl.use_adaptive_entropy else None,
        correction_mode=trl.vllm_importance_sampling_mode,
        correction_bounds=(trl.vllm_importance_sampling_clip_min, trl.vllm_importance_sampling_clip_max),
    )


def learner_spec(config: Config, pack_length: int) -> specs.LearnerSpec:
    trl, adaptive = config.trl, config.objective.adaptive_kl
    return _copy(
        specs.LearnerSpec,
        config,
        trl,
        config.objective,
        loss=replace(_loss_spec(trl), teacher_weight=config.teacher.weight if config.teacher else 0.0),
        pack_length=pack_length,
        adaptive_kl=(adaptive.target, adaptive.horizon) if adaptive else None,
        ref_model_sync_steps=trl.ref_model_sync_steps if trl.sync_ref_model else None,
        is_own_teacher=config.teacher is not None and config.teacher.is_the_policy,
    )


def supervised_learner_spec(config: Config, pack_length: int) -> specs.LearnerSpec:
    plain = TrlConfig(router_aux_loss_coef=config.trl.router_aux_loss_coef)
    own = {"loss": replace(_loss_spec(plain), loss_type="supervised"), "ref_model_sync_steps": None}
    return _copy(specs.LearnerSpec, config, plain, ObjectiveConfig(), pack_length=pack_length, **own)


def optimizer_spec(config: Config) -> specs.OptimizerSpec:
    return _copy(specs.OptimizerSpec, config)


def output_spec(config: Config) -> specs.OutputSpec:
    inputs = {key: found for key, path in config.input_paths.items() if (found := config.find(path))}
    folder = Path(config.output_dir).expanduser()
    return _copy(specs.OutputSpec, config, folder=folder, inputs=inputs)


def best_spec(config: Config) -> specs.BestSpec | None:
    if not config.tracks_best:
        return None
    usual = "teacher/kl" if config.has_rl else "loss"
    if has_rewards(config):
        usual = "reward"
    metric = re.sub("^eval[_/]", "", config.metric_for_best_model or usual)  # transformers' prefix.
    is_greater_better = config.greater_is_better
    if metric == "loss" and config.has_rl:  # Axolotl's configs name this, and RL has no held-out loss.
        metric, is_greater_better = usual, None
    if is_greater_better is None:
        is_greater_better = not metric.endswith(("loss", "kl"))
    return _copy(specs.BestSpec, config, metric=metric, greater_is_better=is_greater_better)


def algorithm_name(config: Config) -> str:
    if not config.has_rl:
        return "SFT"
    of_rewards = "GDPO" if config.is_gdpo else "GRPO"
    if not config.teacher:
        return of_rewards
    return f"{of_rewards} and distillation" if has_rewards(config) else "distillation"


def report_spec(config: Config) -> specs.ReportSpec:
    def settings(**options: Any) -> Any:
        return hide_in_data(config.model_dump(mode="json", exclude={"search_paths"}, **options))

    wandb = {key.removeprefix("wandb_"): value for key, value in config if key.startswith("wandb_")}
    return _copy(
        specs.ReportSpec,
        config,
        config.trl,
        settings=settings(),
        changed_settings=settings(exclude_defaults=True),
        algorithm=algorithm_name(config),
        weights=reward_table(config).usual_weights,
        is_supervised=not config.has_rl,
        has_teacher=config.has_rl and config.teacher is not None,
        best=best_spec(config),
        has_rewards=has_rewards(config),
        player_weights={
            name: weight for spec in player_specs(config).values() for name, weight in spec.weights.items()
        },
        is_model_local=config.find(config.base_model) is not None,
        wandb=wandb if config.logs_to_wandb else None,
    )
