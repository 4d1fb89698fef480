"""`rlcli train --num-processes`, as a user runs it."""

import os
import re
import signal

import psutil
import pytest
import torch
from peft import AutoPeftModelForCausalLM

from rlcli.system import network
from tests.support.batches import LORA
from tests.support.plain import load_plain, plain_logprobs, relative_error
from tests.support.processes import assert_all_end, descendants, running, wait_for_text
from tests.support.runs import SGD, read_jsonl, run_command, saved_weights
from tests.support.vllm import as_flags

SHARDED = {"dp_shard_size": 2}


def train(project, processes, keys, *flags):
    result = run_command("train", project.config_path, "--num-processes", processes, *as_flags(keys), *flags)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
    return result.stdout


def workers(process):
    found = [one for one in descendants(process) if "rlcli.launch.worker" in one.cmdline()[:4]]
    return {int(worker.environ()["RANK"]): worker for worker in found}


@pytest.mark.parametrize("keys", [LORA, {}], ids=["lora", "full"])
def test_two_sharded_processes_make_and_export_the_run_of_one(project, keys):
    keys = SGD | keys | {"max_steps": 3, "prompts_per_step": 3, "val_set_size": 1}
    alone = project.train(keys | {"output_dir": str(project.folder / "alone")})
    printed = train(project, 2, keys | SHARDED, "--main-process-port", network.free_port())
    assert "2 processes, weights sharded over 2" in printed
    assert [printed.count(line) for line in ("Training ", "step 1/3", "step 3/3", "Saved the")] == [1] * 4

    for ours, theirs in zip(project.read("rollouts"), read_jsonl(alone / "rollouts.jsonl"), strict=True):
        assert ours == theirs
    load = AutoPeftModelForCausalLM.from_pretrained if "adapter" in keys else load_plain
    exported, expected, base = (
        plain_logprobs(model, [5, 6], [7, 8, 9])
        for model in (load(project.output), load(alone), load_plain(project.config().base_model))
    )
    torch.testing.assert_close(exported, expected, atol=1e-4, rtol=0)
    assert (exported - base).abs().max() > 0.05
    assert relative_error(saved_weights(project.output), saved_weights(alone)) < 1e-5


def test_under_context_parallelism_gdpo_stays_gdpo_and_rewards_see_whole_groups_once(project):
    project.write(
        "judge.py",
        "from pathlib import Path\n"
        "def first(prompts, trainer_state):\n"
        "    with Path(__file__).with_name('calls').open('a') as calls:\n"
        "        print(len(prompts), len(set(prompts[:2])), file=calls)\n"
        "    return [1, 0] * (len(prompts) // 2)\n"
        "def second(prompts): return [0, 10] * (len(prompts) // 2)\n",
    )
    keys = {"rl": "gdpo", "trl.reward_funcs": "[judge.first, judge.second]", "trl.reward_weights": "[2, 1]"}
    train(project, 2, keys | {"trl.num_generations": 2, "context_parallel_size": 2})
    _probes, *steps = (project.folder / "calls").read_text().splitlines()
    assert steps == ["4 1"] * 2
    assert [row["advantage"] > 0 for row in project.read("rollouts")] == [True, False] * 4
    assert max(row["sampler/logprob_gap"] for row in project.read("metrics")) < 1e-5


def test_a_mistake_is_shown_once_with_status_2(project):
    result = run_command("train", project.config_path, "--num-processes", 2, "--datasets.0.path", "absent.jsonl")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.startswith("error: command line: `datasets[0].path`: there is no `absent.jsonl`")


def test_an_error_on_another_rank_is_shown_once_and_stops_all(project, monkeypatch):
    project.write(
        "hook/sitecustomize.py",
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import torch\n"
        "    def fail(*args): raise ValueError('only on the second rank')\n"
        "    torch.Tensor.backward = fail\n",
    )
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "hook"))
    result = run_command("train", project.config_path, "--num-processes", 2, *as_flags(SHARDED), timeout=180)
    assert result.returncode == 1
    assert result.stderr.startswith("error: Process 1 failed.")
    assert result.stderr.count("Traceback") == result.stderr.count("ValueError: only on the second rank") == 1


def test_a_full_disk_on_another_rank_stops_the_run_and_leaves_no_checkpoint(project, monkeypatch):
    project.write(
        "hook/sitecustomize.py",
        "import sys\n"
        "def fail(event, arguments):\n"
        "    if event == 'open' and str(arguments[0]).endswith('__1_0.distcp'):\n"
        "        raise OSError(28, 'No space left on device')\n"
        "sys.addaudithook(fail)\n",
    )
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "hook"), prepend=os.pathsep)
    flags = as_flags(SHARDED | {"max_steps": 9999, "save_first_step": True, "save_steps": 9999})
    result = run_command("train", project.config_path, "--num-processes", 2, *flags, timeout=180)
    assert result.returncode == 1
    assert re.match(r"error: Cannot write .*checkpoint-1: .*No space left.*free some space", result.stderr)
    assert not list(project.output.glob("*checkpoint*"))


def test_a_killed_rank_is_named_and_stops_all(project):
    log = project.folder / "log"
    with running(log, "train", project.config_path, "--num-processes", 2, "--max-steps", 9999) as process:
        wait_for_text(process, log, "step    2/")
        processes = descendants(process)
        workers(process)[1].kill()
        assert_all_end(processes)
        assert process.wait(15) == 1
    assert log.read_text().count("error:") == log.read_text().count("Process 1 was killed") == 1
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize(
    ("number", "everyone"), [(signal.SIGINT, False), (signal.SIGUSR1, True)], ids=["ctrl-c", "slurm"]
)
def test_a_signal_saves_the_last_finished_step(project, number, everyone):
    log, flags = project.folder / "log", as_flags(SHARDED | {"max_steps": 9999, "save_strategy": "no"})
    with running(log, "train", project.config_path, "--num-processes", 2, *flags) as process:
        wait_for_text(process, log, "step    2/")
        processes = descendants(process)
        for one in [*(processes if everyone else []), psutil.Process(process.pid)]:
            one.send_signal(number)
            if everyone:  # Slurm warns with one signal, and then sends this.
                one.terminate()
        assert process.wait(30) == 128 + number, log.read_text()
        assert_all_end(processes)
    last = project.read("metrics")[-1]["step"]
    assert [path.name for path in project.output.glob("*checkpoint*")] == [f"checkpoint-{last}"]
    assert "Traceback" not in log.read_text()
