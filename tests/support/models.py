"""The shapes of published models, as their config.json files give them."""

import json

from transformers import AutoConfig

from rlcli.commands.devices import describe_run
from rlcli.config.resolve import model_spec
from rlcli.config.schedule import make_layout
from rlcli.planning.workload import measure_model

_sizes = {}


def _shape(model_type, layers, hidden, intermediate, heads, key_heads, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 32768}
    return {"model_type": model_type, "vocab_size": 151936} | sizes | attention | others


PUBLISHED = {
    "Qwen2.5-1.5B": _shape("qwen2", 28, 1536, 8960, 12, 2, tie_word_embeddings=True),
    "Qwen2.5-7B": _shape("qwen2", 28, 3584, 18944, 28, 4, vocab_size=152064),
    "Qwen3-4B": _shape("qwen3", 36, 2560, 9728, 32, 8, head_dim=128, tie_word_embeddings=True),
    "Qwen3-8B": _shape("qwen3", 36, 4096, 12288, 32, 8, head_dim=128),
    "Qwen3-32B": _shape("qwen3", 64, 5120, 25600, 64, 8, head_dim=128),
    "Qwen3-30B-A3B": _shape(
        "qwen3_moe",
        48,
        2048,
        6144,
        32,
        4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "Llama-3.1-8B": _shape("llama", 32, 4096, 14336, 32, 8, vocab_size=128256),
    "Llama-3.3-70B": _shape("llama", 80, 8192, 28672, 64, 8, vocab_size=128256),
}


def folder_of(name, parent):
    """A model's folder that holds only its config.json."""
    (parent / name).mkdir()
    (parent / name / "config.json").write_text(json.dumps(PUBLISHED[name]))
    return str(parent / name)


def size_of(name, config):
    key = name, bool(config.adapter) and config.lora_r
    if key not in _sizes:
        _sizes[key] = measure_model(model_spec(config), AutoConfig.for_model(**PUBLISHED[name]))
    return _sizes[key]


def workload(name, config, gpus, processes=1, prompt_length=None):
    return describe_run(config, size_of(name, config), make_layout(config, processes), gpus, prompt_length)
