"""Ctrl-C, a hang-up and the signals of schedulers, as an exception that arrives only where it is safe to stop."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

# Each of these would otherwise end a process on the spot.
STOP_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU),
)
DOUBLE_DELIVERY_SECONDS = 1  # Wrappers such as make pass on a Ctrl-C that we also get from the terminal.


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class StopAtOnce(KeyboardInterrupt):
    """A second Ctrl-C, which does not wait for a checkpoint."""


@dataclass
class _State:
    """Global, as signal handlers are."""

    is_handling: bool = False
    is_deferring: bool = False
    pending: int | None = None
    first_arrival: float | None = None


_state = _State()


def _on_signal(number: int, frame: FrameType | None) -> None:
    if _state.first_arrival is None:
        _state.first_arrival, _state.pending = time.monotonic(), number
    elif number == signal.SIGINT and time.monotonic() > _state.first_arrival + DOUBLE_DELIVERY_SECONDS:
        raise StopAtOnce  # Schedulers repeat their signals, so only Ctrl-C counts twice.
    _raise_pending()


def _on_unraisable(previous: Callable[[Any], object], report: Any) -> None:
    """Python drops an exception in a finalizer. An interrupt then waits for the next safe place, or the next signal."""
    if isinstance(report.exc_value, Interrupted):
        _state.pending = report.exc_value.number
    else:
        previous(report)


def _raise_pending() -> None:
    if _state.pending and not _state.is_deferring:
        number, _state.pending = _state.pending, None
        raise Interrupted(number)


@contextmanager
def handling() -> Iterator[None]:
    """Within this, the first signal raises `Interrupted`. A second Ctrl-C stops at once, wherever we are."""
    if _state.is_handling or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, _on_signal) for number in STOP_SIGNALS if _is_ours_to_handle(number)}
    previous_hook = sys.unraisablehook
    sys.unraisablehook = partial(_on_unraisable, previous_hook)
    _state.is_handling = True
    try:
        yield
    finally:
        _state.is_handling, _state.pending, _state.first_arrival = False, None, None
        sys.unraisablehook = previous_hook
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_ours_to_handle(number: int) -> bool:
    """`nohup` ignores SIGHUP so that the run goes on, and a program that calls us may have its own use for SIGUSR1."""
    return number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) == signal.SIG_DFL


def deferred() -> AbstractContextManager[None]:
    """Finish this work first. An interrupt meanwhile is raised at its end."""
    return _deferring(True)


def allowed() -> AbstractContextManager[None]:
    """A stretch within deferred work that may be abandoned."""
    return _deferring(False)


@contextmanager
def _deferring(is_deferring: bool) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Signals reach only the main thread.
        yield
        return
    before = _state.is_deferring
    try:
        _state.is_deferring = is_deferring
        _raise_pending()
        yield
    finally:
        _state.is_deferring = before
    _raise_pending()


def exit_status(interrupt: KeyboardInterrupt) -> int:
    return 128 + (interrupt.number if isinstance(interrupt, Interrupted) else signal.SIGINT)
