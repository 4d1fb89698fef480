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
ALL_LINEAR = "all-linear"

Targets = list[str] | str | None  # Ends of names, or a regular expression for whole ones.


def target_settings(model: Any, spec: LoraSpec, adapts_towers: bool) -> dict[str, Any]:
    """The fields of peft's config that say where the adapter goes."""
    is_all_linear = spec.target_linear or spec.target_modules == ALL_LINEAR
    targets = _in_published_names(model, _asked_for(spec))
    modules_to_save = [name_in_whole_model(model, name) for name in spec.modules_to_save]
    _check_names(model, targets, modules_to_save)
    named = [name for name in _layer_names(model) if _matches(targets, name)]
    if not adapts_towers:
        _check_not_in_towers(model, targets, named)
        modules_to_save = [name for asked in modules_to_save for name in _without_towers(model, asked)]

    experts = [weight for weight in fused_experts(model) if set(_aliases(weight)) & set(named)]
    if is_all_linear and not spec.dropout and not spec.use_dora:  # peft has neither for experts.
        experts = fused_experts(model)
    return {
        "target_modules": _all_linear(model, named) if is_all_linear else _for_peft(model, targets, named),
        "exclude_modules": _excluded(model, adapts_towers),
        "modules_to_save": modules_to_save or None,
        **_expert_settings(experts, spec),
    }


def _asked_for(spec: LoraSpec) -> Targets:
    targets = spec.target_modules
    if targets == ALL_LINEAR:
        return None
    return [targets] if isinstance(targets, str) and targets.isidentifier() else targets


def _for_peft(model: Any, targets: Targets, named: list[str]) -> Targets:
    """The user's own targets, except where peft would read them in another way."""
    if targets is None and model.config.model_type not in DEFAULT_TARGETS:
        return list(DEFAULT_TARGETS.get(decoder_of(model).config.model_type, [])) or None
    modules = dict(model.named_modules())
    # Gemma 4's tower wraps each linear layer in a module that has the usual name.
    has_wrappers = any(f"{name}.linear" in modules for name in named)
    # On a mixture of experts, peft would widen a regex to every layer with the same last name.
    is_widened = isinstance(targets, str) and named and fused_experts(model)
    if has_wrappers or is_widened:
        return [f"{name}.linear" if f"{name}.linear" in modules else name for name in named if name in modules]
    return targets


def _in_published_names(model: Any, targets: Targets) -> Targets:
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


def _matches(targets: Targets, name: str) -> bool:
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, name))
    return any(f".{name}".endswith(f".{target}") for target in targets or [])


def _check_names(model: Any, targets: Targets, modules_to_save: list[str]) -> None:
    """peft accepts a misspelt name in silence as long as another one matches."""
    names = _layer_names(model)
    for key, wanted in (("lora_target_modules", targets), ("lora_modules_to_save", modules_to_save)):
        for target in wanted if isinstance(wanted, list) else []:
            if not any(_matches([target], name) for name in names):
                advice = did_you_mean(target, {name.rpartition(".")[2] for name in names}) or " Remove it."
                raise UserError(f"`{key}`: the model has no layer `{target}`.{advice}")


def _check_not_in_towers(model: Any, targets: Targets, named: list[str]) -> None:
    prefixes = tuple(f"{name}." for name in towers(model))
    for target in [[target] for target in targets] if isinstance(targets, list) else [targets]:
        own = [name for name in named if _matches(target, name)]
        if own and all(f"{name}.".startswith(prefixes) for name in own):
            raise UserError(
                f"`lora_target_modules`: a target names only frozen layers, such as `{own[0]}`. "
                "To adapt the vision tower, set `freeze_mm_modules: false`."
            )


def _without_towers(model: Any, ending: str) -> list[str]:
    """`norm` is meant for the language model, though a tower has one too. What names a tower alone is kept."""
    prefixes = tuple(f"{name}." for name in towers(model))
    names = [name for name, _ in model.named_modules() if name.endswith(ending)]  # As peft matches them.
    outside = [name for name in names if not f"{name}.".startswith(prefixes)]
    return outside if 0 < len(outside) < len(names) else [ending]


def _all_linear(model: Any, named: list[str]) -> list[str] | str:
    """peft's own shorthand where it will do, as it also adapts the routers of some mixtures of experts."""
    if not named:
        return ALL_LINEAR
    modules = dict(model.named_modules())
    routers = [name for name in modules if name.endswith(".gate") and f"{name[:-4]}experts" in modules]
    by_last_name = {name.rpartition(".")[2] for name in linear_layers(model)}
    further = [name for name in named if name in modules and name.rpartition(".")[2] not in by_last_name]
    return sorted({*by_last_name, *further, *(["gate"] if routers and _peft_adapts_routers(model) else [])})


def _peft_adapts_routers(model: Any) -> bool:
    trial = LoraConfig(target_modules=ALL_LINEAR)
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
