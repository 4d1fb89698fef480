"""Which class a checkpoint was published in, and where that class keeps its parts.

model      what `from_pretrained` returns. Its names are those in adapters, results and users' regexes.
decoder    from tokens to hidden states. In a multimodal model this is the language model.
towers     all other parts but the head: the encoders of images or sound, and their projections.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

PLACEHOLDER_SETTINGS = ("image_token_id", "video_token_id", "audio_token_id")


def is_multimodal(config: PreTrainedConfig) -> bool:
    """A checkpoint of the language model alone may still have the config of the whole."""
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if whole is None or config.is_encoder_decoder or config.get_text_config() is config:
        return False
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return text_only == whole or text_only not in (config.architectures or [])


def auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def placeholder_ids(config: PreTrainedConfig) -> list[int]:
    """The tokens whose places the towers fill. The model must not write them."""
    if not is_multimodal(config):
        return []
    ids = {getattr(config, name, None) for name in PLACEHOLDER_SETTINGS}
    return sorted(token for token in ids if token is not None and token < config.get_text_config().vocab_size)


def decoder_of(model: Any) -> Any:
    decoder = model.get_decoder() if is_multimodal(model.config) else model.base_model
    if decoder.get_output_embeddings() is None:
        return decoder
    # Llama 4 calls the whole causal model its base model.
    return decoder.model if decoder.base_model is decoder else decoder.base_model


def decoder_blocks(model: Any) -> nn.ModuleList:
    lists = (module for module in decoder_of(model).modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda blocks: sum(parameter.numel() for parameter in blocks.parameters()))


def towers(model: Any) -> dict[str, nn.Module]:
    if not is_multimodal(model.config):
        return {}
    text_parts = {decoder_of(model), model.get_output_embeddings()}

    def others(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if text_parts.isdisjoint(child.modules()):
                yield prefix + name, child
            elif child not in text_parts:
                yield from others(child, f"{prefix}{name}.")

    return dict(others(model, ""))


def tower_parameters(model: Any) -> list[nn.Parameter]:
    return list(nn.ModuleList(towers(model).values()).parameters())


def linear_layers(model: Any) -> dict[str, nn.Linear | Conv1D]:
    """By name, without the head. Llama 4's router is a Linear too, but returns something else."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not hasattr(module, "top_k")
    }


def fused_experts(model: Any) -> list[str]:
    """The names of the weights that hold one matrix for each expert."""
    return [name for name, weight in model.named_parameters() if weight.dim() == 3 and ".experts." in name]


def name_in_whole_model(model: Any, name: str) -> str:
    """The name of a layer or weight that was stored by a trainer which loaded the language model alone."""
    decoder = decoder_of(model)
    prefix = next(prefix for prefix, module in model.named_modules() if module is decoder)
    start, _, rest = name.partition(".")
    if is_multimodal(model.config) and start == "model" and hasattr(decoder, rest.partition(".")[0]):
        return f"{prefix}.{rest}"
    if start == "lm_head" and not hasattr(model, "lm_head") and "." in prefix:
        return f"{prefix.rpartition('.')[0]}.{name}"
    return name
