"""What all commands share: a config followed by any of its keys as flags, and the exit status that scripts rely on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rlcli.config.keys import parse_flags
from rlcli.config.loading import load_config
from rlcli.config.schema import Config
from rlcli.reporting.terminal import say
from rlcli.system import interrupts
from rlcli.system.errors import RunError, UserError
from rlcli.system.secrets import remember_keys
from rlcli.system.streams import surviving_lost_output

ACCEPTS_CONFIG_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML file.", show_default=False)]
RunPath = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="The YAML file, or a run's folder.", show_default=False)
]
ModelOption = Annotated[str | None, typer.Option(help="A model, adapter or checkpoint. Default: the result.")]
TemperatureOption = Annotated[float | None, typer.Option(min=0, help="0 takes the likeliest token.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def config_from(path: Path, context: typer.Context, options: Mapping[str, Any] | None = None) -> Config:
    """`options` are a command's own flags that stand for config keys."""
    given = {key: value for key, value in (options or {}).items() if value is not None}
    config = load_config(path, overrides_from(path, context) | given)
    remember_keys(config.as_written())
    return config


def run_from(path: Path, context: typer.Context) -> tuple[Config, str | None]:
    """As `config_from`, for a path that may also be a run's folder, or a model within one."""
    from rlcli.commands.results import config_or_run

    config, model = config_or_run(path, overrides_from(path, context))
    remember_keys(config.as_written())
    return config, model


def overrides_from(path: Path, context: typer.Context) -> dict[str, Any]:
    if str(path).startswith("--"):
        raise UserError(f"Give the config before `{path}`, as in `{context.command_path} config.yaml {path} ...`.")
    return parse_flags(context.args)


def show_sign_of_life() -> None:
    """The imports that come next take seconds, in which a terminal would stay blank. A log has no need of this."""
    console = Console(stderr=True)
    if console.is_terminal:
        console.print("Loading PyTorch and transformers", style="dim")


@contextmanager
def clean_exit() -> Iterator[None]:
    console = Console(stderr=True)
    try:
        with interrupts.handling():
            yield
    except (UserError, RunError) as error:
        with surviving_lost_output():
            for problem in error.args:
                say(console, problem, "error", "bold red")
        raise typer.Exit(2 if isinstance(error, UserError) else 1) from None
    except KeyboardInterrupt as interrupt:
        with surviving_lost_output():
            say(console, "Interrupted.")
        raise typer.Exit(interrupts.exit_status(interrupt)) from None
