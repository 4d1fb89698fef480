"""The `rlcli` command. Heavy imports happen inside each command, so that help and mistakes are quick."""

import typer

from rlcli.cli.arguments import ACCEPTS_CONFIG_FLAGS
from rlcli.cli.chat import chat
from rlcli.cli.evaluate import evaluate
from rlcli.cli.init import init
from rlcli.cli.merge_lora import merge_lora
from rlcli.cli.pilot import pilot
from rlcli.cli.report import report
from rlcli.cli.selftest import selftest
from rlcli.cli.train import train
from rlcli.cli.validate import validate
from rlcli.cli.vllm_serve import vllm_serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(init)
app.command(context_settings=ACCEPTS_CONFIG_FLAGS)(validate)
app.command(context_settings=ACCEPTS_CONFIG_FLAGS)(pilot)
app.command(context_settings=ACCEPTS_CONFIG_FLAGS)(train)
app.command("eval", context_settings=ACCEPTS_CONFIG_FLAGS)(evaluate)
app.command(context_settings=ACCEPTS_CONFIG_FLAGS)(chat)
app.command()(report)
app.command(context_settings=ACCEPTS_CONFIG_FLAGS)(merge_lora)
app.command(context_settings=ACCEPTS_CONFIG_FLAGS)(vllm_serve)
app.command()(selftest)


@app.callback()
def rlcli() -> None:
    """Fine-tune language models with GRPO and GDPO from one YAML file."""


def main() -> None:
    app(prog_name="rlcli")
