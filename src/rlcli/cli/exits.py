"""How a command ends: a message and the exit status that scripts rely on."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console

from rlcli.reporting.terminal import say
from rlcli.system import interrupts
from rlcli.system.errors import RunError, UserError


@contextmanager
def clean_exit() -> Iterator[None]:
    console = Console(stderr=True)
    try:
        with interrupts.handling():
            yield
    except (UserError, RunError) as error:
        for problem in error.args:
            say(console, problem, "error", "bold red")
        raise typer.Exit(2 if isinstance(error, UserError) else 1) from None
    except KeyboardInterrupt as interrupt:
        say(console, "Interrupted.")
        raise typer.Exit(interrupts.exit_status(interrupt)) from None
