"""Put a LoRA adapter on a model."""

import logging
import math
import warnings
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import ParamWrapper
from peft.utils.integrations import dequantize_module_weight
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlcli.config.specs import LoraSpec, ModelSpec
from rlcli.models.anatomy import fused_experts, linear_layers, name_in_whole_model, towers
from rlcli.models.lora_layer import FusedLoraLinear
from rlcli.models.lora_targets import fit_stored_targets, target_settings
from rlcli.system.errors import UserError, first_line

log = logging.getLogger(__name__)

ADAPTER = "default"
STORED_PREFIX = "base_model.model."  # Of the keys in an adapter's file.

# peft imports bitsandbytes, which on some CPUs warns that it lacks a kernel for inference.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def add_adapter(model: PreTrainedModel, spec: ModelSpec, with_weights: bool = True) -> PeftModel:
    assert spec.lora
    with warnings.catch_warnings():
        # An adapter on one of a tied pair unties it, which the export and the vLLM sync both allow for.
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        if spec.lora.source:
            adapted = _continue_adapter(model, spec.name, spec.lora.source, with_weights)
        else:
            adapted = _new_adapter(model, spec.lora, spec.revision, adapts_towers=not spec.freeze_mm_modules)
    for layer in adapted.modules():
        if type(layer) is LoraLinear and not layer.use_dora[ADAPTER]:
            layer.__class__ = FusedLoraLinear
    if spec.lora.use_dora and hasattr(model.get_output_embeddings(), "lora_A"):
        raise UserError(
            "`peft_use_dora`: DoRA cannot adapt the output head. Name it in `lora_modules_to_save` instead."
        )
    if not with_weights and spec.lora.target_linear and fused_experts(model) and not _has_expert_adapters(adapted):
        log.warning(
            "The experts get no adapter, as peft has no dropout or DoRA for them. Turn those off to adapt them."
        )
    return adapted


def _has_expert_adapters(adapted: PeftModel) -> bool:
    return any(isinstance(layer, ParamWrapper) for layer in adapted.modules())


def stored_lora(source: str) -> LoraSpec:
    """The settings of the adapter in a folder or on the Hub."""
    lora = _read_adapter_config(source)
    targets = lora.target_modules
    return LoraSpec(
        r=max([lora.r, *(lora.rank_pattern or {}).values()]),
        alpha=math.ceil(lora.lora_alpha),
        dropout=lora.lora_dropout,
        target_linear=False,
        target_modules=targets if isinstance(targets, str | None) else sorted(targets),
        modules_to_save=lora.modules_to_save or [],
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        source=source,
    )


def _read_adapter_config(source: str) -> LoraConfig:
    try:
        lora = PeftConfig.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise UserError(f"`lora_model_dir`: no adapter in `{source}`: {first_line(error)}. Check the path.") from None
    if not isinstance(lora, LoraConfig) or lora.bias != "none" or lora.lora_bias:
        raise UserError(
            f"`lora_model_dir`: `{source}` is not LoRA or DoRA, or has biases. Merge it, and use that as `base_model`."
        )
    return lora


def _continue_adapter(model: PreTrainedModel, base_name: str, source: str, with_weights: bool) -> PeftModel:
    lora = _read_adapter_config(source)
    made_for, lora.inference_mode = lora.base_model_name_or_path, False
    try:
        stored = _under_our_names(load_peft_weights(source, "cpu"), model, lora)
        adapted = get_peft_model(model, lora)
        if with_weights:
            for parameter in adapted.parameters():
                if parameter.requires_grad:  # Before loading, or the checkpoint's type would round the adapter.
                    parameter.data = parameter.data.float()
            report: Any = set_peft_model_state_dict(adapted, stored)
            if unfit := [*report.unexpected_keys, *(key for key in report.missing_keys if ".lora_" in key)]:
                raise ValueError(f"only one of them has `{unfit[0]}`")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"`lora_model_dir`: `{source}` does not fit `{base_name}`: {first_line(error)}. "
            f"It was made for `{made_for}`."
        ) from None
    assert isinstance(adapted, PeftModel)
    return adapted


def _under_our_names(stored: dict[str, Tensor], model: PreTrainedModel, lora: LoraConfig) -> dict[str, Tensor]:
    # When it saves grown embeddings, peft adds further copies of those in `modules_to_save`, and then refuses them.
    kept = (key for key in stored if ".original_module." not in key and ".modules_to_save." not in key)
    names = {key: key.removeprefix(STORED_PREFIX) for key in kept}
    adapted = {name.partition(".lora_")[0].replace(".base_layer", "") for name in names.values() if ".lora_" in name}
    fit_stored_targets(model, lora, adapted)
    return {STORED_PREFIX + name_in_whole_model(model, name): stored[key] for key, name in names.items()}


def _new_adapter(model: PreTrainedModel, spec: LoraSpec, revision: str | None, adapts_towers: bool) -> PeftModel:
    lora = LoraConfig(
        # For that task, peft's auto classes would load a language model alone, which the adapter's names do not fit.
        task_type=None if towers(model) else "CAUSAL_LM",
        r=spec.r,
        lora_alpha=spec.alpha,
        lora_dropout=spec.dropout,
        use_rslora=spec.use_rslora,
        use_dora=spec.use_dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        revision=revision,
        **target_settings(model, spec, adapts_towers),
    )
    choices = sorted({name.rpartition(".")[2] for name in linear_layers(model)})
    try:
        adapted = get_peft_model(model, lora)
    except ValueError as error:
        if ParamWrapper.__name__ in str(error):
            key = "peft_use_dora" if spec.use_dora else "lora_dropout"
            advice = "Remove that key, or name only attention layers in `lora_target_modules`."
            raise UserError(f"`{key}`: peft cannot apply it to the experts of this model. {advice}") from None
        advice = f"Set `lora_target_linear: true`, or choose among {choices}."
        raise UserError(f"`lora_target_modules`: {first_line(error)}. {advice}") from None
    assert isinstance(adapted, PeftModel)
    _measure_magnitudes(adapted)
    return adapted


def _measure_magnitudes(adapted: PeftModel) -> None:
    """peft rounds DoRA's first magnitudes to the checkpoint's type, so that a new adapter would change the model."""
    for layer in adapted.modules():
        if isinstance(layer, LoraLinear) and layer.use_dora[ADAPTER]:
            weight = dequantize_module_weight(layer.base_layer).float()
            magnitude: Any = layer.lora_magnitude_vector[ADAPTER]
            magnitude.weight.data = weight.norm(dim=0 if layer.fan_in_fan_out else 1)
