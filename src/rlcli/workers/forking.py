"""The side of a worker that makes copies of itself, for code that needs a process for each of hundreds of uses.

A fork has the user's modules already and shares their memory, so it starts in milliseconds. The trainer sends one end
of a socket for each, and from then on speaks to the fork as to any worker.
"""

import asyncio
import gc
import inspect
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from rlcli.workers.host import CALL, Host, new_loop_for_users_code, serve

SESSION = 0  # A fork has just this one.
CLEAN_UP_SECONDS = 10
POLL_SECONDS = 0.02


class Forkable(Protocol):
    def end(self, _: None) -> Any:
        """Release what the current use holds. It may return a coroutine."""


class Forker:
    def __init__(self, make: Callable[[], Forkable], handle: int) -> None:
        os.set_inheritable(handle, False)
        self._sockets = socket.socket(fileno=handle)
        self._session = make()
        gc.freeze()  # Or a fork's first collection would write to every object, and so copy all of the memory.

    def fork(self, _: None) -> int:
        [handle] = socket.recv_fds(self._sockets, 1, 1)[1]
        if (pid := os.fork()) == 0:
            self._sockets.close()
            os.set_inheritable(handle, False)
            _live_as_a_fork(socket.socket(fileno=handle), self._session)
        os.close(handle)
        return pid

    async def stop(self, order: tuple[int, float]) -> int:
        """End a fork and all that it has started. Returns its status, as a shell reports it."""
        pid, patience = order
        if not await _has_ended(pid, patience):
            os.kill(pid, signal.SIGTERM)
            await _has_ended(pid, CLEAN_UP_SECONDS)
        os.kill(pid, signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        await _has_ended(pid, CLEAN_UP_SECONDS)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, os.WNOHANG)[1])
        return 128 - status if status < 0 else status


async def _has_ended(pid: int, patience: float) -> bool:
    """The fork is not reaped here, so no other process can get its id."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + patience
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if loop.time() >= deadline:
            return False
        await asyncio.sleep(POLL_SECONDS)
    return True


def _live_as_a_fork(connection: socket.socket, session: Forkable) -> NoReturn:
    """SIGTERM interrupts even a call that hangs, so the session is ended whatever becomes of the trainer."""
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, _interrupt)
        loop = new_loop_for_users_code()
        with suppress(KeyboardInterrupt, EOFError, ConnectionError):
            serve(connection, Host({SESSION: session}), loop)
        signal.signal(signal.SIGTERM, _ignore)
        _clean_up(session, loop)
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(0)


def _interrupt(number: int, frame: object) -> NoReturn:
    signal.signal(signal.SIGTERM, _ignore)
    raise KeyboardInterrupt  # asyncio lets this through, and so does the user's `except Exception`.


def _ignore(number: int, frame: object) -> None:
    """Unlike SIG_IGN, this is not passed on to the programs that a clean-up runs."""


def _clean_up(session: Forkable, loop: asyncio.AbstractEventLoop) -> None:
    calls = [task for task in asyncio.all_tasks(loop) if task.get_name() == CALL]
    for task in calls:
        task.cancel()
    if calls:
        loop.run_until_complete(asyncio.wait(calls, timeout=CLEAN_UP_SECONDS / 2))
    if inspect.iscoroutine(ending := session.end(None)):
        loop.run_until_complete(ending)
