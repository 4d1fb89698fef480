from typing import Annotated

import typer
from rich.console import Console

import rlcli
from rlcli.cli.arguments import ConfigPath, clean_exit, config_from, show_sign_of_life
from rlcli.reporting.terminal import showing_notes


def train(
    context: typer.Context,
    config: ConfigPath,
    num_processes: Annotated[
        int | None, typer.Option(min=1, help="Training processes on all nodes. Default: one for each GPU.")
    ] = None,
    main_process_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: a free port.")] = None,
    num_nodes: Annotated[int, typer.Option(min=1, help="Machines, each of which runs this command.")] = 1,
    node_rank: Annotated[int, typer.Option(min=0, help="This machine's number, from 0.")] = 0,
    main_process_ip: Annotated[str | None, typer.Option(help="The address of node 0.")] = None,
    launcher: Annotated[str | None, typer.Option(help="torchrun (the default), or ray for a Ray cluster.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the newest whole checkpoint.")] = False,
) -> None:
    """Train a model. Any config key is also a flag: --max-steps 5, --trl.beta 0.1."""
    with clean_exit():
        settings = config_from(config, context, {"auto_resume_from_checkpoints": resume or None, "launcher": launcher})
        show_sign_of_life()
        if num_processes is None:
            from rlcli.commands.devices import with_default_processes

            with showing_notes(Console()):
                settings, num_processes = with_default_processes(settings, nodes=num_nodes)
        rlcli.train(
            settings,
            num_processes=num_processes,
            main_process_port=main_process_port,
            num_nodes=num_nodes,
            node_rank=node_rank,
            main_process_ip=main_process_ip,
        )
