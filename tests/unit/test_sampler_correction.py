import math

import pytest
import torch

from rlcli.algorithm.loss import sampler_correction
from rlcli.reporting.diagnosis import Diagnosis
from tests.support.batches import change_completion, make_batch, make_config, make_learner, tokens_of, weight_change
from tests.support.plain import gradient_of, load_plain, plain_logprobs, relative_error


def correct(ratios, sample_of, mode, lowest=None):
    return sampler_correction(torch.tensor(ratios).log(), torch.tensor(sample_of), mode, lowest, 3.0).tolist()


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [3, 0.5, 2, 2, 0.25, 1]),
        ("token_mask", [0, 0.5, 2, 2, 0, 1]),
        ("sequence_truncate", [2, 2, 3, 3, 0.25, 0.25]),
        ("sequence_mask", [2, 2, 0, 0, 0, 0]),
    ],
)
def test_the_four_modes_worked_by_hand(mode, expected):
    assert correct([4, 0.5, 2, 2, 0.1, math.nan], [0, 0, 1, 1, 2, 2], mode, lowest=0.25) == pytest.approx(expected)
    assert all(map(math.isfinite, correct([1e30, 1e30, 1e-30], [0, 0, 1], mode)))


@pytest.mark.parametrize(("gap", "under_trls_default"), [(-0.01, 0.135), (0.01, 0)])
def test_a_small_gap_on_200_tokens_wipes_out_a_sequence_weight_but_not_ours(gap, under_trls_default):
    ratios, sample_of = [math.exp(gap)] * 200, [0] * 200
    assert correct(ratios, sample_of, "sequence_mask") == pytest.approx([under_trls_default] * 200, abs=1e-3)
    assert correct(ratios, sample_of, make_config().trl.vllm_importance_sampling_mode) == pytest.approx(ratios)


def update_with_gap(model, gap, **trl):
    config, plain = make_config(model, {"use_vllm": True} | trl, pack_length=40), load_plain(model)
    batch = make_batch([[0, 1, 0, 1], [3, 0, 1, 2]], config)
    for episode in batch.episodes:
        change_completion(episode, logprobs=(plain_logprobs(plain, *tokens_of(episode)) - gap).tolist())
    return batch, *weight_change(make_learner(config), batch)


@pytest.mark.parametrize(
    ("trl", "factor"),
    [
        ({}, lambda length: math.exp(0.1)),
        ({"vllm_importance_sampling_correction": False}, lambda length: 1),
        ({"use_vllm": False}, lambda length: 1),
        ({"vllm_importance_sampling_mode": "sequence_truncate"}, lambda length: min(3, math.exp(0.1 * length))),
        ({"vllm_importance_sampling_mode": "sequence_mask"}, lambda length: math.exp(0.1 * length) * (length < 11)),
    ],
)
def test_the_correction_weights_the_gradient(trl, factor, tiny_model):
    batch, change, metrics = update_with_gap(tiny_model(), 0.1, **trl)
    plain = load_plain(tiny_model())
    for episode in batch.episodes:
        weight = factor(episode.sampled_length) * episode.advantage / sum(e.sampled_length for e in batch.episodes)
        (weight * plain_logprobs(plain, *tokens_of(episode)).sum()).backward()
    assert relative_error(change, gradient_of(plain)) < 1e-4
    assert metrics["sampler/logprob_gap"] == pytest.approx(0.1, abs=1e-4)


def test_lost_signal_is_logged_and_warned_about(tiny_model):
    _, _, metrics = update_with_gap(tiny_model(), -0.5)
    assert metrics["sampler/signal_lost"] == pytest.approx(1 - math.exp(-0.5), abs=1e-4)
    [finding] = Diagnosis(None).add_step({"step": 1} | metrics)
    assert "takes away over 25% of the signal" in finding.message
