from dataclasses import replace
from functools import partial
from typing import Annotated

import typer
from rich.console import Console

from rlcli.cli.arguments import ConfigPath, clean_exit, config_from, show_sign_of_life
from rlcli.config.resolve import model_spec, server_spec
from rlcli.reporting.terminal import say, showing_notes


def vllm_serve(
    context: typer.Context,
    config: ConfigPath,
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: loopback.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000, or a free port if that is taken.")] = None,
    num_processes: Annotated[
        int | None, typer.Option(min=0, help="Training processes to leave room for, on the first GPUs.")
    ] = None,
) -> None:
    """Run the vLLM server for a config in the foreground. `rlcli train` finds and uses it."""
    from rlcli.sampling.vllm import registry
    from rlcli.sampling.vllm.command import require_executable

    console = Console()
    with clean_exit(), showing_notes(console):
        settings = config_from(config, context, {"vllm.host": host, "vllm.port": port})
        spec = server_spec(settings, model_spec(settings))
        require_executable(spec)
        show_sign_of_life()
        record = registry.new_server(spec, is_shared=True)
        record = replace(record, log=str(registry.log_path(record.port)))
        with registry.registered(record):  # Before the slow imports, so that a run started just after us waits for us.
            from rlcli.commands.serve import serve

            serve(settings, record, num_processes, show=partial(say, console))
