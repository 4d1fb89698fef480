"""Tiny random models and a byte tokenizer, built from configs without any download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BOS, EOS, VOCABULARY = 0, 1, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # Large, so that attending to the wrong token shows.
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
WINDOW = {"sliding_window": 5}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
UNBALANCED = {"router_aux_loss_coef": 0.0}  # That loss depends on the packing, so plain passes are no reference for it.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16} | UNBALANCED

PACKED = {
    "llama": {"tie_word_embeddings": True, "attention_dropout": 0.3},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "olmo2": {},
    "olmo3": MIXED,
    "gemma2": MIXED | {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": MIXED | {"head_dim": 8, "query_pre_attn_scalar": 4, "final_logit_softcapping": 3.0},
    "mistral": WINDOW,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": 4},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.2},
    "cohere": {"logit_scale": 0.3},
    "qwen3_moe": EXPERTS,
    "qwen2_moe": EXPERTS | MIXED | {"use_sliding_window": True, "shared_expert_intermediate_size": 16},
    "mixtral": WINDOW | UNBALANCED | {"num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "gpt_oss": MIXED | UNBALANCED | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
}
FALLBACK = {"mamba": {"state_size": 4, "initializer_range": 0.1}, "bloom": {}}
IS_OLDEST_TRANSFORMERS = transformers.__version__.startswith("5.17.")
if IS_OLDEST_TRANSFORMERS:  # Its LFM2 passes no options on to its convolutions, so they cannot follow a row.
    FALLBACK["lfm2"] = PACKED.pop("lfm2")
ARCHITECTURES = PACKED | FALLBACK
# transformers keeps this one's router in float32.
OTHERS = {"glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}}


def make_tokenizer(adds_bos=True, template=TEMPLATE):
    """One token per byte. The pad token is the EOS token."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def save_model(folder, architecture="llama", **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **(SHAPE | (ARCHITECTURES | OTHERS)[architecture] | settings))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)
