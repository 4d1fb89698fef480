import copy
import math
import weakref
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlcli.models import kernels
from rlcli.models.hardware import Hardware
from rlcli.models.rows import Segment, build_row
from rlcli.system.errors import RunError, UserError
from rlcli.training.optimizer import MAX_SKIPS_IN_A_ROW
from tests.support.batches import (
    CPU,
    LORA,
    change_completion,
    learn,
    make_batch,
    make_config,
    make_learner,
    make_policy,
    perturb,
    tokens_of,
    trained_weights,
    weight_change,
)
from tests.support.plain import load_plain, plain_logprobs, relative_error

REWARDS = [[0, 1, 0, 1], [3, 0, 1, 2]]
BFLOAT16 = Hardware(torch.device("cpu"), torch.bfloat16)


def update(model, trl=None, rewards=REWARDS, hardware=CPU, **keys):
    config = make_config(model, trl, **keys)
    learner = make_learner(config, hardware)
    perturb(learner.policy)
    return weight_change(learner, make_batch(rewards, config))


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape[1]))
    return calls


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "bnpo"])
def test_the_gradient_is_the_same_however_the_step_is_split(loss_type, tiny_model):
    trl = {"loss_type": loss_type, "mask_truncated_completions": True, "beta": 0.1}
    whole, _ = update(tiny_model(), trl, pack_length=512)
    for pack_length in (1, 25, 50):
        assert relative_error(update(tiny_model(), trl, pack_length=pack_length)[0], whole) < 1e-5


def test_a_prompt_is_computed_once_and_a_group_without_signal_not_at_all(tiny_model):
    config = make_config(tiny_model())
    batch, learner = make_batch([[0, 1, 0, 1], [1, 1, 1, 1]], config), make_learner(config)
    row_lengths = count_calls(learner.policy.model.get_input_embeddings())
    learn(learner, batch)
    pairs = list(map(tokens_of, batch.groups[0].episodes))
    assert row_lengths == [len(pairs[0][0]) + sum(len(completion) - 1 for _, completion in pairs)]


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_gradient_checkpointing_recomputes_and_keeps_the_gradient(keys, tiny_model):
    config = make_config(tiny_model(), gradient_checkpointing=True, **keys)
    learner = make_learner(config)
    perturb(learner.policy)
    calls = count_calls(learner.policy.causal_lm.model.layers[0].input_layernorm)
    change, _ = weight_change(learner, make_batch(REWARDS, config))
    assert len(calls) == 2
    assert relative_error(change, update(tiny_model(), **keys)[0]) < 1e-5


def test_a_step_with_every_completion_masked_contributes_a_finite_zero(tiny_model):
    config = make_config(tiny_model(), {"mask_truncated_completions": True, "beta": 0.1})
    batch = make_batch(REWARDS, config)
    for episode in batch.episodes:
        episode.stop_reason = "length"
    change, metrics = weight_change(make_learner(config), batch)
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)
    assert not change.any()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_update_is_never_applied(poison, tiny_model, caplog):
    config = make_config(tiny_model(), optimizer="adamw_torch", learning_rate=0.01)
    learner, good, bad = make_learner(config), make_batch(REWARDS, config), make_batch(REWARDS, config)
    bad.episodes[0].advantage = poison

    change, metrics = weight_change(learner, bad)
    assert not change.any()
    assert (metrics["grad_norm"], metrics["skipped_updates"]) == (None, 1)
    assert "not finite" in caplog.text
    # Nor has it left a trace in Adam's state or in the gradients.
    assert torch.equal(weight_change(learner, good)[0], weight_change(make_learner(config), good)[0])

    for _ in range(MAX_SKIPS_IN_A_ROW - 1):
        learn(learner, bad)
    with pytest.raises(RunError, match="in a row"):
        learn(learner, bad)
    assert trained_weights(learner.policy).isfinite().all()


@pytest.mark.parametrize("keys", [{}, LORA | {"lora_modules_to_save": ["lm_head"]}], ids=["full", "lora"])
def test_small_updates_do_not_vanish_under_bf16(keys, tiny_model):
    model = tiny_model("qwen3", dtype="bfloat16")
    learner = make_learner(make_config(model, optimizer="adamw_torch", learning_rate=1e-6, **keys), BFLOAT16)
    trained = [parameter for parameter in learner.policy.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data.fill_(0.02)
    for _ in range(100):
        sum(parameter.sum() for parameter in trained).backward()
        learner.optimizer.apply_gradients()
    assert (0.02 - trained_weights(learner.policy)).aminmax() == pytest.approx((1e-4, 1e-4), rel=0.01)


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_bf16_compute_gives_nearly_the_float32_update(keys, tiny_model):
    model = tiny_model(initializer_range=0.05)
    error = relative_error(
        update(model, {"beta": 0.1}, hardware=BFLOAT16, **keys)[0], update(model, {"beta": 0.1}, **keys)[0]
    )
    assert 1e-4 < error < 0.05


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "granite", "lfm2"])
def test_full_logits_are_never_held_in_the_forward_backward_or_reference_pass(name, tiny_model):
    vocabulary = 20_000
    model = tiny_model(name, vocab_size=vocabulary, hidden_size=8, head_dim=2)
    config = make_config(model, {"beta": 0.1})
    learner, batch = make_learner(config), make_batch(REWARDS, config)
    with LargestTensor() as largest:
        learn(learner, batch)
    assert largest.elements <= vocabulary * 8, "nothing may be larger than the embeddings"

    prompt, completion = [5, 19_999], [7, 1023, 1024, 19_999]
    scores = make_policy(config)(build_row([Segment(prompt, [completion])], CPU.device), 1.0)
    torch.testing.assert_close(scores.logprobs, plain_logprobs(load_plain(model), prompt, completion))


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_target_modules": ["q_proj", "lm_head"]},
        {"lora_target_modules": ["embed_tokens"], "lora_target_linear": True},
        {"lora_target_modules": ".*(q|v)_proj", "lora_modules_to_save": ["lm_head"], "peft_use_rslora": True},
    ],
)
def test_adapters_on_the_head_and_embeddings_count_in_the_policy_and_not_in_the_reference(keys, tiny_model):
    learner = make_learner(make_config(tiny_model("qwen3"), {"beta": 0.1}, adapter="lora", **keys))
    perturb(learner.policy, size=0.2)
    prompt, completion = [5, 6], [7, 8, 9]
    row = build_row([Segment(prompt, [completion])], CPU.device)
    adapted = copy.deepcopy(learner.policy.model)
    adapted.set_attn_implementation("eager")
    base = plain_logprobs(load_plain(tiny_model("qwen3")), prompt, completion)

    with learner.reference.in_place_of_policy():
        torch.testing.assert_close(learner.policy.logprobs(row, 1.0), base)
    torch.testing.assert_close(learner.policy(row, 1.0).logprobs, plain_logprobs(adapted, prompt, completion))
    assert (learner.policy(row, 1.0).logprobs - base).abs().mean() > 0.05


def test_a_misspelt_lora_target_is_refused_although_another_matches(tiny_model):
    with pytest.raises(UserError, match=r"no layer `v_prj`. Did you mean `v_proj`"):
        make_policy(make_config(tiny_model(), adapter="lora", lora_target_modules=["q_proj", "v_prj"]))


def test_lora_dropout_changes_the_gradient_but_is_no_sampler_gap(tiny_model):
    config = make_config(tiny_model(), **LORA, lora_dropout=0.5)
    learner, batch = make_learner(config), make_batch(REWARDS, config)
    perturb(learner.policy)
    for episode in batch.episodes:
        prompt, completion = tokens_of(episode)
        row = build_row([Segment(prompt, [completion])], CPU.device)
        change_completion(episode, logprobs=learner.policy(row, 1.0).logprobs.tolist())
    change, metrics = weight_change(learner, batch)
    assert metrics["sampler/logprob_gap"] < 1e-5
    assert relative_error(change, update(tiny_model(), **LORA)[0]) > 0.1


@pytest.mark.parametrize("keys", [{}, {"pad_to_multiple_of": 8}, {"gradient_checkpointing": True}], ids=str)
def test_attention_masks_do_not_pile_up_over_the_rows_of_a_step(keys, tiny_model, monkeypatch):
    masks, most_alive = weakref.WeakValueDictionary(), [0]

    def watched(query, key, value, mask, options, real=kernels._masked):
        masks[id(mask)] = mask
        most_alive[-1] = max(most_alive[-1], len(masks))
        return real(query, key, value, mask, options)

    monkeypatch.setattr(kernels, "_masked", watched)
    config = make_config(tiny_model("qwen2"), {"beta": 0.1}, pack_length=1, **keys)
    learner = make_learner(config)
    for groups in (1, 8):
        most_alive.append(0)
        batch = make_batch([[0, 1]] * groups, config)
        learn(learner, batch)
    assert 0 < most_alive[1] <= most_alive[2] <= 3, "one for the prompt's window, and two for the completion"
    assert not masks


def test_the_same_update_on_two_threads_is_the_same_to_the_last_bit(tiny_model, request):
    """All completions send a gradient to the prompt's last token. Torch splits that sum only in a row this long."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    changes = [update(tiny_model(), rewards=[range(256)], pack_length=4096)[0] for _ in range(4)]
    assert all(torch.equal(change, changes[0]) for change in changes)
