from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from rlcli.cli.arguments import ConfigPath, clean_exit, config_from, show_sign_of_life
from rlcli.reporting.terminal import say, showing_notes
from rlcli.system.errors import UserError


def merge_lora(
    context: typer.Context,
    config: ConfigPath,
    lora_model_dir: Annotated[Path | None, typer.Option(help="The adapter. Default: the one in output_dir.")] = None,
) -> None:
    """Merge the trained adapter into its base model, in <output_dir>/merged."""
    from rlcli.commands.results import has_result, newest_checkpoint, warn_of_another_start

    console = Console()
    with clean_exit(), showing_notes(console):
        settings = config_from(config, context)
        # Not the config's own `lora_model_dir`: that is where training started, not what it made.
        adapter = lora_model_dir or Path(settings.output_dir).expanduser()
        if not lora_model_dir:
            warn_of_another_start(settings)
            checkpoint = newest_checkpoint(adapter)
            if checkpoint and not has_result(adapter):
                raise UserError(
                    f"The run in {adapter} has not finished. Go on with `rlcli train --resume`, or merge what it has "
                    f"learned so far with --lora-model-dir {checkpoint}."
                )
        if not (adapter / "adapter_config.json").exists():
            raise UserError(f"There is no adapter in {adapter}. Train first, or name one with --lora-model-dir.")
        show_sign_of_life()

        from rlcli.commands.merge import merge_adapter
        from rlcli.reporting.display import without_library_bars

        with without_library_bars(console):
            say(console, f"Merged {adapter} into {merge_adapter(settings, adapter)}")
