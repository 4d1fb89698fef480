"""From a Config to the specs that the parts of a run take."""

from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from rlcli.config import specs
from rlcli.config.code_paths import transform_path
from rlcli.config.schema import Config
from rlcli.config.sections import DatasetConfig
from rlcli.config.specs import FunctionSpec
from rlcli.config.trl_section import TrlConfig
from rlcli.system.secrets import hide_in_data

Spec = TypeVar("Spec")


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
        sharding=_copy(specs.ShardingSpec, config.fsdp),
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


def data_spec(config: Config) -> specs.DataSpec:
    lists = {
        key: [_dataset_spec(config, entry, key, index) for index, entry in enumerate(getattr(config, key))]
        for key in ("datasets", "test_datasets")
    }
    return _copy(specs.DataSpec, config, config.trl, **lists, settings=config.as_written())


def _dataset_spec(config: Config, entry: DatasetConfig, list_key: str, index: int) -> specs.DatasetSpec:
    key = f"{list_key}[{index}]"
    transform = None
    if entry.type and entry.type != "passthrough":
        transform = FunctionSpec(transform_path(entry.type), f"{key}.type", config.search)
    place = {"key": key, "index": index, "is_for_evaluation": list_key == "test_datasets"}
    return _copy(specs.DatasetSpec, entry, search=config.search, transform=transform, **place)


def _function_specs(config: Config, key: str, entries: list[Any]) -> list[FunctionSpec]:
    return [_copy(FunctionSpec, entry, config, key=f"{key}[{index}]") for index, entry in enumerate(entries)]


def rewards_spec(config: Config) -> specs.RewardsSpec:
    functions = _function_specs(config, "trl.reward_funcs", config.trl.reward_funcs)
    return _copy(specs.RewardsSpec, config.rewards, config, functions=functions, weights=config.trl.weights)


def tools_spec(config: Config) -> specs.ToolsSpec:
    functions = _function_specs(config, "rollout.tools", config.rollout.tools)
    return _copy(specs.ToolsSpec, config.rollout, config.trl, functions=functions)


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
    )


def credit_spec(config: Config) -> specs.CreditSpec:
    corrects = bool(config.trl.use_vllm) and config.corrects_sampler
    return _copy(specs.CreditSpec, config.objective, config.trl, is_gdpo=config.is_gdpo, corrects_every_token=corrects)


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
        loss=_loss_spec(trl),
        pack_length=pack_length,
        adaptive_kl=(adaptive.target, adaptive.horizon) if adaptive else None,
        ref_model_sync_steps=trl.ref_model_sync_steps if trl.sync_ref_model else None,
    )


def optimizer_spec(config: Config) -> specs.OptimizerSpec:
    return _copy(specs.OptimizerSpec, config)


def output_spec(config: Config) -> specs.OutputSpec:
    inputs = {key: found for key, path in config.input_paths.items() if (found := config.find(path))}
    folder = Path(config.output_dir).expanduser()
    return _copy(specs.OutputSpec, config, folder=folder, inputs=inputs)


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
        algorithm="GDPO" if config.is_gdpo else "GRPO",
        is_model_local=config.find(config.base_model) is not None,
        wandb=wandb if config.logs_to_wandb else None,
    )
