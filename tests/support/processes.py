import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support.runs import RLCLI

# Starts a command. If the test process is killed, an endless run or a server would otherwise starve the other tests.
DYING_WITH_US = "setpriv", "--pdeathsig=KILL"


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def assert_all_end(processes, seconds=15):
    assert processes
    wait_for(lambda: not any(map(is_alive, processes)), seconds)


@contextmanager
def running(log, *arguments, prefix=(), **options):
    """The `rlcli` command in the background, printing to the file `log`."""
    command = [*prefix, *DYING_WITH_US, RLCLI, *map(str, arguments)]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


def wait_for_text(process, log, text):
    wait_for(lambda: text in log.read_text() or process.poll() is not None)
    assert text in log.read_text(), log.read_text()
