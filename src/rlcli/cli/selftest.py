import json
import textwrap
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console

from rlcli.cli.arguments import JsonFlag, clean_exit, show_sign_of_life
from rlcli.reporting.terminal import say
from rlcli.system.errors import UserError, did_you_mean

STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


def selftest(
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run this check alone. Repeatable.")] = None,
    vllm: Annotated[str | None, typer.Option(metavar="PATH", help="A `vllm` command in another environment.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check rlcli on this machine's GPUs. Takes a few minutes, and needs no network."""
    show_sign_of_life()

    from rlcli.commands.selftest.checks import CHECKS, Machine, run_check
    from rlcli.planning.plan import visible_gpus
    from rlcli.sampling.vllm.command import which_vllm

    console = Console(stderr=as_json)
    with clean_exit():
        for name in only or ():
            if name not in CHECKS:
                raise UserError(f"--only: there is no `{name}`.{did_you_mean(name, CHECKS)} Use {', '.join(CHECKS)}.")
        machine = Machine(visible_gpus(), which_vllm(vllm))
        if vllm and not machine.vllm:
            raise UserError(f"--vllm: `{vllm}` is not a program. Give the path of a `vllm` command.")
        description = machine.describe()
        say(console, "".join(f"{key:<10}{value}\n" for key, value in description.items()))

        results = []
        for name in dict.fromkeys(only or CHECKS):
            with console.status(name):
                results.append(result := run_check(name, machine))
            detail = textwrap.indent(result.detail, "    ").lstrip()
            say(console, f"{name}: {detail}", result.status, STYLES[result.status])

    counts = Counter(result.status for result in results)
    say(console, "\n" + ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")) + ".")
    if as_json:
        print(json.dumps({"machine": description, "checks": list(map(asdict, results))}, indent=2))
    if counts["failed"]:
        say(console, "If the cause is not plain, put all of this output in a bug report.")
        raise typer.Exit(1)
