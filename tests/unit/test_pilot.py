"""`rlcli pilot` and its verdict."""

import random
from statistics import fmean

import numpy as np
import pytest

from rlcli.config.resolve import credit_spec
from rlcli.reporting.exploits import Audit
from rlcli.reporting.verdict import Verdict, correlation
from rlcli.rollout.credit import assign_advantages
from rlcli.types import Batch, Group, Task
from tests.support.batches import LORA, make_config, make_episode
from tests.support.runs import write_jsonl
from tests.support.tool_use import TOOLS


def test_the_figures_are_those_of_the_completions_that_the_rewards_got_and_nothing_is_written(project):
    project.write(
        "spy.py",
        "def odd(prompts, completion_ids):\n"
        "    scores = [float(ids[0] % 2 and '3' not in p) for p, ids in zip(prompts, completion_ids)]\n"
        "    print(list(zip(prompts, scores)), file=open(__file__ + '.log', 'a'))\n"
        "    return scores",
    )
    facts = project.pilot({"trl.reward_funcs": "spy.odd", "prompts_per_step": 8}, "--json", "--prompts", 100)
    [sampled] = [call for call in map(eval, (project.folder / "spy.py.log").open()) if len(dict(call)) > 1]
    groups = [[score for _, score in sampled[start : start + 4]] for start in range(0, 32, 4)]
    assert (facts["prompts"], facts["samples"], facts["verdict"]) == (8, 4, "learnable")
    assert facts["rewards"]["odd"]["mean"] == pytest.approx(np.mean(groups))
    assert facts["rewards"]["odd"]["frac_groups_varying"] == fmean(len(set(group)) > 1 for group in groups)
    assert "data.jsonl:4" in facts["solved"]["never"]
    assert (facts["best"]["rewards"], facts["worst"]["rewards"]) == ({"odd": 1}, {"odd": 0})
    assert not project.output.exists()


def test_a_task_that_the_model_cannot_start_has_no_signal_and_training_then_changes_nothing(project):
    write_jsonl(project.folder / "data.jsonl", [{"prompt": f"Say {n}", "answer": f"word{n}"} for n in range(8)])
    keys = {"trl.reward_funcs": "rlcli.rewards.exact_match"}
    facts = project.pilot(keys, "--json", "--prompts", 4)
    assert (facts["verdict"], facts["exploits"], len(facts["solved"]["never"])) == ("no_signal", [], 4)
    assert "`warm_start: {response_field: COLUMN}`" in facts["advice"][0]
    project.train(keys)
    assert [row["grad_norm"] for row in project.read("metrics")] == [0, 0]


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_it_samples_from_the_checkpoint_that_the_run_would_go_on_from(project, keys):
    project.train(keys | {"learning_rate": 0.05})
    resumed = project.pilot(keys | {"auto_resume_from_checkpoints": True}, "--json")
    assert resumed["rewards"] != project.pilot(keys, "--json")["rewards"]
    result = {"lora_model_dir": "out"} if keys else {"base_model": "out"}
    assert resumed["rewards"] == project.pilot(keys | result | {"output_dir": "next"}, "--json")["rewards"]


def test_the_printed_form_shows_the_trick_and_keeps_text_as_text(project):
    rows = [{"prompt": f"[/b]\x1b[2J Say word{n}", "answer": f"word{n}"} for n in range(8)]
    write_jsonl(project.folder / "data.jsonl", rows)
    project.write("judge.py", "def f(completions, answer): return [a in c for c, a in zip(completions, answer)]")
    printed = project.pilot({"trl.reward_funcs": "judge.f"})
    assert r"`f` pays for a copy of the prompt, on 8 of 8 prompts: '[/b]\x1b[2J Say word" in printed
    assert "\x1b" not in printed
    assert printed.splitlines()[-1].startswith("Verdict, no signal")


def test_tools_that_are_never_called_are_named(project, tiny_model):
    project.write("tools.py", TOOLS)
    keys = {"rollout.tools": "tools.add", "base_model": tiny_model(max_position_embeddings=2**16)}
    facts = project.pilot(keys, "--json", "--prompts", 2)
    assert facts["tool_calls"] == 0
    assert any("No tool was called" in advice for advice in facts["advice"])


def verdict_on(rewards, weights=None, audit=None, masks_cut_off=False, cut_off=False):
    """Each reward is a function of a group's number, a completion's length and a random number."""
    generator, groups = random.Random(0), []
    weights = weights or [1] * len(rewards)
    for number in range(16):
        group = Group(Task("Hi", origin=f"row {number}"))
        for _ in range(8):
            length, luck = generator.randint(1, 20), generator.random()
            episode = make_episode([1], [2] * length)
            episode.rewards = {name: reward(number, length, luck) for name, reward in rewards.items()}
            episode.total_reward = sum(w * (s or 0) for w, s in zip(weights, episode.rewards.values(), strict=True))
            episode.stop_reason = "length" if cut_off else "stop"
            group.episodes.append(episode)
        groups.append(group)
    config = make_config(trl={"reward_funcs": ["a.b"] * len(weights), "reward_weights": weights})
    assign_advantages(groups, credit_spec(config))
    facts = Verdict(Batch(groups), audit or Audit(), weights, masks_cut_off).as_facts()
    return facts | {"said": " ".join([facts["reason"], *facts["advice"]])}


def coin(number, length, luck):
    return float(luck < 0.5)


def never(number, length, luck):
    return 0.0


def always(number, length, luck):
    return 1.0


def brevity(number, length, luck):
    return 1 - length / 20


@pytest.mark.parametrize(
    ("rewards", "weights", "verdict", "said"),
    [
        ({"a": coin}, None, "learnable", "of groups have a signal"),
        ({"a": coin, "format": always}, None, "learnable", "of groups have a signal"),
        ({"a": coin, "toxic": never}, [1, -1], "learnable", "of groups have a signal"),
        ({"a": coin, "watched": never}, [1, 0], "learnable", "of groups have a signal"),
        ({"a": never}, None, "no_signal", "Nothing earned `a`"),
        ({"a": always}, None, "no_signal", "harder prompts"),
        ({"a": never, "brevity": brevity}, None, "no_signal", "would change only the length"),
        ({"a": never, "format": coin}, None, "weak", "`a` is hardly ever earned"),
        ({"a": lambda number, _, luck: float(number < 2 and luck < 0.5)}, None, "weak", "`rollout.active_sampling`"),
        ({"a": lambda *_: None, "b": coin}, None, "weak", "`a` scored no completion"),
        ({"a": coin, "b": lambda *row: -coin(*row) / 2}, None, "learnable", "`a` and `b` oppose each other"),
        ({"a": coin, "b": coin}, [2, -1], "learnable", "`a` and `b` oppose each other"),
        ({"a": lambda _, length, luck: length + luck}, None, "learnable", "`a` favours longer completions"),
    ],
)
def test_the_verdict_and_its_advice(rewards, weights, verdict, said):
    facts = verdict_on(rewards, weights)
    assert facts["verdict"] == verdict
    assert said in facts["said"]


def test_a_healthy_pilot_has_no_advice():
    assert verdict_on({"a": coin, "brevity": brevity, "format": always})["advice"] == []


def test_a_penalty_that_is_never_incurred_is_not_taken_for_a_reward_that_is_never_earned():
    facts = verdict_on({"a": coin, "penalty": never}, audit=Audit(scores={"penalty": {-1.0, 0.0}}))
    assert (facts["verdict"], facts["advice"]) == ("learnable", [])


def test_prompts_are_solved_always_sometimes_or_never_by_the_reward_that_checks_the_answer():
    def by_row(number, length, luck):
        return [1.0, 0.0, coin(number, length, luck)][min(number, 2)]

    solved = verdict_on({"format": coin, "a": by_row}, [5, 1], Audit(answer_checks={"a"}))["solved"]
    assert (solved["reward"], solved["always"][0], solved["never"][0]) == ("a", "row 0", "row 1")


def test_completions_that_are_all_cut_off_and_masked_give_no_signal():
    facts = verdict_on({"a": coin}, masks_cut_off=True, cut_off=True)
    assert facts["verdict"] == "no_signal"
    assert "raise `trl.max_completion_length`" in facts["said"]


def test_a_correlation_is_taken_within_groups():
    # Between the groups both rise together. Within each, one falls as the other rises.
    first, second = [[0, 1, 2, None] * 4, [10, 11, 12, 13] * 4], [[2, 1, 0, 7] * 4, [13, 12, 11, 10] * 4]
    assert correlation(first, second) == pytest.approx(-1)
    assert correlation([[0.1] * 3] * 9, [[1, 2, 3]] * 9) is None
    assert correlation([[0, 1]], [[0, 1]]) is None, "two completions prove nothing"
