"""Put a LoRA adapter on a model."""

import logging
import math
import re
import warnings
from typing import Any, cast

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import Linear as LoraLinear
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlcli.config.specs import LoraSpec, ModelSpec
from rlcli.system.errors import UserError, did_you_mean, first_line

# peft imports bitsandbytes, which on some CPUs warns that it lacks a kernel for inference.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


class _FusedLoraLinear(LoraLinear):
    """Scales and adds the adapter's part in one matrix product, where peft makes two passes over the output."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        [name] = self.active_adapters
        inputs = x.flatten(0, -2)
        output: Tensor = self.base_layer(inputs)
        up = cast(Tensor, self.lora_B[name].weight)
        narrow = self.lora_A[name](self.lora_dropout[name](inputs)).to(output.dtype) * self.scaling[name]
        return torch.addmm(output, narrow, up.T.to(output.dtype)).view(*x.shape[:-1], len(up))


def add_adapter(model: PreTrainedModel, spec: ModelSpec, with_weights: bool = True) -> PeftModel:
    assert spec.lora
    with warnings.catch_warnings():
        # An adapter on one of a tied pair unties it, which the export and the vLLM sync both allow for.
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
        if spec.lora.source:
            adapted = _continue_adapter(model, spec.name, spec.lora.source, with_weights)
        else:
            adapted = _new_adapter(model, spec.lora, spec.revision)
    for layer in adapted.modules():
        if type(layer) is LoraLinear:
            layer.__class__ = _FusedLoraLinear
    return adapted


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
        source=source,
    )


def _read_adapter_config(source: str) -> LoraConfig:
    try:
        lora = PeftConfig.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise UserError(f"`lora_model_dir`: no adapter in `{source}`: {first_line(error)}. Check the path.") from None
    if not isinstance(lora, LoraConfig) or lora.use_dora or lora.bias != "none" or lora.lora_bias:
        raise UserError(f"`lora_model_dir`: `{source}` is not plain LoRA. Merge it, and use that as `base_model`.")
    return lora


def _continue_adapter(model: PreTrainedModel, base_name: str, source: str, with_weights: bool) -> PeftModel:
    lora = _read_adapter_config(source)
    made_for, lora.inference_mode = lora.base_model_name_or_path, False
    try:
        adapted = get_peft_model(model, lora)
        if with_weights:
            for parameter in adapted.parameters():
                if parameter.requires_grad:  # Before loading, or the checkpoint's type would round the adapter.
                    parameter.data = parameter.data.float()
            report: Any = set_peft_model_state_dict(adapted, load_peft_weights(source, "cpu"))
            if unfit := [*report.unexpected_keys, *(key for key in report.missing_keys if ".lora_" in key)]:
                raise ValueError(f"only one of them has `{unfit[0]}`")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"`lora_model_dir`: `{source}` does not fit `{base_name}`: {first_line(error)}. "
            f"It was made for `{made_for}`."
        ) from None
    assert isinstance(adapted, PeftModel)
    return adapted


def _new_adapter(model: PreTrainedModel, spec: LoraSpec, revision: str | None) -> PeftModel:
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=spec.r,
        lora_alpha=spec.alpha,
        lora_dropout=spec.dropout,
        target_modules=_adapter_targets(model, spec),
        modules_to_save=spec.modules_to_save or None,
        use_rslora=spec.use_rslora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        revision=revision,
    )
    try:
        adapted = get_peft_model(model, lora)
    except ValueError as error:
        raise UserError(
            f"`lora_target_modules`: {first_line(error)}. Set `lora_target_linear: true`, "
            f"or choose among {sorted({name.rpartition('.')[2] for name in linear_layers(model)})}."
        ) from None
    assert isinstance(adapted, PeftModel)
    return adapted


def _adapter_targets(model: PreTrainedModel, spec: LoraSpec) -> list[str] | str | None:
    targets = spec.target_modules
    if isinstance(targets, str) and targets.isidentifier():
        targets = [targets]
    names = [name for name, _ in model.named_modules()]
    # peft accepts a misspelt name in silence as long as another one matches.
    for key, wanted in (("lora_target_modules", targets), ("lora_modules_to_save", spec.modules_to_save)):
        if not isinstance(wanted, list):
            continue
        for target in wanted:
            if not any(f".{name}".endswith(f".{target}") for name in names):
                advice = did_you_mean(target, {name.rpartition(".")[2] for name in names}) or " Remove it."
                raise UserError(f"`{key}`: the model has no layer `{target}`.{advice}")
    if not spec.target_linear:
        return targets
    if not targets:
        return "all-linear"
    if isinstance(targets, str):
        targets = [name for name in names if re.fullmatch(targets, name)]
    return sorted({*targets, *(name.rpartition(".")[2] for name in linear_layers(model))})


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Linear | Conv1D]:
    """All but the head, by name."""
    head = model.get_output_embeddings()
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}
