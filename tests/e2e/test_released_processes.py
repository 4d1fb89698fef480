"""Two processes train as they did in the released version. Only the public API and the output files are used."""

import rlcli
from tests.support.golden import assert_same_figures, assert_same_log, assert_same_weights, copy_project


def test_two_processes_give_the_released_rollouts_metrics_and_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_project(tmp_path / "project"))
    output = rlcli.train("two-processes.yaml", num_processes=2)
    assert_same_log(output, "two-processes", "rollouts.jsonl")
    assert_same_figures(output, "two-processes")
    assert_same_weights(output, "two-processes")
