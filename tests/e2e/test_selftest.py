"""`rlcli selftest` on a CPU, and that each of its checks fails when it should."""

import json
import sys

import pytest
import torch

from rlcli.commands.selftest import checks, numerics, runs, sampling
from rlcli.commands.selftest.checks import CHECKS, Check, Machine, run_check
from rlcli.commands.selftest.project import CheckFailed, Project
from rlcli.models import kernels
from rlcli.models.policy import Policy
from rlcli.planning.plan import parse_gpus
from rlcli.training.optimizer import Optimizer
from tests.support.recorders import AS_ON_A_GPU, TapeRecorder
from tests.support.runs import run_command
from tests.support.vllm import EXECUTABLE, IS_INSTALLED


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_on_a_cpu_all_that_can_run_passes_and_the_rest_says_what_it_needs():
    result = run_command("selftest", "--json", *(["--vllm", EXECUTABLE] if IS_INSTALLED else []), timeout=1200)
    report = json.loads(result.stdout)
    assert result.returncode == 0, result.stderr
    assert [check["name"] for check in report["checks"]] == list(CHECKS)
    passed = [check["name"] for check in report["checks"] if check["status"] == "passed"]
    assert passed == ["attention", "bfloat16", "training", "qlora", *(["vllm-adapter"] if IS_INSTALLED else [])]
    assert all(check["detail"].startswith("needs ") for check in report["checks"] if check["name"] not in passed)
    assert f"torch {torch.__version__}" in report["machine"]["packages"]


def test_a_failure_gives_status_1_and_the_end_of_the_log(tmp_path):
    broken = tmp_path / "vllm"
    broken.write_text(f"#!{sys.executable}\nraise SystemExit('libcuda.so: [not] found')")
    broken.chmod(0o755)
    result = run_command("selftest", "--only", "vllm-adapter", "--vllm", broken)
    assert result.returncode == 1
    for part in ("failed: vllm-adapter: vLLM exited", "libcuda.so: [not] found", "0 passed, 1 failed", "bug report"):
        assert part in result.stdout


@pytest.mark.parametrize(
    ("function", "seconds", "detail"),
    [
        ("rlcli.commands.selftest.runs:check_training", 0, "had not finished after 0 s"),
        ("os:listdir", 600, "TypeError"),
    ],
)
def test_a_check_that_hangs_or_crashes_is_a_failure(monkeypatch, function, seconds, detail):
    monkeypatch.setitem(CHECKS, "odd", Check(function))
    monkeypatch.setattr(checks, "TIMEOUT_SECONDS", seconds)
    result = run_check("odd", Machine([], None))
    assert result.status == "failed"
    assert detail in result.detail


def test_a_kernel_that_ignores_the_window_fails(project, monkeypatch):
    real = kernels.causal_mask
    monkeypatch.setattr(kernels, "causal_mask", lambda queries, keys, _, *rest: real(queries, keys, None, *rest))
    with pytest.raises(CheckFailed, match="relative error"):
        numerics.check_attention(project)


def test_log_probs_at_the_wrong_temperature_fail(project, monkeypatch):
    monkeypatch.setattr(Policy, "forward", lambda self, row, _, real=Policy.forward: real(self, row, 0.8))
    with pytest.raises(CheckFailed, match="log-probs differ by"):
        numerics.check_bfloat16(project)


def test_a_run_that_does_not_learn_fails(project, monkeypatch):
    monkeypatch.setattr(Optimizer, "apply_gradients", lambda _: 1.0)
    with pytest.raises(CheckFailed, match="the reward went from"):
        runs.check_training(project)


def test_the_check_for_two_gpus_passes_on_two_cpu_processes(project):
    assert "in two; the reward went from" in runs.check_fsdp(project)


def test_the_check_of_graphs_passes_on_replayed_steps_and_fails_on_stale_ones(project, monkeypatch):
    monkeypatch.setattr(sampling, "GPU_PACE", AS_ON_A_GPU)
    monkeypatch.setattr(sampling, "LENGTH", 8)
    assert "qlora: " in sampling.check_graphs(project)
    monkeypatch.setattr(TapeRecorder, "record", lambda _, step: step().clone)
    with pytest.raises(CheckFailed, match="a replay differed"):
        sampling.check_graphs(project)


def test_more_memory_than_was_planned_fails(project, monkeypatch):
    monkeypatch.setattr(runs, "MEDIUM", {})
    monkeypatch.setattr("rlcli.commands.selftest.runs.visible_gpus", lambda: parse_gpus("H100"))
    monkeypatch.setattr(runs, "_used_outside_torch", lambda: 0)
    monkeypatch.setattr("torch.cuda.max_memory_allocated", lambda: 10**6)
    assert runs.check_memory(project).startswith("an update's tensors: 0.00 GB measured")
    monkeypatch.setattr("torch.cuda.max_memory_allocated", lambda: 10**9)
    with pytest.raises(CheckFailed, match=r"1\.00 GB measured, 0\.\d\d GB planned"):
        runs.check_memory(project)
