"""Lag, filtering and active sampling, in whole runs with the built-in sampler."""

import asyncio
import json
import signal
import threading
from functools import partial

import psutil
import pytest
import torch

import rlcli
from rlcli.commands.train import open_trainer
from rlcli.system import interrupts
from tests.support.batches import trained_weights
from tests.support.plain import gradient_of, load_plain, plain_logprobs, relative_error
from tests.support.runs import read_jsonl, saved_weights, without_timings
from tests.support.samplers import Remote, Watched, until

IN_ORDER = {"shuffle_merged_datasets": False, "trl.reward_funcs": ["judge.f"]}
# By the row's answer: 0 is all wrong, 1 all right, 2 and 3 the same but neither, and the others have a signal.
JUDGE = """
def f(answer, completion_ids):
    return [{"0": 0, "1": 1, "2": 0.5, "3": 0.5}.get(a, sum(ids)) for a, ids in zip(answer, completion_ids)]
"""


def trained(project, key="prompt"):
    """One value per trained group."""
    return [(row["step"], row[key][4] if key == "prompt" else row[key]) for row in project.read("rollouts")[::4]]


def train_watched(project, keys, watch):
    with (
        interrupts.handling(),
        open_trainer(project.config(keys), wrap_sampler=partial(Watched, watch=watch)) as trainer,
    ):
        trainer.run()


def test_rollouts_lag_by_at_most_the_bound_and_none_is_sampled_in_vain(project):
    sampled = []
    train_watched(project, {"rollout.async_steps": 2, "max_steps": 5, "shuffle_merged_datasets": False}, sampled.append)
    assert trained(project, "policy_version")[::2] == [(1, 0), (2, 0), (3, 0), (4, 1), (5, 2)]
    assert [row["policy_lag"] for row in project.read("metrics")] == [0, 1, 2, 2, 2]
    assert "".join(number for _, number in trained(project)) == "0123456701"
    assert len(sampled) == 10 * 4


def test_the_loss_corrects_for_the_lag(project):
    keys = {"rollout.async_steps": 1, "optimizer": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    old, now = load_plain(project.config().base_model), load_plain(project.config().base_model)
    with open_trainer(project.config(keys | {"lr_scheduler": "constant"})) as trainer:
        trainer.train_step()
        now.load_state_dict(trainer.learner.policy.model.state_dict())
        trainer.train_step()
    rows = project.read("rollouts")[8:]
    for row in rows:
        logprobs, sampled = (plain_logprobs(model, row["prompt_ids"], row["completion_ids"]) for model in (now, old))
        correction = (logprobs - sampled).exp().clamp(max=3).detach()
        (
            0.1 * row["advantage"] * (correction * logprobs).sum() / sum(len(r["completion_ids"]) for r in rows)
        ).backward()
    assert relative_error(trained_weights(trainer.learner.policy) - trained_weights(now), gradient_of(now)) < 1e-4
    assert project.read("metrics")[1]["sampler/logprob_gap"] > 0.05


def test_groups_without_signal_are_dropped_and_counted_by_kind(project):
    project.write("judge.py", JUDGE)
    project.train(IN_ORDER | {"rollout.filter_zero_std": True, "prompts_per_step": 3, "rl": "gdpo"})
    assert trained(project) == [(2, "4"), (2, "5")]
    first, second = project.read("metrics")
    assert [first[f"filtered/{kind}"] for kind in ("all_wrong", "all_right", "other")] == [1, 1, 1]
    assert (first["reward"], first["grad_norm"], first["frac_reward_zero_std"]) == (0.5, 0, 1)
    assert second["frac_reward_zero_std"] == pytest.approx(1 / 3)
    advantages = torch.tensor([row["advantage"] for row in project.read("rollouts")])
    assert advantages.std().item() == pytest.approx(1, abs=1e-3), "the dropped group was in GDPO's last line"


@pytest.mark.parametrize(("rl", "groups"), [("grpo", 0), ("gdpo", 2)])
def test_signal_is_judged_as_the_algorithm_needs(project, rl, groups):
    project.write(
        "judge.py",
        "def f(prompts): return [2, 0] * (len(prompts) // 2)\ndef g(prompts): return [0, 4] * (len(prompts) // 2)",
    )
    keys = {"trl.reward_funcs": ["judge.f", "judge.g"], "trl.reward_weights": [2, 1], "max_steps": 1}
    project.train(keys | {"rl": rl, "rollout.filter_zero_std": True})
    assert len(trained(project)) == groups


@pytest.mark.parametrize("lag", [0, 1])
def test_active_sampling_fills_every_step_within_the_bound_on_lag(project, lag):
    project.write("judge.py", JUDGE)
    project.train(
        IN_ORDER | {"rollout.active_sampling": True, "prompts_per_step": 3, "max_steps": 3, "rollout.async_steps": lag}
    )
    assert "".join(number for _, number in trained(project)) == "456" + "745" + "674"
    assert max(step - 1 - version for step, version in trained(project, "policy_version")) == lag
    assert [row["epoch"] for row in project.read("metrics")] == [7 / 8, 14 / 8, 21 / 8]


def test_active_sampling_gives_up_with_advice_when_nothing_has_a_signal(project):
    keys = {"trl.reward_funcs": ["rewards.constant"], "prompts_per_step": 8, "trl.max_completion_length": 1}
    with pytest.raises(rlcli.RunError, match=r"Only 0 of 256 groups .* 256 all right\). Use easier or harder"):
        project.train(keys | {"rollout.active_sampling": True})


@pytest.mark.parametrize("stop_at_place", [10, 12, 14])
def test_a_run_stopped_while_it_refills_a_lagging_step_resumes_bit_identical(project, stop_at_place):
    project.write("judge.py", JUDGE)
    keys = IN_ORDER | {"rollout.active_sampling": True, "rollout.async_steps": 1, "max_steps": 5, "trl.beta": 0.1}
    keys |= {"objective.adaptive_kl": {"horizon": 10}, "auto_resume_from_checkpoints": True}
    unbroken = project.train(keys | {"output_dir": str(project.folder / "unbroken")})

    def interrupt(request):
        if (request.group, request.number) == (stop_at_place, 0):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        train_watched(project, keys, interrupt)
    [loop] = project.output.glob("checkpoint-*/loop.json")
    assert [len(group["episodes"]) for group in json.loads(loop.read_text())["stream"]["groups"]] == [4, 4]
    project.train(keys)
    assert torch.equal(saved_weights(project.output), saved_weights(unbroken))
    for log in ("metrics", "rollouts"):
        assert without_timings(project.read(log)) == without_timings(read_jsonl(unbroken / f"{log}.jsonl"))


def test_stored_rollouts_of_another_group_size_are_sampled_anew(project, capsys):
    keys = {"rollout.async_steps": 1, "save_steps": 1, "shuffle_merged_datasets": False}
    project.train(keys)
    project.train(keys | {"resume_from_checkpoint": "out/checkpoint-1", "trl.num_generations": 3})
    assert "their prompts are sampled anew" in capsys.readouterr().out
    assert [row["prompt"][4] for row in project.read("rollouts")[8:]] == list("222333")


RECORDER = """
import pathlib
def f(group_id, completion_ids, trainer_state):
    with pathlib.Path(__file__).with_name("calls").open("a") as file:
        print(trainer_state.global_step, *group_id[::4], file=file)
    return [ids[0] for ids in completion_ids]
"""


@pytest.mark.parametrize("lag", [0, 1])
def test_a_reward_gets_one_call_a_step_in_order_however_late_some_groups_end(project, lag):
    project.write("judge.py", RECORDER)
    keys = IN_ORDER | {"max_steps": 3, "prompts_per_step": 3, "rollout.async_steps": lag, "rewards.workers": 1}
    late_first_group = partial(Remote, wait=lambda request: asyncio.sleep(0.2 * (request.group == 0)))
    with open_trainer(project.config(keys), wrap_sampler=late_first_group) as trainer:
        (project.folder / "calls").unlink()  # Those were the probes.
        trainer.run()
    assert (project.folder / "calls").read_text().splitlines() == [f"{max(0, step - lag)} 0 1 2" for step in range(3)]
    assert "".join(number for _, number in trained(project)) == "012345670"


def test_with_several_workers_a_group_is_scored_while_another_is_still_sampled(project):
    project.write("judge.py", RECORDER)
    calls = project.folder / "calls"
    first_waits = partial(Remote, wait=lambda request: until(lambda: request.group == 1 or calls.exists()))
    keys = IN_ORDER | {"max_steps": 1, "rewards.workers": 2}
    with open_trainer(project.config(keys), wrap_sampler=first_waits) as trainer:
        calls.unlink()
        trainer.run()
    assert calls.read_text().splitlines() == ["0 1", "0 0"]


BY_GROUP = """
import pathlib, random
def note(name, group_id):
    with pathlib.Path(__file__).with_name("calls").open("a") as file:
        print(name, *group_id[::4], file=file)
def whole(group_id):
    note("whole", group_id)
    return [0] * len(group_id)
{kind} alone(group_id, log_metric):
    note("alone", group_id)
    log_metric("drawn", random.random())
    return [random.random() for _ in group_id]
"""


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_per_group_reward_gets_each_group_as_it_ends_and_the_order_changes_nothing(project, kind):
    project.write("judge.py", BY_GROUP.format(kind=kind))
    calls = project.folder / "calls"
    keys = IN_ORDER | {"max_steps": 1, "prompts_per_step": 3, "rewards.workers": 0, "overwrite_output_dir": True}
    keys["trl.reward_funcs"] = ["judge.whole", {"path": "judge.alone", "per_group": True}]

    def train(wait):
        with open_trainer(project.config(keys), wrap_sampler=partial(Remote, wait=wait)) as trainer:
            calls.write_text("")  # Those were the probes.
            trainer.run()
        return calls.read_text().splitlines(), project.read("rollouts"), without_timings(project.read("metrics"))

    order, *backwards = train(lambda request: until(lambda: calls.read_text().count("\n") >= 2 - request.group))
    assert order == ["alone 2", "alone 1", "alone 0", "whole 0 1 2"]
    order, *at_once = train(lambda _: asyncio.sleep(0))
    assert order == ["whole 0 1 2", "alone 0", "alone 1", "alone 2"]
    assert backwards == at_once
    assert len({row["rewards"]["alone"] for row in at_once[0]}) == 12


def test_a_logged_metric_is_a_mean_over_the_groups_of_its_step(project):
    logger = "def g(answer, log_metric):\n    log_metric('row', sum(map(int, answer)) / len(answer))\n"
    project.write("judge.py", JUDGE + logger + "    return [0] * len(answer)")
    keys = {"trl.reward_funcs": ["judge.f", "judge.g"], "rollout.active_sampling": True, "prompts_per_step": 3}
    project.train(IN_ORDER | keys | {"max_steps": 1})
    # The step takes the rows 0 to 6, in calls of three, three and one.
    assert project.read("metrics")[0]["row"] == pytest.approx(3)


def test_a_run_that_has_failed_leaves_no_thread_or_process_behind(project):
    project.write(
        "judge.py", "def f(prompts, trainer_state): return [1 / (trainer_state.global_step != 1)] * len(prompts)"
    )
    threads, children = set(threading.enumerate()), set(psutil.Process().children(recursive=True))
    with pytest.raises(rlcli.RunError, match="ZeroDivisionError"):
        project.train(IN_ORDER | {"max_steps": 6, "rollout.async_steps": 2, "rewards.workers": 2})
    assert [thread.name for thread in set(threading.enumerate()) - threads if "tqdm" not in repr(type(thread))] == []
    assert set(psutil.Process().children(recursive=True)) <= children
