"""The benchmarks reach into private modules, so a change there can break them. Nothing here is timed."""

from argparse import Namespace
from importlib import import_module

import pytest

from rlcli.models import onednn
from rlcli.system import heap
from tests.support.runs import ROOT


@pytest.fixture(autouse=True)
def benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py")))
def test_a_benchmark_finds_what_it_imports(name):
    assert import_module(name).__file__ == str(ROOT / f"benchmarks/{name}.py")


def test_the_comparison_with_trl_prints_a_row_for_each_trainer_and_the_floor(tmp_path, monkeypatch, capsys):
    benchmark = import_module("against_trl")
    monkeypatch.setattr(benchmark, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(onednn, "CAPABILITY", onednn.CAPABILITY)  # The benchmark turns these off.
    monkeypatch.setattr(heap, "keeping_freed_memory", heap.keeping_freed_memory)
    monkeypatch.setitem(benchmark.NEW_TOKENS, "short", 4)
    workload = {"model": "random-tiny", "data": "random", "workloads": ["short"], "variants": ["lora"]}
    benchmark.compare(Namespace(**workload, steps=1, micro_batches=[8], without_trl=False), str(tmp_path))

    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| short, lora")]
    assert [row[1].split()[0] for row in rows] == ["TRL,", "rlcli", "rlcli,", "floor"]


def test_the_benchmark_for_a_gpu_gives_each_trainers_rate(tmp_path, monkeypatch, capsys):
    benchmark = import_module("gpu")
    monkeypatch.setattr(benchmark, "in_new_process", lambda function, *arguments: function(*arguments))
    sizes = {"prompts": 1, "prompt_tokens": 9, "completion_tokens": 4, "steps": 1}
    benchmark.compare(Namespace(model="random-tiny", **sizes, micro_batches=[4, 8], peak_tflops=1), str(tmp_path))

    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert [row[0] for row in rows[1:]] == ["| TRL, micro-batch 4", "| TRL, micro-batch 8", "| rlcli"]
    assert all(float(row[1].replace(",", "")) > 0 for row in rows[1:])
