"""Runs that are killed with SIGKILL, again and again, end as if nothing had happened."""

import json
import random
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from tests.support.batches import LORA
from tests.support.episodes import SEVERAL_TURNS, player
from tests.support.golden import copy_project
from tests.support.plain import relative_error
from tests.support.processes import assert_all_end, descendants, running, wait_for
from tests.support.runs import FEW_CANDIDATES, read_jsonl, saved_weights, train_quickly, without_timings
from tests.support.stages import write_rows
from tests.support.vllm import as_flags

RUN = {"max_steps": 24, "save_steps": 2, "save_total_limit": 2, "val_set_size": 2, "eval_steps": 4, "trl.beta": 0.1}
RUN |= {"trl.reward_funcs": "[rewards.letters, rewards.lottery]", "rl": "gdpo"}
LAGGING = {"rollout.async_steps": 2, "objective.adaptive_kl.horizon": 10, "objective.n_minibatches": 2}


def finish(project, *flags):
    return train_quickly(project.config_path, *flags)


def kill_everything(process):
    processes = descendants(process)
    for one in [*reversed(processes), process]:
        one.kill()
    process.wait()
    if processes:
        assert_all_end(processes)


def kill_at_random(project, flags, generator, longest_wait=0.15, after_steps=1):
    log = project.folder / "log"
    with running(log, "train", project.config_path, *flags) as process:
        wait_for(lambda: log.read_text().count("\nstep") >= after_steps or process.poll() is not None)
        time.sleep(generator.uniform(0, longest_wait))
        assert process.poll() is None, log.read_text()
        kill_everything(process)


def kill_during_a_save(project, flags, monkeypatch):
    """The second save stalls with its tensors written, before it gets its name."""
    project.write(
        "hook/sitecustomize.py",
        "import os, pathlib, sys, time\n"
        "drafts = []\n"
        "def stall(event, arguments):\n"
        "    if event == 'open' and str(arguments[0]).endswith('.partial/state.json') and arguments[1] == 'w':\n"
        "        drafts.append(arguments[0])\n"
        "        if len(drafts) == 2:\n"
        "            pathlib.Path(__file__).with_name('stalled').touch()\n"
        "            time.sleep(300)\n"
        "sys.addaudithook(stall)\n",
    )
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(project.folder / "hook"))
        with running(project.folder / "log", "train", project.config_path, *flags) as process:
            wait_for(lambda: (project.folder / "hook/stalled").exists() or process.poll() is not None)
            kill_everything(process)
    assert list(project.output.glob(".checkpoint-*.partial/*.distcp"))


@pytest.mark.parametrize(
    ("processes", "keys", "kills"),
    [(1, {}, 2), (1, LAGGING, 2), (2, LORA | {"lora_dropout": 0.1, "dp_shard_size": 2}, 1)],
    ids=["one process", "with lag", "two sharded"],
)
def test_a_run_killed_at_random_moments_ends_bit_identical(project, processes, keys, kills, monkeypatch):
    flags, unbroken = ["--num-processes", processes, "--resume", *as_flags(RUN | keys)], project.folder / "unbroken"
    finish(project, *flags, "--output-dir", unbroken)
    kill_during_a_save(project, flags, monkeypatch)
    generator = random.Random(0)
    for _ in range(kills):
        kill_at_random(project, flags, generator)
    assert "Resuming after step" in finish(project, *flags)

    assert torch.equal(saved_weights(project.output), saved_weights(unbroken))
    for log in ("metrics", "rollouts", "eval"):
        assert without_timings(project.read(log)) == without_timings(read_jsonl(unbroken / f"{log}.jsonl"))


def test_a_run_with_a_seeded_environment_that_is_killed_ends_bit_identical_however_long_its_steps_take(project):
    keys = SEVERAL_TURNS | {"max_steps": 12, "save_steps": 1, "datasets": None, "val_set_size": 2, "eval_steps": 4}
    keys |= {"rollout.environment": player("Letters", jitter=0.02), "rollout.max_concurrent_episodes": 5, "rl": "gdpo"}
    flags = ["--resume", *(f"--{key}={json.dumps(value)}" for key, value in keys.items() if not isinstance(value, str))]
    flags += as_flags({key: value for key, value in keys.items() if isinstance(value, str)})
    finish(project, *flags, "--output-dir", unbroken := project.folder / "unbroken")
    kill_at_random(project, flags, random.Random(0), after_steps=3)
    assert "Resuming after step" in finish(project, *flags)

    assert torch.equal(saved_weights(project.output), saved_weights(unbroken))
    for log in ("metrics", "rollouts", "eval"):
        assert without_timings(project.read(log)) == without_timings(read_jsonl(unbroken / f"{log}.jsonl"))


@pytest.mark.parametrize("lag", [0, 1])
def test_a_run_with_tools_killed_at_random_moments_ends_bit_identical_however_long_its_calls_take(tmp_path, lag):
    folder = copy_project(tmp_path / "project")
    tool = (
        (folder / "calculator.py")
        .read_text()
        .replace("    if a == 0", "    time.sleep(random.random() / 100)\n    if a == 0")
    )
    (folder / "calculator.py").write_text(f"import random, time\n{tool}")
    project = SimpleNamespace(folder=folder, config_path=folder / "tools.yaml")
    keys = {"max_steps": 20, "save_strategy": "steps", "save_steps": 1, "rollout.async_steps": lag}
    keys |= {"learning_rate": 0.3, "trl.top_k": 0}
    killed, unbroken = folder / "killed", folder / "unbroken"
    finish(project, *as_flags(keys), "--output-dir", unbroken)
    flags, generator = [*as_flags(keys), "--resume", "--output-dir", killed], random.Random(lag)
    for _ in range(2):
        kill_at_random(project, flags, generator, longest_wait=0.3, after_steps=2)  # So that a step is saved.
    assert "Resuming after step" in finish(project, *flags)

    assert torch.equal(saved_weights(killed), saved_weights(unbroken))
    for log in ("metrics.jsonl", "rollouts.jsonl"):
        assert without_timings(read_jsonl(killed / log)) == without_timings(read_jsonl(unbroken / log))
    assert min(row["tools/call_frequency"] for row in read_jsonl(killed / "metrics.jsonl")[:5]) > 0


# The run kills itself with no clean-up, at the step that the command line names.
SELF_KILLING = """
import os, signal, sys, rlcli

def on_step(metrics):
    if sys.argv[2] == f"{'warm' if 'warm_start' in metrics else 'rl'}-{metrics['step']}":
        os.kill(os.getpid(), signal.SIGKILL)

rlcli.train(rlcli.load_config(sys.argv[1], eval(sys.argv[3])), on_step=on_step)
"""


def test_a_kill_during_the_warm_start_and_one_just_after_it_each_resume_bit_identical(project):
    write_rows(project)
    keys = LORA | {"warm_start": {"response_field": "answer", "max_steps": 5, "examples_per_step": 3}, "save_steps": 2}
    keys |= {"lora_dropout": 0.1, "trl.beta": 0.1, "val_set_size": 2, "max_steps": 3, "rewards.workers": 0}
    keys |= {"auto_resume_from_checkpoints": True}
    unbroken = project.train(keys | {"output_dir": str(project.folder / "unbroken")})
    for place, saved in (("warm-3", "warm-start/checkpoint-2"), ("rl-1", "warm-start/checkpoint-5")):
        command = [sys.executable, "-c", SELF_KILLING, project.config_path, place, repr(keys)]
        assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
        assert max(project.output.rglob("checkpoint-*")) == project.output / saved
    project.train(keys)

    for folder in (".", "warm-start"):
        assert torch.equal(saved_weights(project.output / folder), saved_weights(unbroken / folder))
        for log in (f"{folder}/{name}.jsonl" for name in ("metrics", "rollouts", "eval")):
            assert without_timings(read_jsonl(project.output / log)) == without_timings(read_jsonl(unbroken / log))


def test_a_run_resumes_on_another_number_of_processes(project):
    keys = {"lr_scheduler": "constant", "adam_epsilon": 1e-3, "trl.beta": 0.1, "prompts_per_step": None}
    keys |= {"micro_batch_size": 8} | FEW_CANDIDATES
    unbroken = project.train(keys | {"max_steps": 6, "output_dir": str(project.folder / "unbroken")})
    project.train(keys | {"max_steps": 2})
    flags = as_flags(keys | {"prompts_per_step": "null"})
    finish(project, *flags, "--resume", "--max-steps", 4, "--num-processes", 3, "--dp-shard-size", 3)
    project.train(keys | {"max_steps": 6, "auto_resume_from_checkpoints": True})

    assert project.read("rollouts") == read_jsonl(unbroken / "rollouts.jsonl")
    base = saved_weights(project.config().base_model)
    assert relative_error(saved_weights(project.output) - base, saved_weights(unbroken) - base) < 1e-3
