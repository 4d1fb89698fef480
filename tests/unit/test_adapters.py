"""Continuing, quantising, merging and pushing adapters, and the reference that goes with them."""

from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig
from typer.testing import CliRunner

import rlcli
from rlcli.cli import app
from rlcli.commands.train import open_trainer
from rlcli.models import weights
from rlcli.models.rows import Segment, build_row
from rlcli.models.weights import GatheredPolicy
from rlcli.storage import export
from tests.support.batches import CPU, LORA, learn, make_batch, make_config, make_learner, make_policy, trained_weights
from tests.support.plain import flat, gradient_of, load_plain, plain_logprobs, relative_error
from tests.support.runs import read_jsonl, saved_weights
from tests.support.vllm import as_flags

PROMPT, COMPLETION = [5, 6], [7, 8, 9, 10]


def train(project, keys):
    """Returns the trained policy's log-probs."""
    with open_trainer(project.config(keys)) as trainer:
        trainer.run()
    return torch.tensor(GatheredPolicy(trainer.learner.policy).logprobs(PROMPT, COMPLETION))


def assert_computes(model, expected, atol=1e-4):
    torch.testing.assert_close(plain_logprobs(model, PROMPT, COMPLETION), expected, atol=atol, rtol=0)


def merge(project, *flags):
    return CliRunner().invoke(app, ["merge-lora", str(project.config_path), *map(str, flags)])


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {}),
        ("llama", {"lora_modules_to_save": ["lm_head"]}),
        ("gemma3_text", {}),
        ("qwen3_moe", {}),
        ("gpt2", {}),
    ],
)
def test_adapter_and_merged_model_give_the_trained_logprobs(project, tiny_model, architecture, keys, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 50_000)
    base = tiny_model(architecture, dtype="bfloat16")
    trained = train(project, LORA | keys | {"base_model": base})
    assert (plain_logprobs(load_plain(base), PROMPT, COMPLETION) - trained).abs().max() > 0.05
    assert_computes(AutoPeftModelForCausalLM.from_pretrained(project.output, dtype=torch.float32), trained)

    assert merge(project, "--base-model", base).exit_code == 0
    assert (project.output / "merged/model.safetensors.index.json").exists()
    assert_computes(AutoModelForCausalLM.from_pretrained(project.output / "merged"), trained)


def test_merging_needs_an_adapter_and_does_not_overwrite_unasked(project):
    assert "There is no adapter" in merge(project).stderr
    project.train(LORA | {"save_steps": 1})
    assert merge(project).exit_code == 0
    last = saved_weights(project.output / "merged")
    assert merge(project).exit_code == 2
    assert merge(project, "--lora-model-dir", project.output / "checkpoint-1", "--overwrite-output-dir").exit_code == 0
    assert not torch.equal(saved_weights(project.output / "merged"), last)


def test_a_merged_model_ends_its_turn_where_training_did(project):
    keys = LORA | {"datasets.0.prompt_field": "prompt", "chat_template": "chatml", "max_steps": 1}
    keys |= {"special_tokens.additional_special_tokens": ["<|im_end|>"]}
    project.train(keys)
    assert merge(project, *as_flags(keys)).exit_code == 0
    end_of_turn = AutoTokenizer.from_pretrained(project.output / "merged").convert_tokens_to_ids("<|im_end|>")
    assert end_of_turn in GenerationConfig.from_pretrained(project.output / "merged").eos_token_id


def test_qlora_trains_on_four_bits_and_exports_what_it_trained(project, tiny_model):
    base = tiny_model(hidden_size=64, intermediate_size=64)
    keys = LORA | {"load_in_4bit": True, "base_model": base}
    assert torch.uint8 in {p.dtype for p in make_policy(project.config(keys)).parameters()}
    trained = train(project, keys | {"trl.beta": 0.1})
    assert project.read("metrics")[1]["kl"] > 0

    four_bit = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantised = AutoModelForCausalLM.from_pretrained(base, quantization_config=four_bit, device_map="cpu")
    # In eval mode, bitsandbytes computes in bfloat16 on CPUs that have it.
    plain = PeftModel.from_pretrained(quantised, project.output, is_trainable=True)
    for layer in plain.modules():
        layer.training = type(layer).__name__ == "Linear4bit"
    assert_computes(plain, trained)
    policy = make_policy(project.config(keys | {"lora_model_dir": "out"}))
    policy.logprobs(row := build_row([Segment(PROMPT, [COMPLETION])], CPU.device), 1.0)
    policy(row, 1.0).logprobs.sum().backward()
    plain_logprobs(plain, PROMPT, COMPLETION).sum().backward()
    assert relative_error(gradient_of(policy), gradient_of(plain)) < 1e-4
    assert merge(project, "--base-model", base, "--adapter", "qlora").exit_code == 0
    assert_computes(AutoModelForCausalLM.from_pretrained(project.output / "merged"), trained)


def test_a_continued_adapter_is_the_start_and_the_reference(project, tiny_model):
    base = {"base_model": tiny_model(dtype="bfloat16")}
    project.train(base | LORA | {"lora_modules_to_save": ["lm_head"]})
    keys = base | {"adapter": "lora", "lora_model_dir": "out", "trl.beta": 0.1}
    still = project.train(keys | {"learning_rate": 0, "output_dir": str(project.folder / "still")})
    assert torch.equal(saved_weights(still), saved_weights(project.output))
    moved = project.train(keys | {"output_dir": str(project.folder / "moved")})
    first, second = read_jsonl(moved / "metrics.jsonl")
    assert first["kl"] == 0 < second["kl"]
    assert rlcli.load_config(moved / "config.resolved.yaml").lora_r == 4

    with pytest.raises(rlcli.UserError, match="holds `lora_model_dir`"):
        project.train(keys | {"overwrite_output_dir": True})
    with pytest.raises(rlcli.UserError, match="does not fit"):
        project.train(keys | {"base_model": tiny_model(num_hidden_layers=1), "output_dir": str(project.folder / "x")})


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_the_reference_moves_towards_the_policy_at_its_interval(keys, tiny_model):
    trl = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.25}
    config = make_config(tiny_model(), trl, **keys)
    learner, batch = make_learner(config), make_batch([[0, 1, 0, 1]], config)
    start = trained_weights(learner.policy)
    learn(learner, batch)
    assert torch.equal(flat(learner.reference.weights.values()), start)
    learn(learner, batch, step=2)
    expected = 0.25 * trained_weights(learner.policy) + 0.75 * start
    torch.testing.assert_close(flat(learner.reference.weights.values()), expected)


def test_a_push_is_private_holds_only_the_model_and_can_be_retried(project, monkeypatch):
    api = mock.create_autospec(export.HfApi)
    monkeypatch.setattr(export, "HfApi", api)
    monkeypatch.setattr(export, "get_token", lambda: None)
    keys = LORA | {"hub_model_id": "owner/name"}
    with pytest.raises(rlcli.UserError, match="needs a Hub token"):
        project.train(keys)

    monkeypatch.setattr(export, "get_token", lambda: "token")
    api().upload_folder.side_effect = [OSError("connection reset"), None]
    with pytest.raises(rlcli.RunError, match=r"the result is in .*out, but the push .* failed: connection reset"):
        project.train(keys)
    adapter = load_file(project.output / "adapter_model.safetensors")
    project.train(keys | {"auto_resume_from_checkpoints": True})

    torch.testing.assert_close(load_file(project.output / "adapter_model.safetensors"), adapter, atol=0, rtol=0)
    assert len(project.read("metrics")) == 2
    api().create_repo.assert_called_with("owner/name", private=True, exist_ok=True)
    pushed = api().upload_folder.call_args.kwargs["allow_patterns"]
    assert {"adapter_model.safetensors", "adapter_config.json", "tokenizer.json", "README.md"} <= set(pushed)
    assert not [name for name in pushed if name.endswith((".jsonl", ".yaml", ".html")) or "checkpoint" in name]
