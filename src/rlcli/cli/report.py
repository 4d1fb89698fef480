from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from rlcli.cli.exits import clean_exit
from rlcli.reporting.terminal import say
from rlcli.system.errors import UserError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Output folders.", show_default=False)],
    output: Annotated[Path | None, typer.Option(help="Default: report.html in the first run.")] = None,
) -> None:
    """Write one self-contained HTML page about running, finished or crashed runs."""
    from rlcli.reporting.report import write_report
    from rlcli.storage.run_folder import REPORT

    with clean_exit():
        try:
            write_report(runs, output := output or runs[0] / REPORT)
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
        say(Console(), f"Wrote {output}")
