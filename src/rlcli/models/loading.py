"""Load the base model and make it trainable."""

import copy
import logging
from contextlib import suppress
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    GenerationConfig,
    GradientCheckpointingLayer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlcli.config.schema import Config
from rlcli.models.attention import IMPLEMENTATION
from rlcli.models.hardware import Hardware
from rlcli.models.kernels import available_kernels
from rlcli.models.lora import add_adapter
from rlcli.models.placement import place, shallow_copy
from rlcli.models.policy import Policy
from rlcli.models.probe import choose_kernel
from rlcli.parallel.world import World
from rlcli.system.errors import UserError, first_line

log = logging.getLogger(__name__)


def load_model_config(config: Config) -> PreTrainedConfig:
    model_config: PreTrainedConfig = _from_pretrained(AutoConfig, config)
    return model_config


def end_of_turn_ids(config: Config, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Every id that the model's own files say ends a turn."""
    sources: list[Any] = [tokenizer, model_config.get_text_config()]
    with suppress(OSError):  # The file is optional.
        source, revision = config.locate(config.base_model), config.revision_of_model or "main"
        sources.append(GenerationConfig.from_pretrained(source, revision=revision))
    named = [getattr(source, "eos_token_id", None) for source in sources]
    return sorted({i for ids in named if ids is not None for i in ([ids] if isinstance(ids, int) else ids)})


def load_base_model(config: Config, vocabulary_size: int, **options: Any) -> Any:
    """In the checkpoint's own type, in which transformers maps the files into memory and copies nothing."""
    model, report = _from_pretrained(AutoModelForCausalLM, config, dtype="auto", output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"`base_model`: `{config.base_model}` lacks {len(missing)} weights of a {type(model).__name__}, such as "
            f"`{missing[0]}`, which would start at random. Use a complete causal language model."
        )
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # Older transformers choose SDPA, which ignores the cap.
    torch.manual_seed(config.seed)
    _grow_embeddings(model, vocabulary_size)
    return model


def load_policy(
    config: Config, vocabulary_size: int, hardware: Hardware, world: World, is_frozen: bool = False
) -> Policy:
    model = load_base_model(config, vocabulary_size, **_quantisation(config, hardware))
    _keep_four_bit_layers_differentiable(model)
    stored_dtype = model.dtype
    if stored_dtype != hardware.dtype:
        _recompute_constants(model, hardware)
    kernels = available_kernels(hardware, config.flash_attention is not False)
    kernel = choose_kernel(shallow_copy(model, hardware), hardware, kernels)
    if kernel:
        model.set_attn_implementation(IMPLEMENTATION)
    elif world.layout.context > 1:
        raise UserError(f"`context_parallel_size`: {type(model).__name__} cannot split a row. Set it to 1.")
    _silence_layer_dropout(model)
    if config.gradient_checkpointing or config.fsdp.activation_checkpointing:
        _enable_checkpointing(model)
    policy = Policy(add_adapter(model, config) if config.adapter else model, hardware, kernel, world)
    if is_frozen and not config.adapter:  # So that it is held in the compute type.
        policy.requires_grad_(False)
    place(policy, stored_dtype, config.fsdp)
    return policy


def _quantisation(config: Config, hardware: Hardware) -> dict[str, Any]:
    if config.adapter != "qlora":
        return {}
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=hardware.dtype,
    )
    return {"quantization_config": four_bit, "device_map": {"": hardware.device}}


def _keep_four_bit_layers_differentiable(model: PreTrainedModel) -> None:
    """On some CPUs, bitsandbytes repacks a layer in eval mode for a kernel that passes no gradient back."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False


def _recompute_constants(model: Any, hardware: Hardware) -> None:
    """Buffers such as Gemma's embedding scale were rounded to the checkpoint's type when the model was built."""
    with init_empty_weights(include_buffers=False):
        skeleton = type(model)._from_config(copy.deepcopy(model.config), dtype=hardware.dtype)
    stored = model.state_dict().keys()
    for name, buffer in skeleton.named_buffers():
        if name not in stored:
            model.get_buffer(name).data = buffer.to(model.device)


def _from_pretrained(auto_class: Any, config: Config, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(
            config.locate(config.base_model),
            revision=config.revision_of_model,
            trust_remote_code=config.trust_remote_code,
            **options,
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"`base_model`: cannot load `{config.base_model}`: {first_line(error)}. "
            "Check the folder or Hub id. A private or gated model needs `hf auth login`."
        ) from None


def _grow_embeddings(model: Any, vocabulary_size: int) -> None:
    if (added := vocabulary_size - model.get_input_embeddings().num_embeddings) > 0:
        log.info(
            f"The embeddings grow by {added} to fit the tokenizer. LoRA leaves them untrained unless told otherwise."
        )
        model.resize_token_embeddings(vocabulary_size)


def _silence_layer_dropout(model: PreTrainedModel) -> None:
    """Layers must be in training mode to be checkpointed, and a few apply dropout themselves in that mode."""
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            for name, value in vars(layer).items():
                if "dropout" in name and isinstance(value, float):
                    setattr(layer, name, 0.0)


def _enable_checkpointing(model: PreTrainedModel) -> None:
    if model.supports_gradient_checkpointing:
        # Renamed within the versions of transformers that we support.
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
        model.disable_input_require_grads()  # Only reentrant checkpointing needs that hook.
    else:
        log.info(f"No effect on {type(model).__name__}: gradient_checkpointing.")
