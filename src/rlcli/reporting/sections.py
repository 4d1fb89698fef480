import textwrap
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from rlcli.reporting.terminal import plain, say


def show_section(console: Console, title: str, lines: Iterable[str]) -> None:
    """Nothing is printed for a section with no lines."""
    if text := "\n".join(lines):
        console.print(Text.assemble("\n", plain(title, console), style="bold"), soft_wrap=True)
        say(console, textwrap.indent(text, "  "))
