"""Load the base model, make it trainable, and bring its weights from the memory-mapped files to their device."""

import copy
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    GenerationConfig,
    GradientCheckpointingLayer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlcli.config.specs import ModelSpec, ShardingSpec
from rlcli.data.processor import Processor
from rlcli.models import quantised
from rlcli.models.anatomy import auto_class, decoder_blocks, decoder_of, is_multimodal, tower_parameters, towers
from rlcli.models.attention import use_own_attention
from rlcli.models.hardware import Hardware
from rlcli.models.kernels import available_kernels
from rlcli.models.lora import add_adapter
from rlcli.models.policy import Policy
from rlcli.models.probe import choose_kernels
from rlcli.models.rows import Segment, build_row
from rlcli.parallel.sharding import fill, shard
from rlcli.parallel.world import World
from rlcli.system.errors import UserError, first_line

log = logging.getLogger(__name__)


def load_model_config(spec: ModelSpec) -> PreTrainedConfig:
    _check_folder(spec)
    model_config: PreTrainedConfig = _from_pretrained(AutoConfig, spec)
    return model_config


def _check_folder(spec: ModelSpec) -> None:
    """Say what a folder holds if that is no model, which transformers' own message does not."""
    folder = Path(spec.source)
    if not folder.exists() or (folder / "config.json").exists():
        return
    place = f"`base_model`: `{spec.name}`"
    if (adapter_file := folder / "adapter_config.json").exists():
        base = "the model that it was trained on"
        with suppress(ValueError, LookupError):
            base = f"`{json.loads(adapter_file.read_bytes())['base_model_name_or_path']}`"
        raise UserError(
            f"{place} holds an adapter, not a whole model. To go on training it, set `base_model` to {base}, "
            f"`adapter: lora` and `lora_model_dir: {spec.name}`. Or use the result of `rlcli merge-lora`."
        )
    if (folder / "state.json").exists():
        raise UserError(f"{place} is a checkpoint, not a finished model. Give it as `resume_from_checkpoint`.")
    raise UserError(f"{place} is no folder with a `config.json`. Give the folder that holds the model's files.")


def end_of_turn_ids(spec: ModelSpec, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Every id that the model's own files say ends a turn."""
    return sorted({token for ids in end_ids_by_source(spec, model_config, tokenizer) for token in ids})


def end_ids_by_source(
    spec: ModelSpec, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> list[list[int]]:
    """Those of the tokenizer, the config and the generation config, as far as each names any."""
    sources: list[Any] = [tokenizer, model_config.get_text_config()]
    with suppress(OSError):  # The file is optional.
        sources.append(GenerationConfig.from_pretrained(spec.source, revision=spec.revision or "main"))
    named = (getattr(source, "eos_token_id", None) for source in sources)
    return [[ids] if isinstance(ids, int) else list(ids) for ids in named if ids not in (None, [])]


def skeleton(spec: ModelSpec, model_config: PreTrainedConfig) -> Any:
    """The model without memory for its weights."""
    try:
        with torch.device("meta"):
            copied = copy.deepcopy(model_config)
            return auto_class(model_config).from_config(copied, trust_remote_code=spec.trust_remote_code)
    except (ValueError, ImportError) as error:
        raise UserError(f"`base_model`: {first_line(error)}. Use a causal language model.") from None


def processor_for(
    spec: ModelSpec, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None = None
) -> Processor | None:
    """None unless the model's images take the places of tokens. Llama 3.2 Vision, for one, attends to them instead."""
    if not is_multimodal(model_config) or getattr(model_config, "image_token_id", None) is None:
        return None
    if not hasattr(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(model_config)], "get_image_features"):
        return None
    return Processor(spec, model_config.image_token_id, tokenizer)


def load_base_model(spec: ModelSpec, vocabulary_size: int, **options: Any) -> Any:
    """In the checkpoint's own type, in which transformers maps the files into memory and copies nothing."""
    model_config = load_model_config(spec)
    options |= quantised.widening_options(model_config)
    model, report = _from_pretrained(auto_class(model_config), spec, dtype="auto", output_loading_info=True, **options)
    quantised.forget_stored_format(model)
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"`base_model`: `{spec.name}` lacks {len(missing)} weights of a {type(model).__name__}, such as "
            f"`{missing[0]}`, which would start at random. Use a complete causal language model."
        )
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        decoder_of(model).set_attn_implementation("eager")  # Older transformers choose SDPA, which ignores the cap.
    torch.manual_seed(spec.seed)
    if (added := vocabulary_size - model.get_input_embeddings().num_embeddings) > 0:
        log.info(
            f"The embeddings grow by {added} to fit the tokenizer. LoRA leaves them untrained unless told otherwise."
        )
        model.resize_token_embeddings(vocabulary_size)
    return model


def _from_pretrained(auto_class: Any, spec: ModelSpec, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(
            spec.source, revision=spec.revision, trust_remote_code=spec.trust_remote_code, **options
        )
    except (OSError, ValueError) as error:
        advice = "Check the folder or Hub id. A private or gated model needs `hf auth login`."
        if Path(spec.source).exists():
            advice = "Check that the folder holds all of the model's files."
        raise UserError(f"`base_model`: cannot load `{spec.name}`: {first_line(error)}. {advice}") from None


def load_policy(spec: ModelSpec, vocabulary_size: int, hardware: Hardware, world: World) -> Policy:
    model_config = load_model_config(spec)
    spec = quantised.as_stored(spec, model_config)
    if spec.is_quantised:
        model = _load_quantised(spec, model_config, vocabulary_size, hardware)
    else:
        model = load_base_model(spec, vocabulary_size)
    stored_dtype = model.dtype
    if stored_dtype != hardware.dtype:
        _recompute_constants(model, hardware)
    processor = processor_for(spec, model_config) if spec.most_images else None
    attention_kernels = available_kernels(hardware, spec.flash_attention is not False)
    # A CPU gains less from compiling than a short run would lose.
    compiles = hardware.device.type == "cuda" if spec.torch_compile == "auto" else spec.torch_compile
    kernels = choose_kernels(shallow_copy(model, hardware), hardware, attention_kernels, processor, compiles)
    if kernels:
        use_own_attention(decoder_of(model))
    elif world.layout.context > 1:
        raise UserError(f"`context_parallel_size`: {type(model).__name__} cannot split a row. Set it to 1.")
    for layer in model.modules():
        # Layers must be in training mode to be checkpointed, and a few apply dropout themselves in that mode.
        if isinstance(layer, GradientCheckpointingLayer):
            for name, value in vars(layer).items():
                if "dropout" in name and isinstance(value, float):
                    setattr(layer, name, 0.0)
    if spec.gradient_checkpointing:
        _enable_checkpointing(model)
    policy = Policy(make_trainable(model, spec), hardware, kernels, world, processor)
    policy.has_float32_head = spec.cast_lm_head_to_fp32
    place(policy, stored_dtype, spec.sharding)
    return policy


def make_trainable(model: Any, spec: ModelSpec, with_weights: bool = True) -> Any:
    """Leave gradients on for what is trained, and for nothing else."""
    if spec.lora:
        return add_adapter(model, spec, with_weights)
    if spec.is_frozen:  # So that it is held in the compute type.
        model.requires_grad_(False)
    if spec.freeze_mm_modules:
        for parameter in tower_parameters(model):
            parameter.requires_grad_(False)
    return model


def _load_quantised(spec: ModelSpec, model_config: PreTrainedConfig, vocabulary_size: int, hardware: Hardware) -> Any:
    options: dict[str, Any] = {"device_map": {"": hardware.device}}
    if not quantised.stored_format(model_config):
        # Towers are small, and some cast their pixels to the type of their weights.
        skipped = [*towers(skeleton(spec, model_config)), ".*lm_head"] if is_multimodal(model_config) else None
        options["quantization_config"] = quantised.nf4_settings(hardware.dtype, skipped)
    model = load_base_model(spec, vocabulary_size, **options)
    for layer in model.modules():
        if hasattr(layer, "compute_dtype"):  # A stored checkpoint brings its own.
            layer.compute_dtype = hardware.dtype
        # On some CPUs, bitsandbytes repacks a layer in eval mode for a kernel that passes no gradient back.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def _recompute_constants(model: Any, hardware: Hardware) -> None:
    """Buffers such as Gemma's embedding scale were rounded to the checkpoint's type when the model was built."""
    with init_empty_weights(include_buffers=False):
        fresh = type(model)._from_config(copy.deepcopy(model.config), dtype=hardware.dtype)
    stored = model.state_dict().keys()
    for name, buffer in fresh.named_buffers():
        if name not in stored:
            model.get_buffer(name).data = buffer.to(model.device)


def _enable_checkpointing(model: PreTrainedModel) -> None:
    if model.supports_gradient_checkpointing:
        # Renamed within the versions of transformers that we support.
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
        model.disable_input_require_grads()  # Only reentrant checkpointing needs that hook.
    else:
        log.info(f"No effect on {type(model).__name__}: gradient_checkpointing.")


def shallow_copy(model: Any, hardware: Hardware) -> Any:
    """The model on its device, with only as many blocks as it takes to have one of each kind."""
    blocks = decoder_blocks(model)
    kinds = [tuple(type(module) for module in block.modules()) for block in blocks]
    count = max(2, *(kinds.index(kind) + 1 for kind in kinds))
    copies: dict[int, Any] = {}  # One memo for both, so that the blocks share the copied config.
    copies[id(blocks)] = copy.deepcopy(blocks[:count], copies)
    shallow = copy.deepcopy(model, copies)
    for parameter in shallow.requires_grad_(False).parameters():
        parameter.data = parameter.data.to(hardware.device, _held_dtype(parameter, model.dtype, hardware))
    _move_buffers(shallow, hardware)
    return shallow


def place(policy: Policy, stored_dtype: torch.dtype, settings: ShardingSpec) -> None:
    """With several processes each reads only its own rows of every weight, so none ever holds the whole model."""
    hardware, mesh = policy.hardware, policy.world.mesh
    sources: dict[str, Tensor] = {}
    blocks = decoder_blocks(policy.causal_lm)
    float32_layers = _float32_layers(blocks, stored_dtype) if hardware.dtype != torch.float32 else []
    _move_buffers(policy, hardware)
    for name, parameter in policy.named_parameters():
        if parameter.is_floating_point():  # Quantised weights are in place already.
            sources[name] = parameter.detach()
            dtype = _held_dtype(parameter, stored_dtype, hardware)
            _replace(parameter, torch.empty(parameter.shape, dtype=dtype, device="meta"))
    if mesh:
        policy.sharding = shard(policy, blocks, float32_layers, mesh, hardware.dtype, settings)

    home = torch.device("cpu") if mesh and settings.offload_params else hardware.device
    for name, parameter in policy.named_parameters():
        if name in sources:
            _replace(parameter, torch.empty_like(parameter.detach(), device=home))
            fill(parameter, sources.pop(name))
    if mesh:  # FSDP takes the first module that runs for its root, and the sampler runs inner ones.
        policy.logprobs(build_row([Segment([0], [[0]])], hardware.device), 1.0)


def _replace(parameter: nn.Parameter, data: Tensor) -> None:
    """In place, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))


def _held_dtype(parameter: nn.Parameter, stored_dtype: torch.dtype, hardware: Hardware) -> torch.dtype:
    if not parameter.is_floating_point():
        return parameter.dtype
    # Frozen weights can be held in the compute type. Trained ones cannot: bfloat16 rounds small updates away.
    return torch.float32 if parameter.requires_grad or _needs_float32(parameter, stored_dtype) else hardware.dtype


def _needs_float32(parameter: nn.Parameter, stored_dtype: torch.dtype) -> bool:
    """transformers loads a few weights, such as routers, in float32 whatever the checkpoint's type."""
    return parameter.dtype == torch.float32 != stored_dtype


def _float32_layers(blocks: nn.ModuleList, stored_dtype: torch.dtype) -> list[nn.Module]:
    """The layers inside the blocks that have such weights, innermost first."""
    return [
        layer
        for block in blocks
        for name, layer in reversed(list(block.named_modules()))
        if name and ".lora_" not in name
        if any(_needs_float32(parameter, stored_dtype) for parameter in layer.parameters(recurse=False))
    ]


def _move_buffers(model: nn.Module, hardware: Hardware) -> None:
    for buffer in model.buffers():
        buffer.data = buffer.data.to(hardware.device)
