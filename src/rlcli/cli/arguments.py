"""The arguments that all commands share: a config, followed by any of its keys as flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from rlcli.config.loading import load_config
from rlcli.config.overrides import parse_flags
from rlcli.config.schema import Config
from rlcli.system.errors import UserError

ACCEPTS_CONFIG_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML file.", show_default=False)]


def config_from(path: Path, context: typer.Context, options: Mapping[str, Any] | None = None) -> Config:
    """`options` are a command's own flags that stand for config keys."""
    given = {key: value for key, value in (options or {}).items() if value is not None}
    return load_config(path, overrides_from(path, context) | given)


def overrides_from(path: Path, context: typer.Context) -> dict[str, Any]:
    if str(path).startswith("--"):
        raise UserError(f"Give the config before `{path}`, as in `{context.command_path} config.yaml {path} ...`.")
    return parse_flags(context.args)
