"""Runs that start, restart and stop a real vLLM server of their own."""

import signal
from contextlib import ExitStack

import httpx
import pytest

from rlcli.sampling.vllm import registry
from tests.support.batches import LORA
from tests.support.processes import assert_all_end, descendants, running, wait_for, wait_for_text
from tests.support.runs import Project, read_jsonl, run_command
from tests.support.vllm import MODEL_SHAPE, USE_VLLM, as_flags, needs_vllm

pytestmark = needs_vllm


@pytest.fixture
def project(tmp_path, tiny_model):
    return Project(tmp_path, tiny_model(**MODEL_SHAPE))


def largest_gap(metrics):
    return max(row[key] for row in metrics for key in ("sampler/logprob_gap", "sampler/probe_gap"))


@pytest.mark.usefixtures("much_memory")
def test_runs_side_by_side_stay_in_sync_and_leave_nothing_behind_however_they_end(project, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")  # GiB for each of the three servers.
    endless = USE_VLLM | {"max_steps": 10_000, "lr_scheduler": "constant", "trl.temperature": 0.6}
    settings = {
        signal.SIGINT: LORA | {"trl.top_k": 20, "trl.top_p": 0.9},
        signal.SIGTERM: {"learning_rate": 0.003, "trl.top_p": 0.5},
        # The server needs another shape than the model's files have: more tokens, and a head of its own.
        signal.SIGKILL: LORA | {"special_tokens.pad_token": "<pad>", "lora_modules_to_save": "lm_head"},
    }
    with ExitStack() as stack:
        runs = {}
        for number, keys in settings.items():
            log, flags = project.folder / f"{number.name}.log", as_flags(endless | keys)
            command = "train", project.config_path, *flags, "--output-dir", project.folder / number.name
            runs[number] = stack.enter_context(running(log, *command)), log
        for process, log in runs.values():
            wait_for_text(process, log, "step     4/")

        ports = {record.port for record in registry.records()}
        assert len(ports) == 3
        assert {httpx.post(f"http://127.0.0.1:{port}/collective_rpc").status_code for port in ports} == {401}
        for number, (process, log) in runs.items():
            processes = descendants(process)
            assert len(processes) > 2
            process.send_signal(number)
            assert_all_end(processes)
            assert process.wait(30) == (-number if number == signal.SIGKILL else 128 + number), log.read_text()
            metrics = read_jsonl(project.folder / number.name / "metrics.jsonl")[:4]
            assert largest_gap(metrics) < 1e-3
            assert metrics[-1]["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
    assert registry.records() == []


@pytest.mark.parametrize("lag", [0, 1])
def test_a_server_that_dies_is_restarted_and_the_step_is_redone(project, quick_vllm, lag):
    project.write(
        "saboteur.py",
        "import contextlib, os, pathlib, re, signal\n"
        "def kill_engine(completions, trainer_state):\n"
        "    if trainer_state.global_step == 1:\n"
        f"        log = pathlib.Path('{project.output}/vllm.log').read_text()\n"
        "        with contextlib.suppress(ProcessLookupError):\n"
        "            os.kill(int(re.search(r'EngineCore pid=(\\d+)', log)[1]), signal.SIGKILL)\n"
        "    return [0] * len(completions)\n",
    )
    keys = {"trl.reward_funcs": "[rewards.letters, saboteur.kill_engine]", "max_steps": 4, "rewards.workers": 0}
    keys |= {"rollout.async_steps": lag}
    if lag:  # The other case restarts the stock command, which takes a minute longer.
        keys["vllm.executable"] = quick_vllm.executable
    result = run_command("train", project.config_path, *as_flags(USE_VLLM | LORA | keys))
    assert result.returncode == 0, result.stderr
    assert "Restarting it (1 of 3)" in result.stdout
    assert [row["step"] for row in project.read("metrics")] == [1, 2, 3, 4]
    assert max(row["sampler/probe_gap"] for row in project.read("metrics")) < 1e-3
    assert lag or largest_gap(project.read("metrics")) < 1e-3


def test_killing_a_run_while_the_real_server_starts_leaves_nothing_behind(project):
    with running(project.folder / "log", "train", project.config_path, *as_flags(USE_VLLM)) as process:
        wait_for(lambda: len(descendants(process)) > 2 or process.poll() is not None)
        processes = descendants(process)
        process.kill()
        assert_all_end(processes)
