"""The trainer's end of a worker process, which is replaced if it hangs or dies."""

import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from rlcli.system.errors import RunError, UserError
from rlcli.system.watchdog import WatchedProcess, helper_environment
from rlcli.workers.calling import CallFailed, CallTimedOut

IMPORT_SECONDS = 600
EXIT_SECONDS = 2  # For the user's files to be flushed.
LONGEST_WAIT_SECONDS = 2_000_000  # The system call takes no more.


class Remote:
    """The object that `make_host` makes there has `load(index)`, `call(request)` and `close()`."""

    def __init__(self, make_host: Callable[[], object], is_quiet: bool) -> None:
        self._make_host = make_host
        self._is_quiet = is_quiet
        self._is_closed = False
        self._start()

    def load(self, index: int, timeout: float = IMPORT_SECONDS) -> Any:
        if index not in self._loaded:
            self._loaded[index] = self._ask("load", index, timeout)
        return self._loaded[index]

    def call(self, request: object, timeout: float) -> Any:
        return self._ask("call", request, timeout)

    def close(self) -> None:
        self._is_closed = True
        self._stop(patience=EXIT_SECONDS)

    def _start(self) -> None:
        self._loaded: dict[int, Any] = {}
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-uP", "-m", "rlcli.workers.worker", str(theirs.fileno())]
            output = subprocess.DEVNULL if self._is_quiet else None
            self._process = WatchedProcess(command, helper_environment(), output, [theirs.fileno()])
        with suppress(OSError):  # The first request finds out why.
            self._connection.send(sys.path)
            self._connection.send(self._make_host)

    def _stop(self, patience: float) -> None:
        self._connection.close()
        self._process.stop(patience)

    def _ask(self, method: str, argument: object, timeout: float) -> Any:
        failure: CallFailed
        try:
            self._connection.send((method, argument))
            if self._connection.poll(min(timeout, LONGEST_WAIT_SECONDS)):
                reply = self._connection.recv()
                if isinstance(reply, UserError | CallFailed):
                    raise reply
                return reply
            self._stop(patience=0)
            failure = CallTimedOut(f"It did not finish within {timeout:g} s, so its process was ended.")
        except (EOFError, OSError):
            self._stop(patience=EXIT_SECONDS)
            failure = CallFailed(f"Its process {_ending(self._process.exit_code)}.")
        if self._is_closed:  # By another thread.
            raise RunError("The run has stopped.")
        self._start()
        raise failure


def _ending(status: int | None) -> str:
    with suppress(ValueError):
        return f"was ended by {signal.Signals((status or 0) - 128).name}"
    return f"exited with status {status}"
