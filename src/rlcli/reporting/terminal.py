"""Printing that treats all text as text: no markup, no escape codes, no secrets."""

import logging
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlcli.system.secrets import hide_in_text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str, console: Console) -> Text:
    visible = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], hide_in_text(text))
    return Text(visible.encode(console.encoding, "backslashreplace").decode(console.encoding))


def say(console: Console, text: str, label: str = "", style: str = "") -> None:
    """Print one message, leaving it to the terminal to wrap."""
    console.print(Text.assemble((f"{label}: " if label else "", style), plain(text, console)), soft_wrap=True)


def show_section(console: Console, title: str, lines: Iterable[str]) -> None:
    """Nothing is printed for a section with no lines."""
    if text := "\n".join(lines):
        console.print(Text.assemble("\n", plain(title, console), style="bold"), soft_wrap=True)
        say(console, textwrap.indent(text, "  "))


def show_table(console: Console, header: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else box.MARKDOWN)
    for title in header:
        table.add_column(plain(title, console), overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell, console) for cell in row))
    if rows:
        console.print(table)


class _Handler(logging.Handler):
    def __init__(self, receive: Callable[[str, str], None]) -> None:
        super().__init__()
        self._receive = receive

    def emit(self, record: logging.LogRecord) -> None:
        self._receive("warning" if record.levelno >= logging.WARNING else "note", record.getMessage())


def showing_notes(console: Console) -> AbstractContextManager[None]:
    styles = {"warning": "bold yellow", "note": "cyan"}
    return receiving_notes(lambda kind, text: say(console, text, kind, styles[kind]))


@contextmanager
def receiving_notes(receive: Callable[[str, str], None]) -> Iterator[None]:
    """Hand over what rlcli's modules log: `info` is a note, and `warning` a warning."""
    logger, handler = logging.getLogger("rlcli"), _Handler(receive)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # A user's logging.basicConfig() would print everything twice.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
