"""The failures that rlcli explains itself. Each message gives the place, the cause and the fix."""

import difflib
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class UserError(Exception):
    """Mistakes in the config, the data or the user's code, one per argument. The command exits with 2."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class RunError(Exception):
    """A failure at run time. The command exits with 1."""


class WorkerLost(RunError):
    """A process has ended through no fault of the config, so a launcher that can replace it may try again."""


class ServerLost(WorkerLost):
    """The same for a vLLM server. If it never came up, though, its config is the likelier cause."""


class Problems:
    """Lets checks go on after a mistake, so that the user hears of all of them at once."""

    def __init__(self, locate: Callable[[str], str] = str, found: Iterable[str] = ()) -> None:
        """`locate` puts the config's file and line before a message."""
        self._locate = locate
        self.found = list(found)

    def add(self, *messages: str) -> None:
        self.found = list(dict.fromkeys([*self.found, *map(self._locate, messages)]))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.add(*error.args)

    def attempt(self, function: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T | None:
        """The function's result, or None if it found mistakes."""
        with self.collecting():
            return function(*arguments, **options)
        return None

    def raise_any(self) -> None:
        if self.found:
            raise UserError(*self.found)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def first_line(error: BaseException) -> str:
    """What a library's exception says, without the advice that follows it."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def user_traceback(error: BaseException) -> str:
    """The traceback of an exception in the user's code, without rlcli's frames and those that led to them."""
    report = traceback.TracebackException.from_exception(error)
    package = Path(__file__).parents[1]
    ours = [i for i, frame in enumerate(report.stack) if Path(frame.filename).is_relative_to(package)]
    theirs = report.stack[ours[-1] + 1 :] if ours else report.stack
    report.stack = traceback.StackSummary.from_list([f for f in theirs if "importlib" not in f.filename])
    return "".join(report.format()).rstrip()
