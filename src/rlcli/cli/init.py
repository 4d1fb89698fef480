import json
import random
import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from rlcli.cli.arguments import clean_exit
from rlcli.reporting.terminal import say
from rlcli.system.errors import UserError

STARTER = Path(__file__).with_name("starter")


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if need be.", show_default=False)]) -> None:
    """Write a starter config, rewards and data that train as they are."""
    files = {name: (STARTER / name).read_text(encoding="utf-8") for name in ("config.yaml", "rewards.py")}
    files["data.jsonl"] = _questions()
    with clean_exit():
        try:
            if taken := [name for name in files if (folder / name).exists()]:
                raise UserError(f"{folder / taken[0]} exists, so nothing was written. Choose another folder.")
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
        steps = f"cd {shlex.quote(str(folder))}", "rlcli validate config.yaml", "rlcli train config.yaml"
        say(Console(), "\n  ".join([f"Wrote {', '.join(files)}. Next:", *steps]))


def _questions() -> str:
    pairs = [(larger, smaller) for larger in range(3, 25) for smaller in range(1, larger)]
    random.Random(0).shuffle(pairs)
    return "".join(json.dumps({"question": f"What is {a} - {b}?", "answer": str(a - b)}) + "\n" for a, b in pairs)
