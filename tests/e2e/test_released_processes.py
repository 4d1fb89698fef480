"""Two processes train as they did in the released version. Only the public API and the output files are used."""

import rlcli
from tests.support.golden import assert_same_figures, assert_same_log, assert_same_weights, copy_project
from tests.support.runs import run_command


def test_two_processes_give_the_released_rollouts_metrics_and_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_project(tmp_path / "project"))
    output = rlcli.train("two-processes.yaml", num_processes=2)
    assert_same_log(output, "two-processes", "rollouts.jsonl")
    assert_same_figures(output, "two-processes")
    assert_same_weights(output, "two-processes")


def test_tools_a_step_ahead_give_the_same_on_two_processes_even_with_a_column_of_the_users_own_class(tmp_path):
    """The other processes cannot import that class, so they must be sent no column."""
    folder = copy_project(tmp_path / "project")
    source = "import enum\nKind = enum.Enum('Kind', 'SUM')\ndef default(cfg): return lambda row: {'kind': Kind.SUM}"
    (folder / "kinds.py").write_text(source)
    result = run_command("train", "tools-ahead.yaml", "--num-processes", 2, "--datasets.0.type", "kinds", cwd=folder)
    assert result.returncode == 0, result.stderr
    assert_same_log(folder / "out/tools-ahead", "tools-ahead", "rollouts.jsonl")
    assert_same_weights(folder / "out/tools-ahead", "tools-ahead")
