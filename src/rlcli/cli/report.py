from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from rlcli.cli.arguments import clean_exit
from rlcli.config.loading import load_config
from rlcli.config.resolve import report_spec
from rlcli.reporting.terminal import say
from rlcli.system.errors import UserError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Output folders.", show_default=False)],
    output: Annotated[Path | None, typer.Option(help="Default: report.html in the first run.")] = None,
) -> None:
    """Write one self-contained HTML page about running, finished or crashed runs."""
    from rlcli.reporting.logs import METRICS, REPORT, RESOLVED_CONFIG
    from rlcli.reporting.report import ReportedRun, write_report
    from rlcli.storage.run_folder import is_in_use

    def read(folder: Path) -> ReportedRun:
        if not any((folder / name).is_file() for name in (METRICS, RESOLVED_CONFIG)):
            raise UserError(f"{folder} holds no run: there is no {METRICS} in it. Give a run's `output_dir`.")
        spec = None
        with suppress(UserError):
            spec = report_spec(load_config(folder / RESOLVED_CONFIG))
        return ReportedRun(folder, spec, is_in_use(folder))

    output = output or runs[0] / REPORT
    with clean_exit():
        try:
            write_report(list(map(read, runs)), output)
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
        say(Console(), f"Wrote {output}")
