"""Today's models through real vLLM, with images where they take them. Each run proves every sync itself."""

import os
from dataclasses import replace
from itertools import product

import pytest

from rlcli import UserError
from rlcli.commands.train import open_trainer
from rlcli.models.weights import GatheredPolicy
from rlcli.sampling.vllm.proof import ProbeScores, SyncProbe
from tests.support.batches import LORA, perturb
from tests.support.published import MODELS
from tests.support.quantised import in_mxfp4, in_nf4
from tests.support.replay import write_data
from tests.support.vllm import USE_VLLM, needs_vllm

pytestmark = needs_vllm

# What vLLM's CPU kernels need of a model.
WIDE_STATE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
SHAPES = {
    "llama4": {"attention_chunk_size": 128, "num_experts_per_tok": 1},
    "deepseek_v3": {
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "head_dim": 64,
        "v_head_dim": 128,
    },
    "gemma4": {"use_bidirectional_attention": None, "pad_token_id": 0},
    "qwen3_5": WIDE_STATE,
    "qwen3_5_moe": WIDE_STATE,
}
SMALL_CACHE = ["--num-gpu-blocks-override", "128"]  # Clearing gigabytes of cache takes seconds.
# Each run starts a server, so by default these are the models that rlcli syncs or serves in a way of their own.
RUNS = [
    *product(["qwen3_vl", "gemma4", "mistral3", "phi3", "deepseek_v3"], ["lora"]),
    *product(["qwen3_5", "gpt_oss"], ["full"]),
]
if os.environ.get("RLCLI_TEST_ALL_SYNCS"):
    RUNS = list(product(MODELS, ["lora", "full"]))
IN_BFLOAT16 = ("qwen3_5", "qwen3_5_moe")


@pytest.fixture(scope="module")
def with_vllm(quick_vllm):
    keys = USE_VLLM | {"vllm.executable": quick_vllm.executable, "vllm.extra_args": SMALL_CACHE}
    return keys | {"prompts_per_step": 3, "lr_scheduler": "constant", "rewards.workers": 0}


def largest_gap(project):
    return max(row[key] for row in project.read("metrics") for key in ("sampler/logprob_gap", "sampler/probe_gap"))


@pytest.mark.parametrize(("name", "tuning"), RUNS)
def test_vllm_samples_from_the_trainers_weights(name, tuning, project, published_model, with_vllm):
    if name != "gemma3":  # The CPU kernel cannot let an image's tokens see each other.
        write_data(project, name)
    keys = LORA if tuning == "lora" else {"freeze_mm_modules": False, "learning_rate": 0.003}
    if name in IN_BFLOAT16:
        keys = keys | {"vllm.dtype": "bfloat16"}
    if name == "deepseek_v3":  # The CPU's own rotary kernel gives other results than transformers on these heads.
        keys = keys | {"vllm.extra_args": [*SMALL_CACHE, "-cc", '{"custom_ops": ["all", "-rotary_embedding"]}']}
    project.train(with_vllm | keys | {"base_model": published_model(name, **SHAPES.get(name, {}))})
    assert largest_gap(project) < (0.03 if name in IN_BFLOAT16 else 1e-3)


def test_on_text_alone_vllm_leaves_the_tower_out_and_applies_an_adapter(project, published_model, with_vllm, capsys):
    keys = LORA | {"base_model": published_model("qwen3_5", **WIDE_STATE), "vllm.dtype": "bfloat16"}
    project.train(with_vllm | keys | {"learning_rate": 0.03})
    assert "the adapter alone" in "".join(capsys.readouterr())
    assert "'language_model_only': True" in (project.output / "vllm.log").read_text()
    assert largest_gap(project) < 0.03


@pytest.mark.parametrize(("name", "quantised"), [("llama", in_nf4), ("gpt_oss", in_mxfp4)])
def test_vllm_serves_a_quantised_checkpoint_as_the_trainer_has_it(name, quantised, project, published_model, with_vllm):
    project.train(with_vllm | LORA | {"base_model": quantised(published_model(name), project.folder / "base")})
    assert largest_gap(project) < 1e-3


def test_with_images_later_turns_work_and_a_stale_tower_or_other_tokens_stop_the_run(
    project, published_model, with_vllm
):
    write_data(project, "qwen3_vl")
    keys = {"base_model": published_model("qwen3_vl"), "freeze_mm_modules": False, "image_size": 24}
    keys |= {"processor_kwargs": {"min_pixels": 64, "max_pixels": 256}, "trl.temperature": 0.7, "trl.top_k": 5}
    with open_trainer(project.config(with_vllm | keys)) as trainer:
        trainer.train_step()
        assert largest_gap(project) < 1e-3

        [server], policy = trainer.sampler.servers, trainer.learner.policy
        trainer.sampler.sync(version=1)
        first, ask = server.connection.use.image_probe, server.connection.likeliest_next
        theirs = ask(later := first.followed_by([50, 51]), 3, 0, None)
        assert GatheredPolicy(policy).next_token_logprobs(later, list(theirs)) == pytest.approx(
            list(theirs.values()), abs=1e-3
        )
        with pytest.raises(UserError, match="turns a prompt with images into other tokens"):
            ask(replace(first, unexpanded_ids=first.ids), 3, 0, None)

        # As if vLLM had ignored a change to the tower alone.
        perturb(policy.causal_lm.model.visual)
        probe = SyncProbe(server.connection)
        assert probe.gap(probe.read(), ProbeScores(GatheredPolicy(policy))) > 0.02
