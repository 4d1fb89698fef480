from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from rlcli.cli.arguments import RunPath, clean_exit, run_from, show_sign_of_life
from rlcli.reporting.terminal import say, showing_notes


def merge_lora(
    context: typer.Context,
    config: RunPath,
    lora_model_dir: Annotated[Path | None, typer.Option(help="The adapter. Default: the one in output_dir.")] = None,
) -> None:
    """Merge the trained adapter into its base model, in <output_dir>/merged."""
    from rlcli.commands.results import adapter_to_merge

    console = Console()
    with clean_exit(), showing_notes(console):
        settings, within = run_from(config, context)
        adapter = adapter_to_merge(settings, lora_model_dir or (Path(within) if within else None))
        show_sign_of_life()

        from rlcli.commands.merge import merge_adapter
        from rlcli.reporting.display import without_library_bars

        with without_library_bars(console):
            say(console, f"Merged {adapter} into {merge_adapter(settings, adapter)}")
