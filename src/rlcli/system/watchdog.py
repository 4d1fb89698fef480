"""Run a command so that neither it nor any descendant outlives us, even if we are killed with SIGKILL.

Exit hooks cannot do that, so a small process stands between us and the command, and watches both.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

import psutil

STOP = signal.SIGRTMIN  # No scheduler sends this one.
GRACE_SECONDS = 5
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36

# With torchrun's variables, a helper's own workers would try to join the trainer's process group.
RENDEZVOUS_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
)


def helper_environment() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k not in RENDEZVOUS_VARIABLES and not k.startswith("TORCHELASTIC_")}


class WatchedProcess:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        output: IO[bytes] | int | None,
        handles: Sequence[int] = (),
    ) -> None:
        # -P keeps this folder's `secrets.py` from hiding the standard library's.
        # In its own session the watchdog is out of reach of Ctrl-C, and of a kill of our process group.
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", __file__, str(os.getpid()), *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            pass_fds=handles,
        )

    @property
    def exit_code(self) -> int | None:
        return self._watchdog.poll()

    @property
    def cpu_seconds(self) -> float:
        """What the command and its descendants have used, including those that have ended."""
        seconds = 0.0
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self._watchdog.pid).children(recursive=True):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def stop(self, patience: float = 0) -> None:
        """`patience` is the time that the command gets to end by itself."""
        with suppress(subprocess.TimeoutExpired):
            self._watchdog.wait(patience)
        self._watchdog.send_signal(STOP)
        with suppress(subprocess.TimeoutExpired):  # Only a process stuck in the kernel takes this long.
            self._watchdog.wait(3 * GRACE_SECONDS)


def _watch(parent: int, command: Sequence[str]) -> int:
    signals: list[int] = []
    signal.signal(STOP, lambda received, _: signals.append(received))
    # A scheduler sends its signal to every process of a job. The command may need time to save, so we wait for it.
    # These are `interrupts.STOP_SIGNALS`, which would take too long to import.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"):
        if name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # The command inherits `nohup`.
            signal.signal(signal.Signals[name], lambda *_: None)
    _set_process_option(PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children, so we still find them.
    # Ray kills a worker's children, which is us, and would leave the command running.
    dies_with_us = partial(_set_process_option, PR_SET_PDEATHSIG, signal.SIGKILL)
    child = subprocess.Popen(command, close_fds=False, preexec_fn=dies_with_us)
    while child.poll() is None and not signals and os.getppid() == parent:
        time.sleep(0.1)
    code = child.poll()
    _end_descendants()
    if code is not None and code < 0:  # A signal ended it, which shells report as 128 plus its number.
        return 128 - code
    return code or 0


def _set_process_option(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _end_descendants() -> None:
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):  # The last is for any born meanwhile.
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        psutil.wait_procs(descendants, timeout=GRACE_SECONDS)


if __name__ == "__main__":
    sys.exit(_watch(int(sys.argv[1]), sys.argv[2:]))
