"""Whatever rlcli trains, it can merge, evaluate and continue. What it cannot, it refuses before the weights load."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import (
    AutoProcessor,
    Gemma4Config,
    GenerationConfig,
)

import rlcli
from rlcli.commands.evaluate import evaluate
from rlcli.commands.merge import merge_adapter
from rlcli.commands.train import open_trainer
from rlcli.config.resolve import model_spec
from rlcli.models.loading import load_policy
from rlcli.models.weights import GatheredPolicy, has_plain_adapter
from rlcli.parallel.world import World
from tests.support.batches import CPU, LORA, make_config, make_policy
from tests.support.plain import flat, load_plain, plain_logprobs, relative_error
from tests.support.published import MODELS, published_class
from tests.support.quantised import copy_with, in_fp8, in_mxfp4, in_nf4
from tests.support.replay import PLAIN_STEP, Replay, load_published, weights_of
from tests.support.runs import ROOT

PROMPT, COMPLETION = [40], list(range(41, 52))
EMBEDDINGS = {"lora_modules_to_save": ["embed_tokens", "lm_head"]}


def logprobs_of(trainer):
    return torch.tensor(GatheredPolicy(trainer.learner.policy).logprobs(PROMPT, COMPLETION))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def train_merge_evaluate_and_continue(project, keys):
    """Returns the merged model's folder."""
    keys = keys | {"val_set_size": 2, "eval_on_start": False, "max_steps": 1}
    with open_trainer(project.config(keys)) as trainer:
        before = logprobs_of(trainer)
        trainer.run()
        trained = logprobs_of(trainer)
    assert (trained - before).abs().max() > 0.01

    merged = merge_adapter(project.config(keys), project.output)
    [name] = json.loads((merged / "config.json").read_text())["architectures"]
    loader = next(published_class(key) for key, model in MODELS.items() if model.model_class == name)
    model, report = loader.from_pretrained(merged, output_loading_info=True, attn_implementation="eager")
    assert not any(report.values()), report
    assert_close(plain_logprobs(model, PROMPT, COMPLETION), trained)

    [held_out] = project.read("eval")
    batch = evaluate(project.config(keys), str(project.output), None)
    assert sum(episode.total_reward for episode in batch.episodes) / 8 == pytest.approx(held_out["reward"])

    going_on = {"lora_model_dir": str(project.output), "output_dir": str(project.folder / "next")}
    with open_trainer(project.config(keys | going_on)) as trainer:
        assert_close(logprobs_of(trainer), trained)
    return merged


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"tokens": ["<go>"]} | EMBEDDINGS),
        ("llama", {"tokens": ["<go>"]}),
        ("llama", {"tokens": ["<go>"], "lora_target_modules": ["embed_tokens", "lm_head"]}),
        ("gemma3", {"tokens": [f"<go{number}>" for number in range(20)]} | EMBEDDINGS),
        ("llama", {"peft_use_dora": True}),
        ("qwen3_5", {"peft_use_dora": True, "adapter": "qlora"}),
        ("qwen3_moe", {"adapter": "qlora"}),
        ("llama4", {"adapter": "qlora"}),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_new_tokens_dora_and_quantised_experts_can_be_merged_evaluated_and_continued(
    project, published_model, name, keys
):
    train_merge_evaluate_and_continue(project, LORA | {"base_model": published_model(name)} | keys)


@pytest.mark.parametrize("adapter", ["lora", "qlora"])
def test_a_checkpoint_in_nf4_can_be_merged_evaluated_and_continued(project, published_model, adapter):
    base = in_nf4(published_model("llama"), project.folder / "base")
    train_merge_evaluate_and_continue(project, LORA | {"base_model": base, "adapter": adapter})
    assert "stored in 4-bit bitsandbytes, whose weights cannot" in project.validate({"base_model": base})["errors"]


@pytest.mark.parametrize(("name", "quantised"), [("gpt_oss", in_mxfp4), ("qwen3_moe", in_fp8)])
def test_a_checkpoint_in_a_format_for_inference_is_widened(project, published_model, name, quantised):
    original = published_model(name, dtype=torch.bfloat16)
    base = quantised(original, project.folder / "base")
    merged = train_merge_evaluate_and_continue(project, LORA | {"base_model": base})
    assert load_file(merged / "model.safetensors").keys() == load_file(Path(original, "model.safetensors")).keys()
    assert "cannot be quantised again" in project.validate(LORA | {"base_model": base, "adapter": "qlora"})["errors"]


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_other_quantised_checkpoints_are_refused_from_their_config_alone(project, tiny_model, method):
    base = copy_with(tiny_model(), project.folder / "base", quantization_config={"quant_method": method})
    Path(base, "model.safetensors").unlink()
    assert f"stored in {method}, which rlcli can neither" in project.validate(LORA | {"base_model": base})["errors"]


def test_doras_update_equals_pefts(project, published_model):
    base = published_model("llama")
    with open_trainer(project.config(PLAIN_STEP | LORA | {"base_model": base, "peft_use_dora": True})) as trainer:
        assert_close(logprobs_of(trainer), plain_logprobs(load_plain(base), PROMPT, COMPLETION))
        assert not has_plain_adapter(trainer.learner.policy.model, max_rank=64), "vLLM has no DoRA"
        trainer.exporter.save_adapter(start := project.folder / "start")
        trainer.run()
    plain, after = load_published(base, start), weights_of(load_published(base, project.output))
    before, expected = weights_of(plain), Replay(base, project.folder).step(plain, project.read("rollouts"))
    assert any("magnitude" in name for name in before)
    assert relative_error(flat(after[name] - before[name] for name in before), flat(expected.values())) < 1e-3


def adapted(model, **keys):
    """The last two parts of the names of what has an adapter."""
    policy = make_policy(make_config(model, **{"adapter": "lora"} | keys))
    layers = ((name, layer) for name, layer in policy.causal_lm.named_modules() if hasattr(layer, "lora_A"))
    names = (f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', '')}" for name, layer in layers)
    return {".".join(name.rstrip(".").split(".")[-2:]) for name in names}


EXPERTS = {"experts.gate_up_proj", "experts.down_proj"}


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe", "deepseek_v3", "gpt_oss", "llama4"])
def test_targets_mean_the_same_on_fused_experts_as_on_plain_layers(name, published_model):
    model = published_model(name)
    everything = adapted(model, lora_target_linear=True)
    assert everything > EXPERTS | {"self_attn.o_proj"}
    assert adapted(model, lora_target_linear=True, lora_target_modules=["o_proj"]) == everything
    assert adapted(model, lora_target_modules=["o_proj"]) == {"self_attn.o_proj"}
    assert adapted(model, lora_target_modules=["gate_proj", "up_proj", "down_proj"]) >= EXPERTS
    assert adapted(model, lora_target_modules=["o_proj", "down_proj"]) & EXPERTS == {"experts.down_proj"}
    assert adapted(model, lora_target_modules=r".*\.(o|down)_proj") & EXPERTS == {"experts.down_proj"}

    last = make_policy(make_config(model, adapter="lora", lora_target_modules=r".*\.1\..*\.(o|down)_proj"))
    assert {".layers.1." in weight for weight in last.trained_parameters()} == {True}


@pytest.mark.parametrize("key", [{"lora_dropout": 0.1}, {"peft_use_dora": True}], ids=lambda key: next(iter(key)))
def test_what_peft_cannot_do_to_experts_is_refused_or_named(project, published_model, key):
    refused = project.validate(LORA | key | {"base_model": published_model("qwen3_moe")})
    assert f"`{next(iter(key))}`: peft cannot apply it to the experts" in refused["errors"]
    warned = project.validate(LORA | key | {"base_model": published_model("gpt_oss")})
    assert "The experts get no adapter" in str(warned["warnings"])


def test_targets_are_matched_against_the_published_names_and_leave_the_tower_alone(project, published_model):
    model = published_model("qwen3_5")
    assert adapted(model, lora_target_modules=r"model\.language_model\..*\.q_proj") == {"self_attn.q_proj"}
    assert adapted(model, lora_target_modules=r".*(qkv|q_proj)") == {"self_attn.q_proj", "linear_attn.in_proj_qkv"}
    assert "attn.qkv" in adapted(model, lora_target_linear=True, freeze_mm_modules=False)
    assert adapted(published_model("gemma4"), lora_target_modules=["q_proj"], freeze_mm_modules=False) == {
        "self_attn.q_proj",
        "q_proj.linear",
    }
    with_norms = make_policy(make_config(model, **LORA, lora_modules_to_save=["norm"])).trained_parameters()
    assert {"language_model" in name for name in with_norms if "modules_to_save" in name} == {True}
    errors = project.validate({"base_model": model, "adapter": "lora", "lora_target_modules": ["qkv"]})["errors"]
    assert "set `freeze_mm_modules: false`" in errors


@pytest.mark.parametrize(
    ("name", "shape", "target"), [("deepseek_v3", {}, "kv_b_proj"), ("gemma4", {"attention_k_eq_v": True}, "k_proj")]
)
def test_an_adapter_that_vllm_would_apply_only_in_part_goes_merged(published_model, name, shape, target):
    for layer, goes_alone in ((target, False), ("o_proj", True)):
        policy = make_policy(make_config(published_model(name, **shape), adapter="lora", lora_target_modules=[layer]))
        assert has_plain_adapter(policy.model, max_rank=64) == goes_alone


@pytest.mark.parametrize("loader", [AutoPeftModel, AutoPeftModelForCausalLM])
def test_pefts_auto_classes_load_an_adapter_on_the_published_class(project, published_model, loader):
    with open_trainer(project.config(LORA | {"base_model": published_model("qwen3_5")})) as trainer:
        trainer.run()
        assert_close(plain_logprobs(loader.from_pretrained(project.output), PROMPT, COMPLETION), logprobs_of(trainer))


def test_a_result_keeps_all_generation_settings_and_the_weights_that_transformers_skips(project, published_model):
    base = Path(copy_with(published_model("qwen3_5"), project.folder / "base"))
    (base / "generation_config.json").write_text('{"temperature": 0.6, "repetition_penalty": 1.1}')
    drafting = {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(load_file(base / "model.safetensors") | drafting, base / "model.safetensors", {"format": "pt"})
    project.train({"base_model": str(base), "max_steps": 1})

    settings = GenerationConfig.from_pretrained(project.output)
    assert (settings.temperature, settings.repetition_penalty, settings.eos_token_id) == (0.6, 1.1, [1])
    assert torch.equal(load_file(project.output / "model.safetensors")["mtp.fc.weight"], drafting["mtp.fc.weight"])
    assert AutoProcessor.from_pretrained(project.output).chat_template == (base / "chat_template.jinja").read_text()


def test_a_vocabulary_of_32_tokens_loads(tiny_model):
    assert load_policy(model_spec(make_config(tiny_model(vocab_size=32))), 32, CPU, World()).shares_prompts


def test_gemma_4_in_its_default_size_gets_a_plan(project, tmp_path):
    Gemma4Config(architectures=["Gemma4ForConditionalGeneration"]).save_pretrained(tmp_path / "gemma")
    assert project.validate(LORA | {"base_model": str(tmp_path / "gemma")}, "--gpus", "1xH100")["valid"]


@pytest.mark.parametrize(
    "run",
    [
        "qwen3_5-lora",
        "qwen3_5-regex",
        "qwen3_5-full",
        "gemma3-lora",
        "gpt_oss-lora",
        "qwen3_moe-regex",
        "qwen3_moe-list",
    ],
)
def test_a_stored_run_with_other_names_resumes_merges_and_continues(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/other-names", tmp_path / "copy"))
    expected = torch.tensor(json.loads(Path("logprobs.json").read_text())[run])

    def config(**keys):
        return rlcli.load_config(f"{run}.yaml", keys)

    going_on = {"base_model" if run.endswith("full") else "lora_model_dir": f"out/{run}"}
    with open_trainer(config(output_dir="next", **going_on)) as trainer:
        assert_close(logprobs_of(trainer), expected)
    if not run.endswith("full"):
        merged = load_published(config().base_model, merge_adapter(config(), Path("out", run)))
        assert_close(plain_logprobs(merged, PROMPT, COMPLETION), expected)
    with open_trainer(config(max_steps=2, auto_resume_from_checkpoints=True)) as trainer:
        assert_close(logprobs_of(trainer), expected)
        assert bool(trainer.learner.optimizer.state()) != run.endswith("full"), "SGD alone has no state"
        trainer.run()
