"""Checkpoints whose weights are stored in few bits, and QLoRA, which quantises a model as it loads."""

from dataclasses import replace
from typing import Any

import torch
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, PreTrainedConfig
from transformers.utils.quantization_config import Mxfp4Config

from rlcli.config.specs import ModelSpec
from rlcli.system.errors import UserError

FOUR_BIT = "4-bit bitsandbytes"
# No gradient passes through the kernels of these formats, so their weights are widened as they load.
WIDENED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def stored_format(config: PreTrainedConfig) -> str | None:
    """None for ordinary weights."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if settings.get("load_in_4bit"):
        return FOUR_BIT
    return "8-bit bitsandbytes" if settings.get("load_in_8bit") else str(settings.get("quant_method"))


def as_stored(spec: ModelSpec, config: PreTrainedConfig) -> ModelSpec:
    """A 4-bit checkpoint stays in 4 bits, as under QLoRA. What could not be trained and merged is refused."""
    stored = stored_format(config)
    place = f"`base_model`: `{spec.name}` is stored in {stored}"
    if stored == FOUR_BIT:
        if not spec.lora and not spec.is_frozen:
            raise UserError(f"{place}, whose weights cannot be trained. Set `adapter: qlora`, or use the original.")
        return replace(spec, is_quantised=True)
    if stored in WIDENED and spec.is_quantised:
        raise UserError(f"{place}, which cannot be quantised again. Set `adapter: lora`.")
    if stored and stored not in WIDENED:
        raise UserError(
            f"{place}, which rlcli can neither train nor merge into. "
            "Use the model that it was quantised from, with `adapter: qlora` if memory is short."
        )
    return spec


def widening_options(config: PreTrainedConfig) -> dict[str, Any]:
    """For `from_pretrained`."""
    stored = stored_format(config)
    return {"quantization_config": WIDENED[stored](dequantize=True)} if stored in WIDENED else {}


def nf4_settings(dtype: torch.dtype, skipped: list[str] | None) -> BitsAndBytesConfig:
    """Without `skipped`, transformers leaves out the head alone."""
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )


def forget_stored_format(model: Any) -> None:
    """transformers undoes its conversions when weights are written out, but ours leave in floating point."""
    if quantiser := getattr(model, "hf_quantizer", None):
        unpacking = {type(step) for own in quantiser.get_weight_conversions() for step in own.operations}
        model._weight_conversions = [
            conversion
            for conversion in model._weight_conversions
            if unpacking.isdisjoint(map(type, getattr(conversion, "operations", [])))
        ]
