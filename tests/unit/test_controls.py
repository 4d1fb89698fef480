"""The `objective:` controls and the further losses, against values worked by hand and plain forward passes."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from rlcli.algorithm.controllers import adapted_beta
from rlcli.algorithm.loss import cispo_loss, sapo_loss, sequence_ratio
from rlcli.config.resolve import credit_spec
from rlcli.rollout.credit import assign_advantages, cut_by_tokens
from rlcli.types import Batch, Group, Task
from tests.support.batches import (
    LORA,
    change_completion,
    learn,
    make_batch,
    make_config,
    make_episode,
    make_learner,
    minibatches_of,
    perturb,
    tokens_of,
    trained_weights,
    weight_change,
)
from tests.support.plain import flat, gradient_of, load_plain, plain_distributions, plain_logprobs, relative_error

REWARDS = [[0, 1, 0.5, 3], [2, 0, 1, 1], [1, 1, 1, 1]]


def credited(objective, with_tool=False):
    """Two episodes of 3 and 2 tokens, with advantages 2 and -2 before any control. A tool may write the second."""
    first, config = (
        make_episode([1], [5, 6, 7], rewards={"a": 4}),
        make_config(trl={"scale_rewards": False}, objective=objective),
    )
    if with_tool:
        first.turns = make_episode([1], [5]).turns + make_episode([1, 5, 6], [7]).turns
    batch = Batch([Group(Task(""), [first, make_episode([1], [5, 6], rewards={"a": 0})])])
    assign_advantages(batch.groups, credit_spec(config))
    return [value for sample in minibatches_of(batch, config)[0].samples for value in sample.advantages]


def test_advantages_are_clipped_then_discounted_then_normalised():
    assert credited({"max_reward_clip": 1}) == [1, 1, 1, -1, -1]
    assert credited({"discount": 0.5}) == [0.5, 1, 2, -1, -2]
    assert credited({"discount": 0.5}, with_tool=True) == [1, 0, 2, -1, -2]
    # 0.25, 0.5, 1, -0.5, -1 have the mean 0.05, and squared deviations that add up to 2.55.
    expected = [value / (math.sqrt(2.55 / 4) + 1e-4) for value in (0.2, 0.45, 0.95, -0.55, -1.05)]
    assert credited({"max_reward_clip": 1, "discount": 0.5, "adv_norm": True}) == pytest.approx(expected)


def test_a_step_is_cut_where_the_tokens_balance():
    assert cut_by_tokens([10, 1, 1, 4, 4], 2) == [0, 1, 1, 1, 1]
    assert cut_by_tokens([2] * 6, 3) == [0, 0, 1, 1, 2, 2]


@given(st.lists(st.integers(0, 50), min_size=1, max_size=20), st.integers(1, 6))
def test_no_minibatch_is_empty_or_far_above_its_share(lengths, parts):
    parts = min(parts, len(lengths))
    numbers = cut_by_tokens(lengths, parts)
    assert (sorted(numbers), set(numbers)) == (numbers, set(range(parts)))
    sizes = [sum(n for n, number in zip(lengths, numbers, strict=True) if number == part) for part in range(parts)]
    assert max(sizes) <= sum(lengths) / parts + max(lengths)


@pytest.mark.parametrize(("kl", "factor"), [(6.6, 1.01), (60, 1.02), (0, 0.98)])
def test_beta_follows_the_kl(kl, factor):
    assert adapted_beta(0.1, kl, completions=1000, target=6, horizon=10_000) == pytest.approx(0.1 * factor)


def test_the_further_losses_worked_by_hand():
    ratio, advantages, logprobs = torch.tensor([0.5, 3.0]), torch.tensor([2.0, -1.0]), torch.tensor([-1.0, -2.0])
    assert cispo_loss(ratio, logprobs, advantages, cap=2).tolist() == [1, -4]
    assert sapo_loss(ratio, advantages, 2, 0.5).tolist() == pytest.approx([-4 / (1 + math.e), 8 / (1 + 1 / math.e)])
    logprobs, is_trained = torch.tensor([2.0, 8.0, 7.0, 3.0]).log(), torch.tensor([True, True, False, True])
    ratios = sequence_ratio(logprobs, torch.zeros(4), torch.tensor([0, 0, 0, 1]), is_trained)
    assert ratios.tolist() == pytest.approx([4, 4, 4, 3])


def pairs(batch):
    return list(map(tokens_of, batch.episodes))


def test_each_minibatch_is_a_whole_update_divided_by_its_own_tokens(tiny_model):
    config = make_config(tiny_model(), {"epsilon": 0.05}, objective={"n_minibatches": 3}, learning_rate=0.05)
    batch, plain = make_batch([*REWARDS[:2], [1, 0, 0, 5]], config), load_plain(tiny_model())
    start, old = trained_weights(plain), [plain_logprobs(plain, *pair).detach() for pair in pairs(batch)]
    numbers = cut_by_tokens([episode.sampled_length for episode in batch.episodes], 3)
    for number in range(3):
        members = [(e, before) for e, before, n in zip(batch.episodes, old, numbers, strict=True) if n == number]
        for episode, before in members:
            ratio = (plain_logprobs(plain, *tokens_of(episode)) - before).exp()
            gain = torch.minimum(ratio * episode.advantage, ratio.clamp(0.95, 1.05) * episode.advantage)
            (-gain.sum() / sum(member.sampled_length for member, _ in members)).backward()
        torch.optim.SGD(plain.parameters(), lr=0.05).step()
        plain.zero_grad()
    change, metrics = weight_change(make_learner(config), batch)
    assert relative_error(change, trained_weights(plain) - start) < 1e-4
    assert metrics["clip_ratio/region_mean"] > 0


def test_token_advantages_reach_the_gradient_even_of_a_group_without_signal(tiny_model):
    config = make_config(tiny_model(), objective={"discount": 0.8, "adv_norm": True})
    batch, plain = make_batch(REWARDS, config), load_plain(tiny_model())
    [minibatch] = minibatches_of(batch, config)
    assert minibatch.samples[-1].advantages.any() and not batch.groups[-1].has_signal
    for pair, sample in zip(pairs(batch), minibatch.samples, strict=True):
        gain = plain_logprobs(plain, *pair) @ torch.tensor(sample.advantages)
        (gain / sum(episode.sampled_length for episode in batch.episodes)).backward()
    assert relative_error(weight_change(make_learner(config), batch)[0], gradient_of(plain)) < 1e-4


def test_the_learner_steers_beta_by_the_token_mean_of_the_kl(tiny_model):
    config = make_config(tiny_model(), {"beta": 0.1})
    batch, plain, learner = make_batch(REWARDS, config), load_plain(tiny_model()), make_learner(config)
    reference = flat(plain_logprobs(plain, p, c) for p, c in pairs(batch))
    perturb(plain)
    difference = reference - flat(plain_logprobs(plain, p, c) for p, c in pairs(batch))
    kl = (difference.exp() - difference - 1).mean().item()
    learner = make_learner(
        make_config(tiny_model(), {"beta": 0.1}, objective={"adaptive_kl": {"target": kl / 1.1, "horizon": 24}})
    )
    perturb(learner.policy)
    assert learn(learner, batch)["beta"] == pytest.approx(0.1 * (1 + 0.1 * 12 / 24), rel=1e-4)


@pytest.mark.parametrize("key", ["early_stop_kl", "early_stop_imp_ratio"])
def test_an_update_past_a_limit_leaves_weights_and_optimiser_untouched(tiny_model, key, caplog):
    def run(iterations, limit=1e9):
        keys = {"optimizer": "adamw_torch", "learning_rate": 0.01, "objective": {key: limit}}
        config = make_config(tiny_model(), {"num_iterations": iterations}, **keys)
        learner = make_learner(config)
        metrics = learn(learner, make_batch(REWARDS, config))
        return learner, flat([trained_weights(learner.policy), *learner.optimizer.state().values()]), metrics

    once, state, _ = run(iterations=1)
    before, after = load_plain(tiny_model()), load_plain(tiny_model())
    torch.nn.utils.vector_to_parameters(trained_weights(once.policy), after.parameters())
    ratio = flat(
        plain_logprobs(after, p, c) - plain_logprobs(before, p, c) for p, c in pairs(make_batch(REWARDS))
    ).exp()
    measured = (ratio if key == "early_stop_imp_ratio" else ratio - 1 - ratio.log()).mean().item()

    _, stopped, metrics = run(iterations=2, limit=0.999 * measured)
    assert (metrics["skipped_updates"], torch.equal(stopped, state)) == (1, True)
    assert f"`objective.{key}`" in caplog.text
    assert run(iterations=2, limit=1.001 * measured)[2]["skipped_updates"] == 0


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_mixture_of_experts_gets_its_own_balancing_loss(tiny_model, name, checkpointing):
    model = tiny_model(name, router_aux_loss_coef=0.5)
    config = make_config(model, gradient_checkpointing=checkpointing, pad_to_multiple_of=32)
    batch = Batch([Group(Task(""), [make_episode([5, 6, 7], [8, 9, 10])])])
    plain = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    balance = plain(torch.tensor([[5, 6, 7, 8, 9]]), output_router_logits=True).aux_loss
    (-0.5 * balance).backward()
    change, metrics = weight_change(make_learner(config), batch)
    assert relative_error(change, gradient_of(plain)) < 1e-3
    assert metrics["aux_loss"] == pytest.approx(balance.item())


def test_a_dense_model_refuses_a_balancing_loss(project):
    assert "has no load-balancing loss" in project.validate({"trl.router_aux_loss_coef": 0.1})["errors"]


def test_a_cut_distribution_is_compared_with_the_trainers_over_the_same_candidates(tiny_model):
    config = make_config(tiny_model(), {"use_vllm": True, "temperature": 0.7})
    batch, plain = make_batch(REWARDS, config), load_plain(tiny_model())
    for episode, (prompt, ids) in zip(batch.episodes, pairs(batch), strict=True):
        logprobs = plain_distributions(plain, prompt, ids, 0.7)
        candidates = [list({token, *row.topk(3).indices.tolist()}) for token, row in zip(ids, logprobs, strict=True)]
        rows = zip(logprobs, ids, candidates, strict=True)
        halved = [(row[token] - row[some].logsumexp(0)).item() - math.log(2) for row, token, some in rows]
        change_completion(episode, logprobs=halved, candidates=candidates)
    metrics = learn(make_learner(config), batch)
    assert metrics["sampling/importance_sampling_ratio/mean"] == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize(("name", "keys"), [("llama", LORA), ("gemma2", {}), ("lfm2", {})])
def test_padded_rows_have_few_shapes_and_the_same_gradients(tiny_model, name, keys):
    keys = keys | {"pack_length": 96, "learning_rate": 0.01}
    config = make_config(tiny_model(name), {"beta": 0.1}, **keys)
    tight, padded = (
        make_learner(config),
        make_learner(make_config(tiny_model(name), {"beta": 0.1}, pad_to_multiple_of=32, **keys)),
    )
    shapes = {tight: set(), padded: set()}
    for learner, seen in shapes.items():
        learner.policy.register_forward_pre_hook(lambda _, a, seen=seen: seen.add((len(a[0].ids), len(a[0].targets))))
    for seed in range(50 if name == "llama" else 2):
        batch = make_batch(REWARDS[: random.Random(seed).randint(1, 3)], config, seed)
        padded.policy.load_state_dict(tight.policy.state_dict())
        (expected, logged), (change, metrics) = weight_change(tight, batch), weight_change(padded, batch)
        assert relative_error(change, expected) < 1e-3
        assert metrics == pytest.approx(logged, rel=1e-3, abs=1e-5)
    assert shapes[padded] <= {(32, 32), (64, 64), (96, 96)}
    assert len(shapes[tight]) > (30 if name == "llama" else 1)
