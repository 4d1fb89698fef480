"""The losses that compare the policy with the sampler, and MaxRL, against values worked by hand and plain replays."""

import math

import pytest
import torch

from rlcli import UserError
from rlcli.algorithm.loss import expected_score, has_moved_too_far, vespo_weight
from rlcli.models.hardware import Hardware
from rlcli.models.rows import Segment, build_row
from tests.support.batches import (
    LORA,
    change_completion,
    make_batch,
    make_config,
    make_learner,
    make_policy,
    perturb,
    tokens_of,
    weight_change,
)
from tests.support.plain import gradient_of, load_plain, plain_distributions, relative_error
from tests.support.runs import saved_weights


def logs(*probabilities):
    return torch.tensor(probabilities).log()


def test_dppo_drops_a_token_by_the_change_in_its_probability_in_the_advantages_direction():
    policy, sampler = logs(0.75, 0.75, 0.25, 0.25, 0.1, 0.65), logs(0.5, 0.5, 0.5, 0.5, 0.001, 0.5)
    advantages = torch.tensor([1.0, -1, 1, -1, 1, 1])
    # The fifth has a ratio of 100, which PPO would clip.
    assert has_moved_too_far(policy, sampler, advantages, 0.2, 0.2).tolist() == [True, False, False, True, False, False]


@pytest.mark.parametrize(
    ("policy", "sampler", "coefficients"),
    [
        # All ratios are within 0.5 to 5, so the weighted scores cancel.
        ([0.5, 0.3], [0.4, 0.4], [0, 0]),
        # The first ratio is 0.25, so the expectation lacks that token's score.
        ([0.2, 0.5], [0.8, 0.12], [-0.2, 0]),
        # The first has a ratio of 0.25 and the rest one of 0.3 / 0.05 = 6, so only the second counts.
        ([0.2, 0.5], [0.8, 0.15], [0, 0.5]),
        # The rest has a ratio of 0.4 / 0.05 = 8, so only the two count.
        ([0.4, 0.2], [0.65, 0.3], [0.4, 0.2]),
        # The second is padding.
        ([0.2, 1.0], [0.8, 0.0], [-0.2, 0]),
    ],
)
def test_the_expected_score_worked_by_hand(policy, sampler, coefficients):
    logprobs = logs(policy).requires_grad_()
    expected_score(logprobs, logs(sampler), 0.5, 5).sum().backward()
    assert logprobs.grad[0].tolist() == pytest.approx(coefficients, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_with_score_centering_a_constant_advantage_pulls_the_policy_nowhere(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(12, generator=generator, requires_grad=True)
    policy, sampler = logits.log_softmax(-1), (2 * torch.randn(12, generator=generator)).log_softmax(-1)
    ratio = (policy - sampler).exp().detach()
    uncentred = (sampler.exp() * ratio * ((ratio >= 0.5) & (ratio <= 5)) * policy).sum()
    centred = uncentred - expected_score(policy[None], sampler[None], 0.5, 5).sum()
    assert torch.autograd.grad(uncentred, logits, retain_graph=True)[0].norm() > 0.01
    assert torch.autograd.grad(centred, logits)[0].norm() < 1e-6


def test_vespos_weight_worked_by_hand():
    weights = vespo_weight(logs(1, 2, 0.5, 1e30), power=torch.tensor(2.0), decay=torch.tensor(3.0))
    assert weights.tolist() == pytest.approx([1, 4 * math.exp(-3), math.exp(1.5) / 4, 0])


def test_maxrl_divides_by_the_groups_mean():
    batch = make_batch([[1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0]], make_config(trl={"scale_rewards": "mean"}))
    expected = [3, -1, -1, -1, 1 / 3, 1 / 3, 1 / 3, -1, 0, 0, 0, 0]
    assert [episode.advantage for episode in batch.episodes] == pytest.approx(expected, rel=1e-3)
    with pytest.raises(UserError, match=r"never negative.*a total of -2"):
        make_batch([[1, -2]], make_config(trl={"scale_rewards": "mean"}))


def sampled_by_other_weights(model, config):
    """A batch whose log-probs are a perturbed model's, and that model's distributions."""
    sampler, batch, distributions = load_plain(model), make_batch([[0, 1, 0, 1], [3, 0, 1, 2], [1] * 4], config), []
    perturb(sampler, size=0.04)
    for episode in batch.episodes:
        prompt, ids = tokens_of(episode)
        distributions.append(theirs := plain_distributions(sampler, prompt, ids).detach())
        top = theirs.topk(8)
        likeliest = [
            list(zip(*place, strict=True)) for place in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]
        change_completion(episode, logprobs=theirs[range(len(ids)), ids].tolist(), likeliest=likeliest)
    return batch, distributions


def dppo(policy, sampler, ids, advantage):
    ours, theirs = policy[range(len(ids)), ids], sampler[range(len(ids)), ids]
    is_kept = (ours.exp() - theirs.exp()) * math.copysign(1, advantage) <= 0.001
    return (is_kept * advantage * (ours - theirs).exp() - 0.05 * (ours - theirs) ** 2).sum()


def score_centering(policy, sampler, ids, advantage):
    """The expectation over the whole vocabulary, with the sampler's tail taken as proportional to the policy's."""
    is_top = torch.zeros_like(sampler, dtype=torch.bool).scatter(1, sampler.topk(8).indices, True)
    ours, theirs = policy.exp().detach(), sampler.exp()
    tail_scale = (theirs * ~is_top).sum(-1, keepdim=True) / (ours * ~is_top).sum(-1, keepdim=True)
    modelled = torch.where(is_top, theirs, ours * tail_scale)

    def weight(ratio):
        return ratio * ((ratio >= 0.8) & (ratio <= 1.25))

    expectation = (modelled * weight(ours / modelled) * policy).sum()
    return advantage * ((weight(ours / theirs) * policy)[range(len(ids)), ids].sum() - expectation)


def off_policy_mask(policy, sampler, ids, advantage):
    ours, theirs = policy[range(len(ids)), ids], sampler[range(len(ids)), ids]
    is_kept = advantage >= 0 or (theirs - ours).mean() <= 0.02
    return is_kept * advantage * ((ours - theirs).exp().detach().clamp(max=3) * ours).sum()


def vespo(policy, sampler, ids, advantage):
    ours, theirs = policy[range(len(ids)), ids], sampler[range(len(ids)), ids]
    ratio = (ours - theirs).exp().detach().clamp(max=3).prod()
    power, decay = (2, 3) if advantage >= 0 else (3, 2)
    return ratio**power * (decay * (1 - ratio)).exp() * advantage * ours.sum()


@pytest.mark.parametrize(
    ("objective", "trl", "dropped"),
    [
        (dppo, {"loss_type": "dppo", "epsilon": 0.001, "dppo_kl_coef": 0.05}, "policy/dropped_tokens"),
        (
            score_centering,
            {"score_centering": True, "score_centering_min": 0.8, "score_centering_max": 1.25},
            "policy/dropped_tokens",
        ),
        (off_policy_mask, {"off_policy_mask_threshold": 0.02}, "policy/off_policy_tokens"),
        (vespo, {"loss_type": "vespo"}, "sampler/signal_lost"),
    ],
    ids=["dppo", "score centering", "off-policy mask", "vespo"],
)
def test_the_update_on_another_samplers_rollouts_equals_a_plain_replay(tiny_model, objective, trl, dropped):
    config, plain = make_config(tiny_model(), {"use_vllm": True} | trl, pack_length=40), load_plain(tiny_model())
    batch, distributions = sampled_by_other_weights(tiny_model(), config)
    change, metrics = weight_change(make_learner(config), batch)
    tokens = sum(episode.sampled_length for episode in batch.episodes)
    for episode, sampler in zip(batch.episodes, distributions, strict=True):
        prompt, ids = tokens_of(episode)
        (objective(plain_distributions(plain, prompt, ids), sampler, ids, episode.advantage) / tokens).backward()
    assert relative_error(change, gradient_of(plain)) < 1e-4
    assert 0.03 < metrics[dropped] < 0.9


@pytest.mark.parametrize(
    "keys",
    [
        {"trl.loss_type": "score_centering", "trl.score_centering_min": 0.9, "rollout.async_steps": 2},
        {"trl.use_adaptive_entropy": True, "trl.entropy_target": 9, "trl.entropy_coef_delta": 0.1},
    ],
    ids=["the sampler's likeliest tokens", "the steered entropy bonus"],
)
def test_a_checkpoint_holds(project, keys):
    keys = keys | LORA | {"max_steps": 4, "save_steps": 2}
    unbroken = project.train(keys)
    project.train(
        keys | {"resume_from_checkpoint": str(unbroken / "checkpoint-2"), "output_dir": str(project.folder / "again")}
    )
    assert torch.equal(saved_weights(project.folder / "again"), saved_weights(unbroken))


def test_a_float32_head_brings_bfloat16_log_probs_closer(tiny_model):
    model, prompt, ids = tiny_model(num_hidden_layers=1, initializer_range=1.0), [3, 4], list(range(9, 80))
    bfloat16, errors = Hardware(torch.device("cpu"), torch.bfloat16), {}
    for casts in (False, True):
        policy = make_policy(make_config(model, {"cast_lm_head_to_fp32": casts}), bfloat16)
        row = build_row([Segment(prompt, [ids])], bfloat16.device)
        tokens = policy.tokens_of(row)
        hidden = policy.hidden_states(tokens, policy.mixer_for(row, tokens))[row.predictors]
        exact = (hidden.double() @ policy.head.layer.weight.double().T).log_softmax(-1)[range(len(ids)), ids]
        errors[casts] = (policy.logprobs(row, 1.0) - exact).abs().max()
    assert errors[True] < 1e-4 < 0.01 < errors[False]
