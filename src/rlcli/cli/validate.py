import json
import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated

import typer
from rich.console import Console

from rlcli.cli.arguments import ConfigPath, JsonFlag, clean_exit, overrides_from, show_sign_of_life
from rlcli.commands.findings import as_report, check
from rlcli.config.loading import Reading, read_config
from rlcli.reporting.preview import show_preview
from rlcli.reporting.terminal import say, showing_notes
from rlcli.system.errors import UserError


def validate(
    context: typer.Context,
    config: ConfigPath,
    num_processes: Annotated[int | None, typer.Option(min=1, help="Default: as for `train`.")] = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Plan for other GPUs: 8xH100, 1xRTX4090 or 2x48GB.")
    ] = None,
    schema_only: Annotated[bool, typer.Option("--schema-only", help="Touch no user code, data or network.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Make unknown keys errors.")] = False,
    audit: Annotated[bool, typer.Option(help="Try tricks on the rewards, in about 200 completions.")] = True,
    as_json: JsonFlag = False,
) -> None:
    """Check a config, its data and its rewards, and print the plan. Loads no weights."""

    def read() -> Reading:
        reading = read_config(config, overrides_from(config, context), strict)
        if reading.config and not schema_only:
            show_sign_of_life()
        return reading

    find = partial(check, read, num_processes, gpus, schema_only, audit)
    with clean_exit():
        if as_json:
            with redirect_stdout(sys.stderr):
                report = as_report(find)
            print(json.dumps(report, indent=2))
            raise typer.Exit(0 if report["valid"] else 2)
        console = Console()
        with showing_notes(console):
            problems, facts = find()
        if facts:
            show_preview(console, facts)
        if problems:
            raise UserError(*problems)
        say(console, f"{config} is valid{', as far as the file alone can tell' if schema_only else ''}.")
