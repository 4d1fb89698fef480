"""A notebook or a sweep lives on after a call, and needs the memory for its next one."""

import gc
import subprocess
import sys

import bitsandbytes  # noqa: F401  Or its constants would count when PEFT imports it.
import pytest
import torch

import rlcli
from rlcli.commands.memory import run_and_free
from tests.support.batches import LORA

# Prints the megabytes that stay resident of 400 that were freed: during a run, after it, and then of 400 more.
FREEING = """
import psutil
from rlcli.system import heap

def free_400_megabytes():
    blocks = [bytes([1]) * 4_000_000 for _ in range(100)]

def print_resident():
    print((psutil.Process().memory_info().rss - before) / 1e6)

before = psutil.Process().memory_info().rss
with heap.keeping_freed_memory():
    free_400_megabytes()
    print_resident()
print_resident()
free_400_megabytes()
print_resident()
"""


@pytest.fixture
def new_tensors():
    """Counts those alive that were not before the test. Python's own collections are off, as their timing is luck."""

    def alive():
        return [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]

    earlier = {id(tensor): tensor for tensor in alive()}
    gc.disable()
    yield lambda: sum(id(tensor) not in earlier for tensor in alive())
    gc.enable()


def test_no_call_leaves_a_tensor_behind(project, new_tensors):
    config = project.config(LORA | {"val_set_size": 2, "trl.beta": 0.1})
    for call in (rlcli.pilot, rlcli.train, rlcli.evaluate, rlcli.merge):
        call(config)
        assert new_tensors() == 0, call.__name__


def test_a_full_fine_tune_leaves_no_tensor_behind(project, new_tensors):
    during = []
    project.train({"trl.beta": 0.1, "save_steps": 1}, on_step=lambda _: during.append(new_tensors()))
    assert min(during) > 0
    assert new_tensors() == 0


@pytest.mark.parametrize(
    ("fault", "raised"), [(torch.OutOfMemoryError, rlcli.RunError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_an_error_that_the_caller_keeps_does_not_keep_the_model(project, new_tensors, monkeypatch, fault, raised):
    def fail(*_, **__):
        raise fault

    monkeypatch.setattr(torch.Tensor, "backward", fail)
    with pytest.raises(raised) as kept:
        project.train()
    assert kept.traceback
    assert new_tensors() == 0


def test_an_unexpected_error_keeps_its_variables_for_the_debugger():
    def divide(by):
        return 1 / by

    with pytest.raises(ZeroDivisionError) as kept:
        run_and_free(divide, 0)
    assert kept.traceback[-1].locals == {"by": 0}


def test_an_error_that_the_caller_is_handling_keeps_its_traceback(project):
    try:
        raise ValueError
    except ValueError as callers:
        with pytest.raises(rlcli.UserError) as ours:
            project.train({"datasets.0.path": "absent.jsonl"})
        assert ours.value.__context__ is callers
        assert callers.__traceback__


def test_the_heap_keeps_freed_memory_only_during_a_run():
    printed = subprocess.run([sys.executable, "-c", FREEING], capture_output=True, text=True, check=True).stdout
    during, after, later = map(float, printed.split())
    assert during > 350
    assert max(after, later) < 100
