"""Standard output and error that may be lost: to a closed terminal, to the end of a pipe, or to a full disk."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast


class _Expendable:
    """Passes text on to a stream until that fails, and then discards it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_on_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_on_failure():
            self._stream.flush()

    @contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:  # The reader is only behind, so later text may still get through.
            pass
        except OSError:
            # The descriptor itself is replaced, for the sake of libraries in C, new children and the flush at exit.
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_lost_output() -> Iterator[None]:
    """Within this, printing never raises. The logs in the output folder have all that the console shows."""
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        # Python has None for a stream that was closed before it started.
        output, errors = (cast(TextIO, _Expendable(stream or nowhere)) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(output), redirect_stderr(errors):
            try:
                yield
            finally:
                output.flush()
                errors.flush()
