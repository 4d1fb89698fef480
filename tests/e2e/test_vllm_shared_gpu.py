"""The life of a GPU that the trainer and vLLM share, with a ledger of memory in place of the GPU."""

import importlib
import sys

import pytest

from rlcli.commands.selftest import runs
from rlcli.commands.selftest.project import Project as SelftestProject
from tests.support.batches import LORA
from tests.support.runs import ROOT, Project
from tests.support.vllm import IN_VLLM, MODEL_SHAPE, USE_VLLM, needs_vllm

pytestmark = needs_vllm

IN_EVERY_RANK = """
import os
if "RANK" in os.environ:
    import pytest
    from tests.support import booked_trainer
    booked_trainer.install(pytest.MonkeyPatch())
"""


@pytest.fixture
def project(tmp_path, tiny_model, quick_vllm, monkeypatch):
    project = Project(tmp_path, tiny_model(**MODEL_SHAPE))
    project.write("ledger.jsonl", "")
    project.write("site/sitecustomize.py", IN_EVERY_RANK)
    project.write("bin/vllm", f"#!{sys.executable}\nimport ledger\nledger.start_server({quick_vllm.executable!r})\n")
    (tmp_path / "bin/vllm").chmod(0o755)
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger.jsonl"))
    monkeypatch.setenv("PYTHONPATH", f"{IN_VLLM}:{tmp_path / 'site'}:{ROOT}")
    monkeypatch.syspath_prepend(IN_VLLM)
    return project


def story(*owners):
    return [event["name"] for event in importlib.import_module("ledger").events() if event["owner"] in owners]


def test_two_ranks_and_two_replicas_take_turns_once_a_step(project):
    keys = USE_VLLM | LORA | {"vllm.executable": "bin/vllm", "bf16": True, "trl.vllm_enable_sleep_mode": True}
    # An evaluation and a refill each sample again within a step.
    keys |= {"max_steps": 3, "val_set_size": 2, "eval_steps": 1, "dp_shard_size": 2}
    project.train(keys | {"rollout.active_sampling": True, "trl.reward_funcs": ["rewards.rarely"]}, num_processes=2)

    sleep, wake = ["sleep at level 1"], ["free", "wake"]
    expected = ["start", *sleep, "load", "rehearse", *wake, *(3 * [*sleep, "update", *wake])]
    assert story("vllm", "rank 0") == story("vllm", "rank 1") == expected
    assert importlib.import_module("ledger").events()[0]["gpus"] == ["0", "1"]
    assert not (project.output / ".vllm-weights").exists()


def test_a_server_that_forgets_its_weights_in_sleep_gets_them_before_its_cache(project, monkeypatch):
    """By way of the self-test's check, which takes its measurements from the ledger here."""
    ledger = importlib.import_module("ledger")
    importlib.import_module("tests.support.booked_trainer").install(monkeypatch)
    monkeypatch.setattr(runs, "_used_outside_torch", lambda: int(ledger.held("0").get("vllm", 0) * 40e9))
    finding = runs.check_vllm_sleep(SelftestProject(project.folder, str(project.folder / "bin/vllm")))
    assert finding.startswith("awake: 20.00 GB measured")

    step = ["sleep at level 2", "update", "free", "wake the weights", "wake"]
    told = story("vllm", "rank 0")
    assert told[:4] == ["start", "sleep at level 2", "load", "rehearse"]
    assert told[-100:] == 20 * step
