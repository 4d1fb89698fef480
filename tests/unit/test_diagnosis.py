"""Each diagnosis, on a small real run that was made to have the fault."""

import re

import pytest
import torch
import yaml

from rlcli.algorithm.advantages import ranked_differently, reward_shares
from rlcli.algorithm.loss import adapted_beta
from rlcli.config.resolve import learner_spec, report_spec
from rlcli.reporting.diagnosis import Diagnosis
from rlcli.reporting.logs import History
from tests.support.batches import make_config
from tests.support.runs import write_jsonl

JUDGE = """
def low(completion_ids): return [-sum(ids) / len(ids) / 100 for ids in completion_ids]
def high(completion_ids): return [sum(token > 128 for token in ids) for ids in completion_ids]
def rare(completion_ids, answer): return [sum(ids) * (a == "0") for ids, a in zip(completion_ids, answer)]
def long(completion_ids): return [len(ids) for ids in completion_ids]
def signed(completion_ids, answer): return [-s if a == "held out" else s for s, a in zip(low(completion_ids), answer)]
"""
QUICK = {"lr_scheduler": "constant", "save_strategy": "no", "log_rollouts_steps": 0, "trl.num_generations": 8}


def warnings_of(project, capsys, keys):
    """What the console said, which must be what the report will say."""
    project.write("judge.py", JUDGE)
    project.train(QUICK | keys)
    said = re.findall(r"warning: Step \d+: (.*)", capsys.readouterr().out)
    replayed = Diagnosis(report_spec(project.config(keys)), History.read(project.output))
    assert said == [finding.message for finding in replayed.findings.values()]
    return "\n".join(said)


def test_few_groups_with_signal_and_completions_that_are_cut_off(project, capsys):
    said = warnings_of(
        project, capsys, {"trl.reward_funcs": "judge.rare", "max_steps": 10, "shuffle_merged_datasets": False}
    )
    assert "only 15% of groups have a signal" in said
    assert re.search(r"\d+% of completions reach the length limit", said)


def test_collapsing_entropy_and_runaway_kl(project, capsys):
    keys = {"trl.reward_funcs": "judge.low", "trl.beta": 1e-6, "trl.max_completion_length": 2}
    said = warnings_of(project, capsys, keys | {"max_steps": 70, "learning_rate": 0.03})
    assert "entropy has collapsed" in said
    assert "KL from the reference has run away" in said


def test_one_reward_that_rises_at_the_cost_of_another(project, capsys):
    keys = {"trl.reward_funcs": ["judge.low", "judge.high"], "trl.reward_weights": [1, 0.001], "max_steps": 30}
    assert "`low` is improving while `high` gets worse" in warnings_of(project, capsys, keys)


def test_runaway_length(project, capsys):
    keys = {"trl.reward_funcs": "judge.long", "rollout.stop": "\ufffd", "trl.max_completion_length": 16}
    assert "completions have grown from" in warnings_of(
        project, capsys, keys | {"max_steps": 40, "learning_rate": 0.005}
    )


def test_an_evaluation_that_falls_while_the_reward_rises(project, capsys):
    write_jsonl(project.folder / "held.jsonl", [{"prompt": f"Say {n}", "answer": "held out"} for n in range(8)])
    keys = {"trl.reward_funcs": "judge.signed", "test_datasets": [{"path": "held.jsonl"}], "max_steps": 25}
    assert re.search(
        "held-out reward has fallen .*, while the training reward rises", warnings_of(project, capsys, keys)
    )


@pytest.mark.parametrize("seed", range(5))
def test_noise_around_a_healthy_level_raises_no_alarm(seed):
    generator, diagnosis = torch.Generator().manual_seed(seed), Diagnosis(None)
    levels = {"reward": 1, "rewards/a/mean": 0.5, "rewards/b/mean": 0.5, "entropy": 0.6, "kl": 0.2}
    levels |= {"completions/mean_length": 100, "completions/clipped_ratio": 0.3, "frac_reward_zero_std": 0.4}
    for step in range(1, 500):
        row = {key: level * (1 + 0.2 * torch.randn((), generator=generator).item()) for key, level in levels.items()}
        assert diagnosis.add_step(row | {"step": step}) == []


def test_influence_worked_by_hand():
    # The first group's rewards disagree, and the second one's agree.
    rewards = torch.tensor([[[1.0, 0], [0, 10]], [[1, 10], [0, 0]]], dtype=torch.float64)
    weights = torch.tensor([2.0, 1.0], dtype=torch.float64)
    assert reward_shares(rewards, weights, True, "group").tolist() == pytest.approx([2 / 3, 1 / 3], abs=1e-3)
    assert reward_shares(rewards, weights, False, "group").tolist() == pytest.approx([1 / 6, 5 / 6])
    assert ranked_differently(rewards, weights).tolist() == [True, False]
    assert not ranked_differently(rewards / torch.tensor([1, 10]), torch.ones(2, dtype=torch.float64)).any()


def test_influence_is_logged_and_printed(project, capsys):
    project.train({"rl": "gdpo", "trl.reward_funcs": ["rewards.low_ids"] * 2, "trl.reward_weights": [3, 1]})
    assert [row["rewards/low_ids/influence"] for row in project.read("metrics")] == pytest.approx([0.75] * 2)
    assert "low_ids 75%, low_ids_2 25%. GRPO and GDPO rank 0% of groups differently" in capsys.readouterr().out


def test_the_advice_on_a_runaway_kl_raises_beta_when_it_is_followed():
    diagnosis = Diagnosis(None)
    [finding] = [found for step in range(1, 11) for found in diagnosis.add_step({"step": step, "kl": 1.1})]
    advised = yaml.safe_load(re.search(r"`objective.adaptive_kl: (.*?)`", finding.message)[1])
    spec = learner_spec(make_config(trl={"beta": 0.1}, objective={"adaptive_kl": advised}), pack_length=1)
    assert adapted_beta(0.1, 1.1, 512, *spec.adaptive_kl) > 0.1
