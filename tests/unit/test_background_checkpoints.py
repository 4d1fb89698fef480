"""Checkpoints on a disk that is slow, or fails, while training goes on."""

import errno
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp

import rlcli
from rlcli.commands.train import open_trainer
from rlcli.reporting.reporter import Reporter
from rlcli.storage.checkpoints import Checkpointer, open_checkpoint
from rlcli.system import interrupts
from tests.support.runs import saved_weights
from tests.support.stages import write_rows

RUN = {"max_steps": 6, "save_steps": 3, "save_total_limit": 0, "trl.beta": 0.1, "trl.max_completion_length": 2}


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.fixture
def slow_disk(monkeypatch):
    """No tensor is written until the main thread waits for it."""
    is_wanted = threading.Event()

    def write_data(*arguments, write=dcp.FileSystemWriter.write_data):
        assert is_wanted.wait(60)
        is_wanted.clear()
        return write(*arguments)

    def wait(checkpointer, wait=Checkpointer.wait):
        if checkpointer.is_writing:
            is_wanted.set()
        wait(checkpointer)
        is_wanted.clear()

    monkeypatch.setattr(dcp.FileSystemWriter, "write_data", write_data)
    monkeypatch.setattr(Checkpointer, "wait", wait)


@pytest.fixture
def after_step(monkeypatch):
    """Unlike `on_step`, this waits for no checkpoint."""

    def after_step(action, report=Reporter.step):
        def step(reporter, number, *arguments, **options):
            report(reporter, number, *arguments, **options)
            action(number)

        monkeypatch.setattr(Reporter, "step", step)

    return after_step


def test_training_goes_on_during_a_write_which_holds_its_own_step(project, slow_disk, after_step):
    seen = {}
    after_step(lambda step: seen.update({step: checkpoints(project.output)}))
    project.train(RUN)
    assert (seen[5], seen[6]) == ([], ["checkpoint-3"])
    again = project.train(RUN | {"resume_from_checkpoint": "out/checkpoint-3", "output_dir": str(project.folder / "b")})
    assert torch.equal(saved_weights(again), saved_weights(project.output))


def test_an_earlier_checkpoint_is_pruned_only_once_the_next_is_whole(project, slow_disk, after_step):
    seen = {}
    after_step(lambda step: seen.update({step: checkpoints(project.output)}))
    project.train(RUN | {"save_steps": 2, "save_total_limit": 1})
    assert (seen[5], checkpoints(project.output)) == (["checkpoint-2"], ["checkpoint-6"])


def test_without_room_for_a_copy_training_waits_for_the_same_tensors_to_be_written(project, monkeypatch):
    copied = project.train(RUN | {"output_dir": str(project.folder / "copied")})
    steps_logged = []

    def write_data(*arguments, write=dcp.FileSystemWriter.write_data):
        time.sleep(0.3)  # Time for several steps, if the run did go on.
        steps_logged.append(len(project.read("metrics")))
        return write(*arguments)

    monkeypatch.setattr(dcp.FileSystemWriter, "write_data", write_data)
    monkeypatch.setattr("rlcli.training.tensor_writer.host_memory_bytes", lambda: 2**20)
    project.train(RUN)
    assert steps_logged == [3, 6]
    tensors = "checkpoint-3/__0_0.distcp"
    assert (project.output / tensors).read_bytes() == (copied / tensors).read_bytes()


def test_a_failed_write_stops_the_run_at_the_end_of_the_next_step(project, monkeypatch):
    def write_data(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(dcp.FileSystemWriter, "write_data", write_data)
    with pytest.raises(rlcli.RunError, match=r"Cannot write .*checkpoint-3: .*No space left.*free some space"):
        project.train(RUN, on_step=lambda _: None)  # So the write has failed by then.
    assert (len(project.read("metrics")), list(project.output.glob("*checkpoint*"))) == (4, [])


def test_on_step_finds_the_checkpoints_of_earlier_steps(project, slow_disk):
    seen = []
    project.train(RUN, on_step=lambda _: seen.append(checkpoints(project.output)))
    assert seen == [[]] * 3 + [["checkpoint-3"]] * 3


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
def test_a_run_that_stops_finishes_its_write_and_saves_its_last_step(project, slow_disk, after_step, stop):
    def stop_at_4(step):
        if step == 4:
            raise stop

    after_step(stop_at_4)
    with pytest.raises(stop):
        project.train(RUN)
    assert [open_checkpoint(project.output / name).step for name in checkpoints(project.output)] == [3, 4]


def test_a_second_ctrl_c_waits_for_no_write_and_no_checkpoint_appears_later(project, slow_disk, after_step):
    def stop_at_4(step):
        if step == 4:
            raise interrupts.StopAtOnce

    after_step(stop_at_4)
    with open_trainer(project.config(RUN)) as trainer, pytest.raises(interrupts.StopAtOnce):
        trainer.run()
    assert trainer.checkpointer.is_writing
    trainer.checkpointer.finish()
    assert checkpoints(project.output) == []


def test_a_folder_that_is_moved_during_a_write_gets_the_last_step_and_its_successor_nothing(
    project, slow_disk, after_step
):
    def move_at_4(step):
        if step == 4:
            project.output.rename(project.folder / "old")
            project.output.mkdir()

    after_step(move_at_4)
    with pytest.raises(rlcli.RunError, match="out was moved to"):
        project.train(RUN)
    assert (checkpoints(project.folder / "old"), list(project.output.iterdir())) == (["checkpoint-4"], [])


def test_the_best_model_is_kept_however_long_its_checkpoint_takes(project, slow_disk):
    project.write(
        "peak.py",
        "def f(prompts, trainer_state):\n"
        "    return [(-1) ** n - abs(trainer_state.global_step - 2) for n in range(len(prompts))]\n",
    )
    keys = RUN | {"trl.reward_funcs": ["peak.f"], "val_set_size": 2, "eval_steps": 1, "lr_scheduler": "constant"}
    at_the_peak = project.train(keys | {"max_steps": 2, "output_dir": str(project.folder / "peak")})
    project.train(keys | {"load_best_model_at_end": True, "save_strategy": "no", "save_total_limit": 1})
    assert checkpoints(project.output) == ["checkpoint-2"]
    assert torch.equal(saved_weights(project.output), saved_weights(at_the_peak))


def test_rl_begins_only_once_the_warm_starts_checkpoint_is_whole(project, slow_disk, after_step):
    write_rows(project)
    seen = []
    after_step(lambda _: seen.append(checkpoints(project.output / "warm-start")))
    project.train({"warm_start": {"response_field": "answer", "max_steps": 2}, "max_steps": 1})
    assert "checkpoint-2" in seen[-1]
