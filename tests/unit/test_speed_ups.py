"""What makes rlcli fast changes no result."""

import copy

import pytest
import torch
from peft.tuners import lora

from rlcli.data.renderer import CompletionDecoder
from rlcli.models import frozen, onednn
from tests.support.batches import (
    LORA,
    make_batch,
    make_config,
    make_learner,
    make_policy,
    make_sampler,
    perturb,
    requests_for,
    weight_change,
)
from tests.support.plain import flat, plain_logprobs, relative_error
from tests.support.tiny import make_tokenizer

needs_onednn = pytest.mark.skipif(onednn.CAPABILITY is None, reason="this torch has no oneDNN")


@pytest.fixture
def onednn_calls(monkeypatch):
    """Use oneDNN whatever the processor and however small the model."""
    calls = []
    for name, value in {"CAPABILITY": "AVX512", "NARROWEST_MODEL": 1, "SMALLEST_SIDE": 2}.items():
        monkeypatch.setattr(onednn, name, value)
    monkeypatch.setattr(onednn, "_linear", lambda *given, real=onednn._linear: calls.append(1) or real(*given))
    return calls


@needs_onednn
@pytest.mark.parametrize(
    ("name", "keys"), [("qwen2", {}), ("gpt2", {}), ("llama", LORA | {"gradient_checkpointing": True})]
)
def test_an_update_through_onednn_equals_torchs_own(tiny_model, name, keys, request):
    config = make_config(tiny_model(name), {"beta": 0.1}, **keys)

    def change():
        learner = make_learner(config)
        perturb(learner.policy)
        return weight_change(learner, make_batch([[0, 1, 0, 3], [2, 0, 1, 1]], config))[0]

    expected = change()
    calls = request.getfixturevalue("onednn_calls")
    assert relative_error(change(), expected) < 1e-5
    assert len(calls) > 20


@pytest.mark.parametrize("rows", [1, 13, 16, 100])
@pytest.mark.parametrize("width", [48, 192])
def test_a_frozen_layer_without_onednn_is_torchs_own(width, rows, monkeypatch):
    monkeypatch.setattr(onednn, "CAPABILITY", None)
    layer, inputs = torch.nn.Linear(64, width).requires_grad_(False), torch.randn(1, rows, 64)
    torch.testing.assert_close(onednn.frozen_linear(layer.weight, layer.bias)(inputs), layer(inputs))


@needs_onednn
@pytest.mark.parametrize("share", [0.15, 0], ids=["merged", "no room"])
@pytest.mark.parametrize("keys", [{}, {"lora_target_modules": ["lm_head"], "lora_modules_to_save": ["norm"]}])
def test_sampling_from_merged_copies_is_the_adapters_and_leaves_it_untouched(
    tiny_model, keys, share, onednn_calls, monkeypatch
):
    monkeypatch.setattr(frozen, "COPY_SHARE_OF_MEMORY", share)
    config = make_config(tiny_model("qwen2"), **LORA | keys)
    policy = make_policy(config)
    perturb(policy)
    before, layers = flat(policy.parameters()), list(policy.modules())
    sampler = make_sampler(policy, config, CompletionDecoder(make_tokenizer(), [], []))
    [completion] = sampler.sample(requests_for([5, 6, 7], 1, seed=0))
    assert (torch.equal(flat(policy.parameters()), before), list(policy.modules())) == (True, layers)
    assert bool(onednn_calls) == bool(share)

    plain = copy.deepcopy(policy.model)
    plain.set_attn_implementation("eager")
    for layer in plain.modules():
        if isinstance(layer, lora.Linear):
            layer.__class__ = lora.Linear
    expected = plain_logprobs(plain, [5, 6, 7], completion.ids)
    torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)
