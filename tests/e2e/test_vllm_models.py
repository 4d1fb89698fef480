"""Today's models through real vLLM, with images where they take them. Each run proves every sync itself."""

import pytest

from tests.support.batches import LORA
from tests.support.published import MODELS
from tests.support.replay import write_data
from tests.support.vllm import needs_vllm, quickly_starting_vllm

pytestmark = needs_vllm

# What vLLM's CPU kernels need of a model.
WIDE_STATE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SHAPES = {
    "llama4": {"attention_chunk_size": 128, "num_experts_per_tok": 1},
    "deepseek_v3": {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128, "routed_scaling_factor": 1.0},
    "gemma4": {"use_bidirectional_attention": None, "pad_token_id": 0},
    "qwen3_5": WIDE_STATE,
    "qwen3_5_moe": WIDE_STATE,
}
IN_BFLOAT16 = ("qwen3_5", "qwen3_5_moe")


@pytest.fixture(scope="module")
def with_vllm(tmp_path_factory):
    with quickly_starting_vllm(tmp_path_factory.mktemp("vllm")) as executable:
        keys = {"trl.use_vllm": True, "vllm.executable": executable, "vllm.enable_prefix_caching": True}
        keys["vllm.extra_args"] = ["--num-gpu-blocks-override", "128"]  # Clearing gigabytes of cache takes seconds.
        yield keys | {"prompts_per_step": 3, "lr_scheduler": "constant", "rewards.workers": 0}


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("name", MODELS)
def test_vllm_samples_from_the_trainers_weights(name, tuning, project, published_model, with_vllm):
    if name != "gemma3":  # The CPU kernel cannot let an image's tokens see each other.
        write_data(project, name)
    keys = LORA if tuning == "lora" else {"freeze_mm_modules": False, "learning_rate": 0.003}
    if name in IN_BFLOAT16:
        keys = keys | {"vllm.dtype": "bfloat16"}
    project.train(with_vllm | keys | {"base_model": published_model(name, **SHAPES.get(name, {}))})
    gaps = [row[key] for row in project.read("metrics") for key in ("sampler/logprob_gap", "sampler/probe_gap")]
    assert max(gaps) < (0.03 if name in IN_BFLOAT16 else 1e-3)
