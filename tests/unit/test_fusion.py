"""Fused layers do less work and keep less, and give the gradients of the plain ones."""

import copy
import os
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from peft.tuners import lora
from torch._dynamo.utils import counters
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama

from rlcli.models import fusion
from rlcli.models.recomputing import keeping_recipes, recomputable
from rlcli.models.rows import Segment, build_row
from rlcli.training.micro_batch import make_micro_batch
from tests.support.batches import (
    CPU,
    LORA,
    make_batch,
    make_config,
    make_learner,
    make_policy,
    minibatches_of,
    perturb,
    weight_change,
)
from tests.support.plain import flat, relative_error

REWARDS = [[0, 1, 0.5, 3], [2, 0, 1, 1]]
needs_compiler = pytest.mark.skipif(
    not shutil.which("g++") and not os.environ.get("RLCLI_TEST_REQUIRE_ALL"), reason="needs g++"
)


def update_of(config, seed=0):
    learner = make_learner(config)
    perturb(learner.policy)
    return weight_change(learner, make_batch(REWARDS, config, seed))[0], learner


@needs_compiler
def test_compiled_layers_give_the_plain_update_and_new_lengths_compile_nothing(tiny_model):
    settings = {"model": tiny_model("qwen3"), "gradient_checkpointing": True, "pack_length": 40} | LORA
    expected, _ = update_of(make_config(**settings))
    before = counters["stats"]["unique_graphs"]
    config = make_config(**settings, torch_compile=True)
    actual, learner = update_of(config)
    graphs = counters["stats"]["unique_graphs"]
    assert relative_error(actual, expected) < 1e-5
    assert learner.policy.kernels.compiles
    assert graphs >= before + 3

    for seed in range(1, 6):
        weight_change(learner, make_batch(REWARDS, config, seed))
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize(
    ("broken", "reason"),
    [(lambda *_: 1 / 0, "division by zero"), (lambda activation, gate, up: gate * up, "changes its output")],
)
def test_a_compiler_that_fails_or_is_wrong_is_passed_over_with_a_note(broken, reason, tiny_model, monkeypatch, caplog):
    caplog.set_level("INFO", logger="rlcli")
    monkeypatch.setattr(fusion, "compiled", lambda function: broken if function is fusion._gated else function)
    actual, _ = update_of(make_config(tiny_model(), torch_compile=True))
    assert "Not using torch.compile" in caplog.text
    assert reason in caplog.text
    assert torch.equal(actual, update_of(make_config(tiny_model()))[0])


def test_an_mlp_that_only_looks_gated_keeps_its_own_code():
    class Clamping(modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=100)) * self.up_proj(x))

    config = LlamaConfig(hidden_size=32, intermediate_size=8)
    assert fusion._is_gated_mlp(modeling_llama.LlamaMLP(config))
    assert not fusion._is_gated_mlp(Clamping(config))


def test_after_an_update_the_model_is_the_stock_one_again(tiny_model):
    rotate = modeling_llama.apply_rotary_pos_emb
    _, learner = update_of(make_config(tiny_model("llama")))
    assert not any("forward" in vars(layer) or layer._forward_pre_hooks for layer in learner.policy.modules())
    assert modeling_llama.apply_rotary_pos_emb is rotate


def test_the_last_mlp_and_the_head_skip_the_prompt_and_what_tools_wrote(tiny_model):
    config = make_config(tiny_model())
    policy, [minibatch] = make_policy(config), minibatches_of(make_batch(REWARDS), config)
    whole = minibatch.samples[3]
    with_tool = replace(whole, is_sampled=whole.is_sampled.copy())
    with_tool.is_sampled[4:10] = False
    expected = policy(make_micro_batch([[whole]], CPU.device).row, 1.0).logprobs

    tokens = []
    for block in policy.decoder.layers:
        block.mlp.up_proj.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[-2]))
    actual = policy.logprobs(make_micro_batch([[with_tool]], CPU.device).row, 1.0)
    assert tokens == [len(whole.prompt.ids) + 15] * (len(tokens) - 1) + [16 - 6]
    torch.testing.assert_close(actual, expected * torch.tensor(with_tool.is_sampled))


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_the_lora_layer_has_pefts_gradients(dropout, tiny_model):
    policy = make_policy(make_config(tiny_model("qwen2"), **LORA, lora_dropout=dropout))
    perturb(policy)
    ours = policy.decoder.layers[0].self_attn.q_proj.train()
    theirs = copy.deepcopy(ours)
    theirs.__class__ = lora.Linear
    inputs = torch.randn(1, 7, ours.in_features, requires_grad=True)

    def gradients(layer):
        torch.manual_seed(0)
        trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        return flat(torch.autograd.grad(layer(inputs).square().sum(), [inputs, *trained]))

    assert relative_error(gradients(ours), gradients(theirs)) < 1e-6


def test_the_copies_of_a_shared_prefixs_keys_do_not_outlive_their_layer(tiny_model):
    policy, copies = make_policy(make_config(tiny_model())), []

    def watching(query, key, value, *layout, kernel=policy.kernels.attention):
        copies.extend(weakref.ref(states.untyped_storage()) for states in (key, value))
        return kernel(query, key, value, *layout)

    policy.kernels = replace(policy.kernels, attention=watching)
    logprobs = policy(build_row([Segment([5] * 20, [[6, 7], [8, 9]])], CPU.device), 1.0).logprobs
    assert logprobs.requires_grad
    assert copies
    assert not any(storage() for storage in copies)


def test_a_function_that_returns_its_input_leaks_nothing():
    storage = weakref.ref(recomputable(torch.nn.Identity(), torch.ones(3)).untyped_storage())
    assert storage() is None


def test_a_change_in_place_gives_the_right_gradient_or_an_error():
    weight = torch.tensor([3.0], requires_grad=True)
    with keeping_recipes():
        changed_result = recomputable(torch.neg, torch.tensor([2.0])).mul_(5) * weight
        inputs = torch.tensor([2.0])
        changed_input = recomputable(torch.neg, inputs) * weight
        inputs.zero_()
    assert torch.autograd.grad(changed_result, weight)[0] == -10
    with pytest.raises(RuntimeError, match="in place"):
        changed_input.backward()
