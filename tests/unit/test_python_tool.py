"""The built-in Python tool's limits, with and without bubblewrap."""

import os
import shutil
import socket

import psutil
import pytest

from rlcli import UserError
from rlcli.tools import python
from rlcli.workers.sandbox import FILE_BYTES

needs_bubblewrap = pytest.mark.skipif(
    not shutil.which("bwrap") and not os.environ.get("RLCLI_TEST_REQUIRE_ALL"), reason="needs bubblewrap"
)


@pytest.fixture(params=[pytest.param(True, marks=needs_bubblewrap), False], ids=["confined", "opted out"])
def make(request):
    before = set(psutil.Process().children(recursive=True))
    yield lambda **limits: python(sandbox=request.param, **limits)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_it_returns_what_the_code_prints_or_its_error(make):
    run = make()
    assert run("import math; print(math.factorial(5), 'é')") == "120 é"
    assert run("print(1); 1 / 0") == "1\nZeroDivisionError: division by zero"
    assert run("x = 1") == "The code printed nothing."


@pytest.mark.parametrize("code", ["while True: pass", "import signal, time; signal.signal(15, print); time.sleep(99)"])
def test_an_endless_loop_is_stopped(make, code):
    assert make(timeout=1)(code) == "Stopped after 1 seconds."


def test_a_memory_hog_is_refused(make):
    run = make(memory_mb=200)
    assert (run("print(len(bytearray(10**7)))"), run("x = bytearray(3 * 10**8)")) == ("10000000", "MemoryError")


def test_a_flood_of_output_is_cut_off(make):
    printed = make()("while True: print('x' * 9999)")
    assert printed.endswith("Stopped for printing too much.")
    assert len(printed) < FILE_BYTES + 100


def test_each_call_has_an_empty_folder_and_none_of_our_environment(make, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    run, code = make(), "import os; print(os.listdir(), 'HF_TOKEN' in os.environ); open('left', 'w')"
    assert [run(code), run(code)] == ["[] False"] * 2


@needs_bubblewrap
def test_confined_code_reaches_neither_our_files_nor_our_server(tmp_path):
    (tmp_path / "private").write_text("ours")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}); print('ours')"
        for code in (connect, f"print(open({str(tmp_path / 'private')!r}).read())"):
            assert python(sandbox=False)(code) == "ours"
            assert python()(code).startswith(("ConnectionRefusedError", "FileNotFoundError", "OSError"))


@needs_bubblewrap
def test_confined_code_cannot_fill_the_disk():
    assert "No space left" in python()("for n in range(99): open(str(n), 'wb').write(bytes(10**6))")


def test_without_bubblewrap_it_refuses(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=r"needs bubblewrap.*sandbox: false"):
        python()
