import json
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Annotated

import typer
from rich.console import Console

from rlcli.cli.arguments import ConfigPath, JsonFlag, clean_exit, config_from
from rlcli.reporting.terminal import say, showing_notes
from rlcli.system.secrets import hide_in_data


def pilot(
    context: typer.Context,
    config: ConfigPath,
    prompts: Annotated[int, typer.Option(min=1, help="Training prompts to try.")] = 16,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a run can learn, and whether its rewards can be tricked. Trains and writes nothing."""
    console = Console(stderr=as_json)
    with clean_exit(), showing_notes(console), redirect_stdout(sys.stderr) if as_json else nullcontext():
        settings = config_from(config, context)
        say(console, f"Sampling from {settings.base_model}, without training")

        from rlcli.commands.pilot import pilot
        from rlcli.reporting.display import without_library_bars
        from rlcli.reporting.pilot_view import show_pilot

        with without_library_bars(console):
            facts = pilot(settings, prompts)
    if as_json:
        print(json.dumps(hide_in_data(facts), indent=2, default=repr))
    else:
        show_pilot(console, facts)
