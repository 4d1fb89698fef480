import json
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rlcli.cli.arguments import ConfigPath, JsonFlag, clean_exit, overrides_from, show_sign_of_life
from rlcli.config.loading import read_config
from rlcli.config.notes import log_notes
from rlcli.config.schedule import fewest_processes, make_layout
from rlcli.reporting.preview import show_preview
from rlcli.reporting.terminal import receiving_notes, say, showing_notes
from rlcli.system.errors import Problems, UserError
from rlcli.system.secrets import hide_in_data

Findings = tuple[list[str], dict[str, Any]]  # The problems, and the facts for the preview.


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
    check = partial(_check, config, context, num_processes, gpus, schema_only, strict, audit)
    with clean_exit():
        if as_json:
            _print_json(check)
            return
        console = Console()
        with showing_notes(console):
            problems, facts = check()
        if facts:
            show_preview(console, facts)
        if problems:
            raise UserError(*problems)
        say(console, f"{config} is valid{', as far as the file alone can tell' if schema_only else ''}.")


def _check(
    path: Path,
    context: typer.Context,
    processes: int | None,
    gpus: str | None,
    schema_only: bool,
    strict: bool,
    audit: bool,
) -> Findings:
    try:
        reading = read_config(path, overrides_from(path, context), strict)
    except UserError as error:
        return list(error.args), {}
    if (config := reading.config) is None:
        return reading.problems, {}
    problems = Problems(config._origin.locate, reading.problems)
    if not schema_only:
        show_sign_of_life()
        from rlcli.commands.validate import validate
        from rlcli.reporting.display import without_library_bars

        with without_library_bars(Console()):
            facts = validate(config, processes, gpus, problems, audit)
        return problems.found, facts
    fewest = fewest_processes(config)
    if gpus is not None:
        problems.add("--gpus needs the model's config.json, which --schema-only does not read. Keep one.")
    problems.attempt(make_layout, config, processes or fewest)
    log_notes(config, processes or max(2, fewest))  # No key is idle just because one process was assumed.
    return problems.found, {}


def _print_json(check: Callable[[], Findings]) -> None:
    said: dict[str, list[str]] = {"warning": [], "note": []}
    with receiving_notes(lambda kind, text: said[kind].append(text)), redirect_stdout(sys.stderr):
        problems, facts = check()
    report = {"valid": not problems, "problems": list(map(_with_place, problems))}
    report |= {"warnings": said["warning"], "notes": said["note"], **facts}
    # JSON has no NaN, which a dataset's column may hold.
    plain = json.loads(json.dumps(hide_in_data(report), skipkeys=True, default=repr), parse_constant=lambda _: None)
    print(json.dumps(plain, indent=2))
    if problems:
        raise typer.Exit(2)


def _with_place(message: str) -> dict[str, Any]:
    place = re.match(r"([^`\n]+?):(\d+)[: ]", message)
    if place is None:
        return {"file": None, "line": None, "message": message}
    return {"file": place[1], "line": int(place[2]), "message": message}
