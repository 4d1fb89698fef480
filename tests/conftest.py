import fcntl
import gc
import os
import tempfile
from contextlib import closing
from functools import cache

import pytest
from hypothesis import settings

from rlcli.system.event_loop import EventLoop
from tests.support.published import save_published
from tests.support.runs import ROOT, Project
from tests.support.tiny import save_model
from tests.support.vllm import quickly_starting_vllm

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_configure(config):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if config.option.markexpr != "gpu":  # The other tests hold float32 on a CPU to tight tolerances.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Tests start rlcli hundreds of times.


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all of torch and transformers.
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # Or triton reports its objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def private_temporary_folder(tmp_path_factory):
    """Servers are listed in the temporary folder. Tests must not see the developer's own, nor leave files."""
    tmp_path_factory.getbasetemp()  # Fixed now, so that it stays outside and survives the session.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_start_of_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/support/startup"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny model of the named architecture."""
    return cache(lambda name="llama", **settings: save_model(tmp_path_factory.mktemp(name), name, **settings))


@pytest.fixture(scope="session")
def published_model(tmp_path_factory):
    """The folder of a tiny model in its published class."""
    return cache(lambda name, **settings: save_published(tmp_path_factory.mktemp(name), name, **settings))


@pytest.fixture(scope="session")
def quick_vllm(tmp_path_factory):
    with quickly_starting_vllm(tmp_path_factory.mktemp("vllm")) as vllm:
        yield vllm


@pytest.fixture
def much_memory(tmp_path_factory):
    """Tests that take 8 GB or more take turns, or two test processes could run the machine out of memory."""
    with (tmp_path_factory.getbasetemp().parent / "much-memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def project(tmp_path, tiny_model):
    return Project(tmp_path, tiny_model())


@pytest.fixture
def loop():
    with closing(EventLoop()) as loop:
        yield loop
