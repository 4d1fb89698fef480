"""Give a command's memory back when it ends. A notebook or a sweep lives on, and needs it for the next call."""

import gc
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from rlcli.system.errors import RunError, UserError
from rlcli.system.heap import release_freed_memory

P = ParamSpec("P")
T = TypeVar("T")


def run_and_free(command: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """This is no context manager, as a `with` statement holds the traceback while it exits."""
    callers_error = sys.exception()
    try:
        return command(*arguments, **options)
    except (RunError, UserError, KeyboardInterrupt) as error:  # Any other is a bug, which needs its traceback.
        _drop_tracebacks(error, callers_error)
        raise
    finally:
        gc.collect()  # The model and its optimiser are in reference cycles.
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()
        release_freed_memory()


def _drop_tracebacks(error: BaseException | None, callers_error: BaseException | None) -> None:
    """A notebook keeps the last error, and its frames would keep the model."""
    while error is not None and error is not callers_error:
        error.__traceback__ = None
        error = error.__context__
