import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlcli.algorithm.advantages import gdpo_advantages, gdpo_scores, grpo_advantages, with_unknowns_as_average
from rlcli.reporting.metrics import step_metrics
from tests.support.batches import make_batch, make_config

NAN = math.nan


def table(values):
    return torch.tensor(values, dtype=torch.float64)


def one_reward(*groups):
    return table(groups)[..., None]


def grpo(rewards, weights=(1,), scale="group"):
    return grpo_advantages(rewards, table(weights), scale)


def gdpo(rewards, weights=(1,)):
    return gdpo_advantages(rewards, table(weights))


@pytest.mark.parametrize(
    ("second", "grpo_value", "gdpo_value"), [((0, 0), 0, 0), ((0, 1), 0.707, 0.707), ((1, 1), 0.707, 1.414)]
)
def test_the_table_in_the_gdpo_paper(second, grpo_value, gdpo_value):
    rewards = table([[(0, 0), second]])
    assert grpo(rewards, [1, 1])[0].tolist() == pytest.approx([-grpo_value, grpo_value], abs=1e-3)
    assert gdpo_scores(rewards, table([1, 1]))[0].tolist() == pytest.approx([-gdpo_value, gdpo_value], abs=1e-3)


def test_gdpo_follows_the_weights_where_grpo_follows_the_scale():
    rewards = table([[(1, 0), (0, 10)]])
    assert gdpo(rewards, [2, 1]).argmax() == 0
    assert grpo(rewards, [2, 1]).argmax() == 1


def test_gdpo_normalises_over_the_step_even_with_one_reward():
    # Scores are (-0.707, 0.707, 0, 0), whose standard deviation is 1 / sqrt(3).
    expected = [-math.sqrt(1.5), math.sqrt(1.5), 0, 0]
    assert gdpo(one_reward([0, 1], [5, 5])).flatten().tolist() == pytest.approx(expected, abs=1e-3)


def test_a_missing_score_is_left_out_of_the_baseline():
    rewards = one_reward([1, NAN, 0, 1], [NAN, 4, NAN, NAN], [NAN] * 4)
    assert grpo(rewards, scale="none")[0].tolist() == pytest.approx([1 / 3, 0, -2 / 3, 1 / 3])
    for advantages in (grpo(rewards), grpo(rewards, scale="batch"), gdpo(rewards)):
        assert advantages[0, 1] == 0
        assert advantages[0, 0] > 0 > advantages[0, 2]
        assert not advantages[1:].any()


def test_the_share_of_missing_scores_is_logged():
    metrics = step_metrics(make_batch([[1, None, 0, 1]], make_config()), {}, seconds=1)
    assert metrics["rewards/reward0/missing_ratio"] == 0.25
    assert metrics["rewards/reward0/mean"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("advantages", [grpo, gdpo])
def test_equal_rewards_give_exact_zeros_and_nearly_equal_ones_stay_bounded(advantages):
    result = advantages(one_reward([0.3] * 8, [0.3] * 7 + [0.9], [0.1 + 0.2] * 3 + [0.3] * 5))
    assert not result[0].any()
    assert not result[2].any()
    assert 2 < result[1].max() < math.sqrt(24)


def test_a_gdpo_group_has_signal_although_its_plain_sums_are_equal():
    def zero_share(weights):
        config = make_config(rl="gdpo", trl={"reward_funcs": ["a.a", "b.b"], "reward_weights": weights})
        return step_metrics(make_batch([[(1, 0), (0, 1)]], config), {}, seconds=1)["frac_reward_zero_std"]

    assert zero_share([2, 1]) == 0
    assert zero_share([1, 1]) == 1


scores = st.one_of(st.just(NAN), st.integers(-3, 3), st.floats(-1e6, 1e6))
steps = st.lists(st.lists(st.tuples(scores, scores), min_size=4, max_size=4), min_size=1, max_size=4).map(table)


@given(steps)
def test_advantages_are_finite_and_cancel_in_every_group(rewards):
    for advantages in (grpo(rewards, [2, -1]), grpo(rewards, [2, -1], "batch"), gdpo(rewards, [2, -1])):
        assert advantages.abs().max() <= math.sqrt(advantages.numel())
        assert advantages.sum(1).abs().max() < 1e-2
        assert not advantages[rewards.isnan().all(-1)].any()


@given(steps)
def test_the_order_of_groups_and_completions_does_not_matter(rewards):
    torch.testing.assert_close(gdpo(rewards.flip(0, 1), [2, 1]).flip(0, 1), gdpo(rewards, [2, 1]), atol=1e-2, rtol=0)


def test_a_score_that_is_unknown_counts_as_its_groups_mean_and_not_as_zero():
    nan = float("nan")
    rewards = torch.tensor([[[1, 0.8], [1, nan], [1, 0.4], [nan, nan]]], dtype=torch.float64)
    filled = with_unknowns_as_average(rewards, torch.tensor([False, True]))
    assert grpo_advantages(filled, torch.ones(1, 1, 2), "none").tolist() == [pytest.approx([0.2, 0, -0.2, 0])]
