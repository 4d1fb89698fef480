"""However a run ends, its last finished step is saved, and losing its console does not end it."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch

import rlcli
from rlcli.commands.train import open_trainer
from rlcli.reporting.reporter import Reporter
from rlcli.storage.export import Exporter
from rlcli.system import interrupts
from rlcli.system.scratch import scratch_folder
from rlcli.system.watchdog import WatchedProcess
from rlcli.training.learner import Learner
from tests.support.processes import wait_for
from tests.support.runs import read_jsonl, saved_weights

UNSAVED = {"max_steps": 3, "save_strategy": "no"}
RESUME = {"auto_resume_from_checkpoints": True}


def checkpoints(folder):
    return [path.name for path in folder.glob("checkpoint-*")]


def before_call(monkeypatch, owner, name, number, action):
    """Do something just before the method's nth call."""
    method, calls = getattr(owner, name), []

    def wrapped(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            action()
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapped)


def fail():
    raise ZeroDivisionError


@pytest.fixture
def hang_up():
    """Sets what SIGHUP does, which the tests may have inherited from `nohup`."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield lambda: signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, inherited)


def test_a_hang_up_saves_the_step_and_under_nohup_the_run_goes_on(project, monkeypatch, hang_up):
    before_call(monkeypatch, Learner, "update", 1, hang_up)
    with pytest.raises(KeyboardInterrupt) as stop:
        project.train(UNSAVED)
    assert (interrupts.exit_status(stop.value), checkpoints(project.output)) == (129, ["checkpoint-1"])

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before_call(monkeypatch, Learner, "update", 1, hang_up)
    project.train(UNSAVED | RESUME)
    assert len(project.read("metrics")) == 3


@pytest.mark.parametrize("number", [signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_schedulers_signal_is_an_interrupt(number):
    inherited = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(interrupts.Interrupted), interrupts.handling():
        signal.raise_signal(number)
    assert signal.signal(number, inherited) == signal.SIG_DFL


def test_a_signal_to_every_process_leaves_a_watched_command_its_time_to_save(tmp_path):
    script = 'echo $PPID > "$0.new"; mv "$0.new" "$0"; while [ -e "$0" ]; do sleep 0.05; done; sleep 0.3; exit 7'
    process = WatchedProcess(["sh", "-c", script, str(mark := tmp_path / "watchdog")], os.environ, None)
    wait_for(mark.exists)
    for number in interrupts.STOP_SIGNALS:
        os.kill(int(mark.read_text()), number)
    mark.unlink()
    process.stop(patience=30)
    assert process.exit_code == 7


@pytest.mark.parametrize(
    ("owner", "method", "call", "step"),
    [
        (Learner, "_apply_gradients", 3, 2),
        (Reporter, "step", 2, 2),
        (Exporter, "save", 1, 3),
        (Reporter, "finish", 1, 3),
    ],
    ids=["after the backward pass", "in reporting", "in the export", "in the summary"],
)
def test_an_unexpected_error_costs_no_finished_step(project, monkeypatch, owner, method, call, step):
    unbroken = project.train(UNSAVED | {"output_dir": str(project.folder / "unbroken")})
    before_call(monkeypatch, owner, method, call, fail)
    with pytest.raises(ZeroDivisionError):
        project.train(UNSAVED)
    assert checkpoints(project.output) == [f"checkpoint-{step}"]
    assert torch.equal(saved_weights(project.train(UNSAVED | RESUME)), saved_weights(unbroken))


def test_a_half_applied_step_is_never_saved_as_the_one_before(project, monkeypatch, capsys):
    before_call(monkeypatch, Learner, "_apply_gradients", 4, fail)
    with pytest.raises(ZeroDivisionError):
        project.train(UNSAVED | {"trl.num_iterations": 2})
    assert checkpoints(project.output) == []
    assert "Step 1 could not be saved, as the next one had begun" in capsys.readouterr().out


def dead_end(kind):
    if kind == "full disk":
        return os.open("/dev/full", os.O_WRONLY)
    reader, writer = pty.openpty() if kind == "closed terminal" else os.pipe()
    os.close(reader)
    return writer


@pytest.mark.parametrize("kind", ["closed terminal", "closed pipe", "full disk"])
def test_a_run_goes_on_without_its_console(project, kind):
    project.write("noisy.py", "def f(completions): print('hi', flush=True); return list(map(len, completions))")
    with os.fdopen(dead_end(kind), "w") as stream, redirect_stdout(stream), redirect_stderr(stream):
        project.train({"trl.reward_funcs": ["noisy.f"]})
    assert checkpoints(project.output) == ["checkpoint-2"]


def test_a_reward_in_a_worker_may_print_to_a_closed_terminal(project):
    project.write("noisy.py", "def f(completions): print('hi'); return list(map(len, completions))")
    terminal, ours = dead_end("closed terminal"), os.dup(1)
    os.dup2(terminal, 1)
    try:
        project.train({"trl.reward_funcs": ["noisy.f"], "rewards.workers": 1})
    finally:
        os.dup2(ours, 1)
        os.close(ours)
        os.close(terminal)
    assert len(project.read("metrics")) == 2


def test_a_run_whose_folder_is_moved_saves_there_and_leaves_its_successor_alone(project, capsys):
    old = project.folder / "old"
    with open_trainer(project.config(UNSAVED)) as first:
        first.train_step()
        project.output.rename(old)
        project.train()
        second = project.files()
        with pytest.raises(rlcli.RunError, match=f"out was moved to {old} during the run"):
            first.run()
    assert (project.files(), checkpoints(old)) == (second, ["checkpoint-1"])
    assert f"with --resume --output-dir {old}." in capsys.readouterr().out
    project.train(UNSAVED | RESUME | {"output_dir": str(old)})
    assert [row["step"] for row in read_jsonl(old / "metrics.jsonl")] == [1, 2, 3]


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_run_whose_folder_is_deleted_says_so_and_saves_its_step(project, monkeypatch, is_taken):
    def delete():
        shutil.rmtree(project.output)
        if is_taken:
            project.output.mkdir()

    before_call(monkeypatch, Learner, "update", 2, delete)
    with pytest.raises(rlcli.RunError, match="out was deleted during the run"):
        project.train(UNSAVED)
    assert checkpoints(project.folder / ("out.2" if is_taken else "out")) == ["checkpoint-2"]


KILLED = """
import os
from rlcli.system.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "job").touch()
    print(folder, flush=True)
    os.kill(os.getpid(), 9)
"""


def test_the_next_run_clears_a_killed_ones_temporary_folder_and_no_other(project):
    left = Path(subprocess.run([sys.executable, "-c", KILLED], capture_output=True, text=True).stdout.strip())
    assert (left / "job").exists()
    with scratch_folder() as live, tempfile.TemporaryDirectory(prefix="rlcli-") as users:
        project.train({"max_steps": 1})
        assert (left.exists(), live.exists(), Path(users).exists()) == (False, True, True)
    assert not live.exists()


def test_a_signal_that_arrives_in_a_finalizer_is_not_lost(capsys):
    class Finalizing:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with interrupts.handling():
        Finalizing()
        with pytest.raises(interrupts.Interrupted) as stop, interrupts.deferred():
            pass
    assert (stop.value.number, capsys.readouterr().err) == (signal.SIGTERM, "")
