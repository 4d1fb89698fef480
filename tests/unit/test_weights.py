import copy
import weakref

import pytest
import torch
from safetensors.torch import load_file

from rlcli.models import weights
from rlcli.models.hardware import Hardware
from rlcli.models.weights import GatheredPolicy, has_plain_adapter, save_shards
from tests.support.batches import LORA, make_config, make_policy, perturb
from tests.support.plain import load_plain, plain_logprobs
from tests.support.tiny import ARCHITECTURES


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_without_the_adapter_the_weights_are_those_in_the_models_files(name, tiny_model):
    policy = make_policy(make_config(tiny_model(name)))
    sent, stored = (
        dict(GatheredPolicy(policy).weights(torch.float32)),
        load_file(f"{tiny_model(name)}/model.safetensors"),
    )
    if policy.causal_lm.config.tie_word_embeddings:
        assert torch.equal(sent.pop("lm_head.weight"), policy.causal_lm.get_input_embeddings().weight)
    torch.testing.assert_close(sent, stored, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "keys", "is_plain"),
    [
        ("qwen3", {"peft_use_rslora": True}, True),
        ("gpt2", {}, True),
        ("qwen3", {"lora_r": 16}, False),
        ("qwen3", {"lora_target_modules": ["embed_tokens", "lm_head"]}, False),
        ("qwen3", {"lora_modules_to_save": ["lm_head"]}, False),
        ("qwen3_moe", {}, False),
    ],
)
def test_merged_weights_compute_what_the_adapter_does(name, keys, is_plain, tiny_model, tmp_path):
    policy = make_policy(make_config(tiny_model(name), **LORA | keys))
    perturb(policy)
    assert has_plain_adapter(policy.model, max_rank=8) == is_plain
    save_shards(GatheredPolicy(policy).weights(torch.float32), tmp_path)
    policy.causal_lm.config.save_pretrained(tmp_path)

    adapted = copy.deepcopy(policy.model)
    adapted.set_attn_implementation("eager")
    merged, base = load_plain(tmp_path), load_plain(tiny_model(name))
    expected = plain_logprobs(adapted, [5, 6], [7, 8, 9])
    torch.testing.assert_close(plain_logprobs(merged, [5, 6], [7, 8, 9]), expected, atol=1e-4, rtol=0)
    assert (plain_logprobs(base, [5, 6], [7, 8, 9]) - expected).abs().max() > 0.01


def test_merging_100_times_leaves_a_bf16_base_bit_identical(tiny_model):
    policy = make_policy(make_config(tiny_model(), **LORA), Hardware(torch.device("cpu"), torch.bfloat16))
    perturb(policy)
    before, first = copy.deepcopy(policy.state_dict()), dict(GatheredPolicy(policy).weights(torch.bfloat16))
    for _ in range(100):
        last = dict(GatheredPolicy(policy).weights(torch.bfloat16))
    assert torch.bfloat16 in {tensor.dtype for tensor in before.values()}
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(last, first, atol=0, rtol=0)


def test_a_shard_leaves_memory_once_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 16)
    copies, alive = [], []

    class Watched(torch.Tensor):
        def to(self, *arguments, **options):
            copied = self.as_subclass(torch.Tensor).to(*arguments, **options)
            copies.append(weakref.ref(copied))
            alive.append(sum(reference() is not None for reference in copies))
            return copied

    save_shards(((name, torch.randn(2).as_subclass(Watched)) for name in "abcde"), tmp_path)
    assert alive == [1, 2, 1, 2, 1]


def test_large_models_are_written_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 16)
    tensors = {name: torch.randn(2) for name in "abcde"}
    save_shards(tensors.items(), tmp_path)
    shards = [load_file(file) for file in sorted(tmp_path.glob("model-*-of-00003.safetensors"))]
    assert [sorted(shard) for shard in shards] == [["a", "b"], ["c", "d"], ["e"]]
