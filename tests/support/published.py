"""Tiny random checkpoints of today's models, each in the class that it is published in and with its processor."""

from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.tiny import EXPERTS, MIXED, SHAPE, UNBALANCED, make_tokenizer

# vLLM's CPU attention has no kernel for heads under 32.
TEXT = SHAPE | {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
TEXT |= {"head_dim": 32, "initializer_range": 0.1, "max_position_embeddings": 512}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWER |= {"initializer_range": 0.1}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for block in m.content %}{{ 'IMAGE' if block.type == 'image' else block.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@dataclass(frozen=True)
class Family:
    """How a multimodal model is wrapped around its language model. Token ids follow the byte tokenizer's 258."""

    tokens: dict  # By the name of the tokenizer's attribute.
    image_block: str  # What its chat template writes for an image.
    config: dict
    processor: object  # From a tokenizer.


@dataclass(frozen=True)
class Published:
    title: str
    model_class: str
    text: dict = field(default_factory=dict)
    family: Family | None = None

    @property
    def splits_rows(self):
        return "linear_attention" not in self.text.get("layer_types", [])


def _qwen(processor_class, video_class, **tower):
    def processor(tokenizer):
        patches = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
        size = {"shortest_edge": 64, "longest_edge": 1024}
        images = transformers.Qwen2VLImageProcessor(size=size, **patches)
        videos = getattr(transformers, video_class)(**patches)
        return getattr(transformers, processor_class)(images, tokenizer, videos, chat_template=tokenizer.chat_template)

    names = ("vision_start_token", "vision_end_token", "image_token", "video_token")
    tokens = dict(zip(names, ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"), strict=True))
    tower |= {"depth": 2, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
    tower |= {"out_hidden_size": 64, "initializer_range": 0.1}
    config = {f"{name}_id": 258 + number for number, name in enumerate(names)} | {"vision_config": tower}
    return Family(tokens, "<|vision_start|><|image_pad|><|vision_end|>", config, processor)


QWEN2_VL = _qwen("Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor", window_size=16, fullatt_block_indexes=[1])
QWEN3_VL = _qwen("Qwen3VLProcessor", "Qwen3VLVideoProcessor", num_position_embeddings=16, deepstack_visual_indexes=[0])
QWEN3_5 = _qwen("Qwen3VLProcessor", "Qwen3VLVideoProcessor", num_position_embeddings=16)
GEMMA3 = Family(
    {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    "<start_of_image>",
    {"boi_token_index": 258, "eoi_token_index": 259, "image_token_index": 260, "mm_tokens_per_image": 9}
    | {"vision_config": TOWER | {"image_size": 24, "patch_size": 4, "vision_use_head": False}},
    lambda tokenizer: transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 24, "width": 24}), tokenizer, tokenizer.chat_template, 9
    ),
)
GEMMA4 = Family(
    {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "video_token": "<|video|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "<|image|>",
    {"boi_token_id": 258, "eoi_token_id": 259, "image_token_id": 260, "video_token_id": 261, "audio_token_id": 262}
    | {
        "vision_config": TOWER
        | {
            "num_key_value_heads": 1,
            "head_dim": 32,
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "default_output_length": 70,
        }
    },
    lambda tokenizer: transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        tokenizer.chat_template,
    ),
)
MISTRAL3 = Family(
    {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
    "[IMG]",
    {"image_token_index": 258, "tie_word_embeddings": False}
    | {"vision_config": TOWER | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "head_dim": 32}},
    lambda tokenizer: transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4),
        tokenizer,
        patch_size=4,
        spatial_merge_size=2,
        chat_template=tokenizer.chat_template,
    ),
)
LLAMA4 = Family(
    {"start": "<|image_start|>", "end": "<|image_end|>", "patch": "<|patch|>", "image": "<|image|>"}
    | {"across": "<|tile_x_separator|>", "down": "<|tile_y_separator|>"},
    "<|image|>",
    {"boi_token_index": 258, "eoi_token_index": 259, "image_token_index": 260}
    | {
        "vision_config": TOWER
        | {"image_size": 16, "patch_size": 4, "intermediate_size": 128, "vision_output_dim": 32}
        | {"projector_input_dim": 32, "projector_output_dim": 32}
    },
    lambda tokenizer: transformers.Llama4Processor(
        transformers.Llama4ImageProcessor(size={"height": 16, "width": 16}, max_patches=2),
        tokenizer,
        patch_size=4,
        chat_template=tokenizer.chat_template,
    ),
)
SMOLVLM = Family(
    {"fake": "<fake_token_around_image>", "image": "<image>", "whole": "<global-img>", "end": "<end_of_utterance>"},
    "<image>",
    {"image_token_id": 259, "vision_config": TOWER | {"image_size": 16, "patch_size": 4}},
    lambda tokenizer: transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(max_image_size={"longest_edge": 16}, size={"longest_edge": 16}),
        tokenizer,
        image_seq_len=4,
        chat_template=tokenizer.chat_template,
    ),
)


def _axes(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **settings}}


HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
HYBRID |= _axes(mrope_section=[3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.5)
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 100.0}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": 2 * MIXED["layer_types"]}
WIDE_EXPERTS = EXPERTS | {"moe_intermediate_size": 32}
ROUTED = UNBALANCED | {"num_local_experts": 4, "num_experts_per_tok": 2}

# Every window, chunk and switch is shorter than a rollout.
MODELS = {
    "llama": Published("Llama 3", "LlamaForCausalLM"),
    "llama4": Published(
        "Llama 4",
        "Llama4ForConditionalGeneration",
        ROUTED
        | {"intermediate_size_mlp": 64, "attention_chunk_size": 8, "no_rope_layer_interval": 2}
        | {"floor_scale": 4, "attn_scale": 0.5},
        LLAMA4,
    ),
    "qwen2": Published("Qwen2.5", "Qwen2ForCausalLM", {"tie_word_embeddings": True, "vocab_size": 272}),
    "qwen3": Published("Qwen3", "Qwen3ForCausalLM"),
    "qwen3_moe": Published("Qwen3-MoE", "Qwen3MoeForCausalLM", WIDE_EXPERTS),
    "qwen3_5": Published("Qwen3.5", "Qwen3_5ForConditionalGeneration", HYBRID, QWEN3_5),
    "qwen3_5_moe": Published(
        "Qwen3.5-MoE",
        "Qwen3_5MoeForConditionalGeneration",
        HYBRID | WIDE_EXPERTS | {"shared_expert_intermediate_size": 32},
        QWEN3_5,
    ),
    "qwen2_5_vl": Published(
        "Qwen2.5-VL", "Qwen2_5_VLForConditionalGeneration", _axes(mrope_section=[4, 6, 6]), QWEN2_VL
    ),
    "qwen3_vl": Published(
        "Qwen3-VL", "Qwen3VLForConditionalGeneration", _axes(mrope_section=[6, 5, 5], mrope_interleaved=True), QWEN3_VL
    ),
    "gemma3": Published("Gemma 3", "Gemma3ForConditionalGeneration", MIXED | {"query_pre_attn_scalar": 32}, GEMMA3),
    "gemma4": Published(
        "Gemma 4",
        "Gemma4ForConditionalGeneration",
        MIXED
        | SHARED_KEYS
        | {"global_head_dim": 64, "hidden_size_per_layer_input": 16, "pad_token_id": 2}
        | {"vocab_size_per_layer_input": 272, "use_bidirectional_attention": "vision", "final_logit_softcapping": 5.0},
        GEMMA4,
    ),
    "mistral3": Published(
        "Mistral 3", "Mistral3ForConditionalGeneration", {"model_type": "mistral", "sliding_window": None}, MISTRAL3
    ),
    "idefics3": Published("SmolVLM", "Idefics3ForConditionalGeneration", {"model_type": "llama"}, SMOLVLM),
    "phi3": Published(
        "Phi-3 and Phi-4, with LongRoPE",
        "Phi3ForCausalLM",
        {"original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE},
    ),
    "olmo3": Published("OLMo 3", "Olmo3ForCausalLM", MIXED),
    "deepseek_v3": Published(
        "DeepSeek-V3",
        "DeepseekV3ForCausalLM",
        LATENT
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
        | {
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "first_k_dense_replace": 1,
            "n_group": 1,
            "topk_group": 1,
            "num_key_value_heads": 2,
        },
    ),
    "gpt_oss": Published("gpt-oss", "GptOssForCausalLM", MIXED | ROUTED),
}
MULTIMODAL = [name for name, model in MODELS.items() if model.family]


def published_class(name):
    return getattr(transformers, MODELS[name].model_class)


def save_published(folder, name, dtype=torch.float32, **text_settings):
    published, tokenizer = MODELS[name], make_tokenizer(template=TEMPLATE)
    settings = TEXT | published.text | text_settings
    if family := published.family:
        named = {f"{key.removesuffix('_token')}_token": token for key, token in family.tokens.items()}
        tokenizer.add_tokens(list(named.values()), special_tokens=True)
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM expects these of Gemma.
        template = TEMPLATE.replace("IMAGE", family.image_block)
        tokenizer.save_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, extra_special_tokens=named, chat_template=template
        )
        family.processor(tokenizer).save_pretrained(folder)
        settings = family.config | {"text_config": {"vocab_size": 272} | settings | {"vocab_size": 272}}
    else:
        tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    model = published_class(name)(AutoConfig.for_model(name, **settings))
    with torch.no_grad():
        for weight in model.parameters():  # Gemma's projection and others start at zero, which would hide a fault.
            if weight.dim() > 1 and not weight.any():
                weight.normal_(0, 0.1)
        # Gemma 4 does not scale its attention scores. With norms of 1 they are so large that bfloat16 changes even
        # transformers' own gradient by 40%, which would hide a fault.
        for key, weight in model.named_parameters():
            if name == "gemma4" and key.endswith("q_norm.weight"):
                weight /= len(weight) ** 0.5
    model.to(dtype).save_pretrained(folder)
    if name == "gemma3":  # Its published files are older than the names that transformers now writes.
        weights = load_file(folder / "model.safetensors")
        weights = {key.replace("vision_tower.", "vision_tower.vision_model."): value for key, value in weights.items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
