"""Which layers get an adapter. Names are those of the published model, and mean the same for fused experts."""

import re
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

from rlcli.config.specs import LoraSpec
from rlcli.models.anatomy import decoder_of, fused_experts, linear_layers, name_in_whole_model, towers
from rlcli.system.errors import UserError, did_you_mean

# The layers of an ordinary MLP that each fused weight stands for, also under Mixtral's names.
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("down_proj", "w2")}


def target_settings(model: Any, spec: LoraSpec, adapts_towers: bool) -> dict[str, Any]:
    """The fields of peft's config that say where the adapter goes."""
    targets = spec.target_modules
    if isinstance(targets, str) and targets.isidentifier():
        targets = [targets]
    is_all_linear = spec.target_linear or targets == "all-linear"
    if is_all_linear and targets in (None, "all-linear"):
        targets = None
    elif targets is None:  # peft's table may know a multimodal model only by its language model.
        targets = DEFAULT_TARGETS.get(model.config.model_type) or DEFAULT_TARGETS.get(
            decoder_of(model).config.model_type
        )
    targets = _in_published_names(model, targets)
    modules_to_save = [name_in_whole_model(model, name) for name in spec.modules_to_save]
    _check_names(model, targets, modules_to_save)
    named = [name for name in _layer_names(model) if _matches(targets, name)]
    if not adapts_towers:
        _check_not_in_towers(model, targets, named)

    experts = [name for name in fused_experts(model) if _names_experts(targets, name)]
    takes_experts = not spec.dropout and not spec.use_dora
    if is_all_linear and takes_experts:
        experts = fused_experts(model)
    if is_all_linear:
        targets = _all_linear(model, named)
    elif towers(model) and adapts_towers:  # Gemma 4's tower wraps each linear layer in a module of that name.
        layers = linear_layers(model)
        targets = [f"{name}.linear" if f"{name}.linear" in layers else name for name in named] or targets

    settings = {"target_modules": targets, "exclude_modules": _excluded(model, adapts_towers)}
    return settings | {"modules_to_save": modules_to_save or None} | _expert_settings(experts, spec)


def _in_published_names(model: Any, targets: list[str] | str | None) -> list[str] | str | None:
    """Targets may be written for a multimodal model's language model alone, as `model.layers.0.mlp.up_proj` is."""
    if not isinstance(targets, str):
        return targets and [name_in_whole_model(model, name) for name in targets]
    try:
        re.compile(targets)
    except re.error as error:
        raise UserError(f"`lora_target_modules` is no regular expression: {error}. Or give a list.") from None
    if any(_matches(targets, name) for name in _layer_names(model)):
        return targets
    alone = (f"model.{name}" for name, _ in decoder_of(model).named_modules())
    return [name_in_whole_model(model, name) for name in alone if _matches(targets, name)] or targets


def _layer_names(model: Any) -> list[str]:
    """With the names that each layer's experts would have if they were not fused."""
    names = [name for name, _ in model.named_modules()]
    return names + [alias for weight in fused_experts(model) for alias in _aliases(weight)]


def _aliases(weight: str) -> list[str]:
    experts, _, fused = weight.rpartition(".")
    parts = (fused, *EXPERT_PARTS.get(fused, ()))
    return [f"{owner}.{part}" for owner in (experts, f"{experts}.0") for part in parts]


def _matches(targets: list[str] | str | None, name: str) -> bool:
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, name))
    return any(f".{name}".endswith(f".{target}") for target in targets or [])


def _names_experts(targets: list[str] | str | None, weight: str) -> bool:
    return any(_matches(targets, alias) for alias in _aliases(weight))


def _check_names(model: Any, targets: list[str] | str | None, modules_to_save: list[str]) -> None:
    """peft accepts a misspelt name in silence as long as another one matches."""
    names = _layer_names(model)
    for key, wanted in (("lora_target_modules", targets), ("lora_modules_to_save", modules_to_save)):
        for target in wanted if isinstance(wanted, list) else []:
            if not any(_matches([target], name) for name in names):
                advice = did_you_mean(target, {name.rpartition(".")[2] for name in names}) or " Remove it."
                raise UserError(f"`{key}`: the model has no layer `{target}`.{advice}")


def _check_not_in_towers(model: Any, targets: list[str] | str | None, named: list[str]) -> None:
    prefixes = tuple(f"{name}." for name in towers(model))
    for target in [[target] for target in targets] if isinstance(targets, list) else [targets]:
        own = [name for name in named if _matches(target, name)]
        if own and all(f"{name}.".startswith(prefixes) for name in own):
            raise UserError(
                f"`lora_target_modules`: a target names only frozen layers, such as `{own[0]}`. "
                "To adapt the vision tower, set `freeze_mm_modules: false`."
            )


def _all_linear(model: Any, named: list[str]) -> list[str] | str:
    """peft's own shorthand where it will do, as it also adapts the routers of some mixtures of experts."""
    if not named:
        return "all-linear"
    modules = dict(model.named_modules())
    routers = [name for name in modules if name.endswith(".gate") and f"{name[:-4]}experts" in modules]
    by_last_name = {name.rpartition(".")[2] for name in linear_layers(model)}
    further = [name for name in named if name in modules and name.rpartition(".")[2] not in by_last_name]
    return sorted({*by_last_name, *further, *(["gate"] if routers and _peft_adapts_routers(model) else [])})


def _peft_adapts_routers(model: Any) -> bool:
    trial = LoraConfig(target_modules="all-linear")
    convert_peft_config_for_transformers(trial, model, None)
    return "gate.weight" in (trial.target_parameters or [])


def _excluded(model: Any, adapts_towers: bool) -> str | None:
    """A regular expression. It is stored with the adapter, so that peft leaves the same layers out when it loads it."""
    patterns = [] if adapts_towers else [rf"{re.escape(name)}(\..*)?" for name in towers(model)]
    if model.config.get_text_config().model_type == "llama4_text":
        patterns.append(r".*\.router")
    return "|".join(patterns) or None


def _expert_settings(weights: list[str], spec: LoraSpec) -> dict[str, Any]:
    """A weight that holds two layers gets the rank of both."""
    if not weights:
        return {}
    settings: dict[str, Any] = {"target_parameters": sorted(weights)}
    if any(name.endswith(".gate_up_proj") for name in weights):
        pattern = r".*\.experts\.gate_up_proj"
        settings |= {"rank_pattern": {pattern: 2 * spec.r}, "alpha_pattern": {pattern: 2 * spec.alpha}}
    return settings


def fit_stored_targets(model: Any, lora: LoraConfig, adapted_layers: set[str]) -> None:
    """An adapter may have been made for a multimodal model's language model alone, which has shorter names."""
    prefixes = tuple(f"{name}." for name in towers(model))
    if not prefixes:
        return
    if any(name_in_whole_model(model, name) != name for name in adapted_layers):
        targeted = (name for name in adapted_layers if check_target_module_exists(lora, name))
        lora.target_modules = sorted(name_in_whole_model(model, name) for name in targeted)
        lora.task_type = None
    if not lora.exclude_modules and not any(f"{name}.".startswith(prefixes) for name in adapted_layers):
        lora.exclude_modules = _excluded(model, adapts_towers=False)
