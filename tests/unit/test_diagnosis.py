"""Each diagnosis, on a small real run that was made to have the fault."""

import random
import re
import shlex

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from rlcli.algorithm.advantages import ranked_differently, reward_shares
from rlcli.algorithm.controllers import adapted_beta
from rlcli.cli import app
from rlcli.config.resolve import learner_spec, report_spec
from rlcli.reporting.diagnosis import Diagnosis
from rlcli.reporting.doubts import doubts_of
from rlcli.reporting.logs import History
from tests.support.batches import make_config
from tests.support.runs import read_jsonl, write_jsonl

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
    write_jsonl(project.folder / "held.jsonl", [{"prompt": f"Say {n}", "answer": "held out"} for n in range(1, 9)])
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


def step_row(step, reward=None, **changes):
    """A step of a run that learns steadily, with two rewards and eight prompts."""
    noise = random.Random(step).gauss(0, 0.03)
    reward = min(0.2 + step / 50, 0.8) + noise if reward is None else reward
    row = {"step": step, "epoch": step / 100, "groups": 8, "reward": reward, "reward_std": 0.4, "reward_sem": 0.03}
    for name in "ab":
        figures = {"mean": reward / 2, "std": 0.3, "sem": 0.02, "missing_ratio": 0, "frac_zero_std": 0.25}
        row |= {f"rewards/{name}/{key}": value for key, value in figures.items()}
    row |= {"frac_reward_zero_std": 0.25, "completions/clipped_ratio": 0.1, "tricks/empty": 0, "tricks/loop": 0.05}
    return row | {key.replace("__", "/"): value for key, value in changes.items()}


def evaluations(before, after, last_step=30, prompts=32, sem=0.05, **others):
    pairs = (0, before), (last_step, after)
    return [{"step": step, "groups": prompts, "reward": mean, "reward_sem": sem, **others} for step, mean in pairs]


def judged(changes_at=lambda step: {}, steps=30, held_out=None):
    rows = [step_row(step, **changes_at(step) or {}) for step in range(1, steps + 1)]
    diagnosis = Diagnosis(None, History(rows, evaluations(0.2, 0.8, steps) if held_out is None else held_out))
    return list(diagnosis.findings.values()), " ".join(doubts_of(diagnosis))


def test_a_run_that_learns_has_neither_findings_nor_doubts():
    assert judged() == ([], "")


ZERO = {"rewards__b__mean": 0, "rewards__b__std": 0, "rewards__b__frac_zero_std": 1}
ONE_GROUP_VARIES = {"rewards__b__mean": 1 / 64, "rewards__b__std": 0.125, "rewards__b__frac_zero_std": 7 / 8}
UNSCORED = {"rewards__b__mean": None, "rewards__b__missing_ratio": 1, "rewards__b__frac_zero_std": 1}


@pytest.mark.parametrize(
    ("changes_at", "said"),
    [
        (lambda step: ZERO, "`b` has not varied within any of 32 groups"),
        (
            lambda step: {"rewards__a__mean": 0.3} | (ZERO if step > 15 else {}),
            "`b` has collapsed, beginning at step 16",
        ),
        (lambda step: UNSCORED, "`b` scored no completion of 32 groups"),
        (lambda step: step > 15 and UNSCORED, "`b` scored no completion of"),
        (lambda step: {"tools__call_frequency": 0}, "no tool was called in 10 steps"),
        (lambda step: {"tools__call_frequency": 1, "tools__failure_frequency": 1}, "every tool call of 10 steps"),
        (lambda step: step > 9 and {"skipped_updates": 1, "grad_norm": None}, "every update of the last 3 steps"),
        (lambda step: step > 20 and {"reward": 0.05}, "beginning at step 21"),
        (
            lambda step: step > 12 and {"tricks__empty": 0.9, "rewards__b__mean": 0.9},
            "gaming `b`: since step 13, more and more completions are empty (0% to 90%)",
        ),
        (
            lambda step: {"rewards__a__mean": 0.1, "rewards__b__mean": 0.1, "tricks__loop": 0.8 * (step > 12)},
            "end in a loop (0% to 80%), although no reward pays",
        ),
    ],
)
def test_a_fault_is_named_and_nothing_else(changes_at, said):
    [finding], _ = judged(changes_at)
    assert said in finding.message


@pytest.mark.parametrize(
    "changes_at",
    [
        lambda step: step % 3 and UNSCORED,
        lambda step: step > 15 and ZERO | {"rewards__b__mean": 1},
        lambda step: {"tools__call_frequency": step % 7 == 0, "tools__failure_frequency": 0},
        lambda step: step == 25 and {"reward": 0.1, "tricks__loop": 1},
    ],
    ids=["a reward for another dataset", "a reward that is mastered", "tools called now and then", "one bad step"],
)
def test_what_is_no_fault_is_no_finding(changes_at):
    assert judged(changes_at)[0] == []


def test_a_reward_that_is_mastered_early_in_a_long_run_leaves_no_doubt():
    assert judged(lambda step: step > 8 and ZERO | {"rewards__b__mean": 1}, steps=200) == ([], "")


def test_one_accident_has_one_way_on_which_goes_back_to_its_first_sign():
    """The answers go at step 15, and from step 17 the model says nothing, for which `a` still pays."""

    def changes_at(step):
        silence = {"tricks__empty": 1, "rewards__a__mean": 0.9} if step >= 17 else {}
        return step >= 15 and ZERO | silence

    findings, _ = judged(changes_at, held_out=evaluations(0.5, 0.1))
    assert {"died", "aftermath", "evaluation"} <= {finding.kind for finding in findings}
    assert [finding.last_good_step for finding in findings if finding.last_good_step is not None] == [13]


@pytest.mark.parametrize("is_on", [False, True])
def test_active_sampling_is_advised_only_where_it_is_off(is_on):
    diagnosis = Diagnosis(report_spec(make_config(rollout={"active_sampling": is_on})))
    [finding] = diagnosis.add_step({"step": 1, "frac_reward_zero_std": 1})
    assert ("active_sampling" in finding.message) != is_on


def test_a_reward_for_the_second_of_two_unshuffled_datasets_is_no_finding():
    spec = report_spec(make_config(shuffle_merged_datasets=False))
    rows = [step_row(step, **UNSCORED if step <= 20 else {}) for step in range(1, 30)]
    assert Diagnosis(spec, History(rows)).findings == {}


@pytest.mark.parametrize(
    ("options", "doubt"),
    [
        ({"steps": 6}, "too short to judge"),
        ({"steps": 3, "changes_at": lambda step: ZERO}, "`b` has not varied within any group so far"),
        ({"changes_at": lambda step: ZERO | (ONE_GROUP_VARIES if step == 2 else {})}, "in only 0.4% of groups"),
        ({"held_out": []}, "Held-out prompts have not been scored twice"),
        ({"held_out": evaluations(0.2, 0.8, prompts=6)}, "too few prompts to judge"),
        ({"held_out": evaluations(2.5, 0.15, sem=1)}, "went from 2.5 at step 0 down to 0.15"),
        ({"held_out": evaluations(0.2, 0.8, trained_on=1)}, "trained on too"),
        ({"held_out": evaluations(0.2, 0.8, last_step=10)}, "last scored at step 10"),
        ({"held_out": evaluations(0.5, 0.5), "changes_at": lambda step: {"reward": 0.5}}, "has not risen"),
        ({"changes_at": lambda step: {"tricks__prompt_copied": 0.9}}, "90% of the latest completions copy the prompt"),
    ],
)
def test_what_the_logs_cannot_show_is_a_doubt(options, doubt):
    findings, doubts = judged(**options)
    assert (findings, doubt in doubts) == ([], True)


def test_a_held_out_reward_that_collapses_on_six_prompts_is_a_finding():
    [finding], _ = judged(held_out=evaluations(2.5, 0.15, prompts=6, sem=0.4))
    assert "held-out reward has fallen from 2.5 at step 0 to 0.15" in finding.message


def test_a_dip_on_two_prompts_that_happen_to_agree_is_only_a_doubt():
    findings, doubts = judged(held_out=evaluations(2.7, 2.4, prompts=2, sem=0.01))
    assert (findings, "On 2 prompts that may be noise" in doubts) == ([], True)


@given(st.integers(0, 40), st.floats(0, 1), st.floats(0, 1), st.integers(1, 40), st.floats(0, 1), st.booleans())
def test_a_run_is_never_called_fine_without_the_evidence(steps, before, after, prompts, sem, has_dead_reward):
    held_out = evaluations(before, after, steps, prompts, sem)
    if judged(lambda step: has_dead_reward and ZERO, steps, held_out) == ([], ""):
        assert (steps >= 20, prompts >= 8, after >= before, has_dead_reward) == (True, True, True, False)


@pytest.mark.parametrize("level", [0.05, 0.5, 0.9])
def test_a_collapse_is_dated_and_four_noisy_prompts_a_step_are_not_taken_for_one(level):
    generator, diagnosis = random.Random(0), Diagnosis(None)

    def add(step, level):
        chances = [generator.betavariate(2 * level, 2 * (1 - level)) for _ in range(4)]
        means = torch.tensor([sum(generator.random() < chance for _ in range(8)) / 8 for chance in chances])
        row = {"step": step, "groups": 4, "reward": means.mean().item(), "reward_sem": means.std().item() / 2}
        return diagnosis.add_step(row)

    assert [finding for step in range(1, 1001) for finding in add(step, level)] == []
    if level >= 0.5:
        [finding] = [finding for step in range(1001, 1021) for finding in add(step, 0.001)]
        assert 995 <= finding.last_good_step <= 1000


def test_the_command_after_a_collapse_goes_on_from_the_last_good_checkpoint_which_is_kept(project, capsys):
    source = "import os\ndef f(completion_ids, trainer_state):\n"
    source += "    is_broken = trainer_state.global_step >= 6 and not os.path.exists(__file__ + '.mended')\n"
    project.write("fall.py", source + "    return [sum(ids) % 10 / 10 + 9 * (not is_broken) for ids in completion_ids]")
    keys = {"trl.reward_funcs": "fall.f", "prompts_per_step": 4, "max_steps": 16, "save_steps": 2}
    project.train(keys | {"output_dir": str(project.folder / "my run"), "trl.max_completion_length": 2})
    printed = capsys.readouterr().out
    assert "beginning at step 7" in printed
    assert "The last good checkpoint is checkpoint-4" in printed

    project.write("fall.py.mended", "")
    _, *arguments = shlex.split(re.search(r"  (rlcli train .*)", printed)[1])
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    retried = read_jsonl(project.folder / "my run-retry/metrics.jsonl")
    assert [row["step"] for row in retried] == list(range(5, 17))
    assert max(row["learning_rate"] for row in retried) <= 0.002
    assert len(read_jsonl(project.folder / "my run/metrics.jsonl")) == 16


def test_a_short_run_ends_by_saying_that_it_cannot_be_judged_and_a_resumed_one_keeps_its_first_scores(project, capsys):
    project.train({"val_set_size": 2})
    project.train({"val_set_size": 2, "max_steps": 3, "auto_resume_from_checkpoints": True})
    printed = capsys.readouterr().out.partition("Resuming")[2]
    before, _, after = (f"{row['reward']:.3f}" for row in project.read("eval"))
    assert re.search(rf"total reward +\| {before} +\| {after} ", printed)
    assert ("too short to judge" in printed, "No sign of trouble" in printed) == (True, False)


def test_comparing_the_rankings_of_a_large_group_takes_memory_in_proportion_to_it():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    rewards = torch.zeros(1, 1024, 2, dtype=torch.float64)
    rewards[0, -2:] = torch.tensor([[1.0, 0], [0, 10]])  # Only the last pair is ordered differently.
    with Watch():
        assert ranked_differently(rewards, torch.tensor([2.0, 1.0], dtype=torch.float64)).tolist() == [True]
    assert max(sizes) <= 16 * 1024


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
