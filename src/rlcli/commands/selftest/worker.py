"""Run one check. Any error but an expected one ends the process with its traceback, which the result then shows."""

import faulthandler
import json
import pkgutil
import sys
from pathlib import Path

from rlcli.commands.selftest.checks import VERDICT_FILE
from rlcli.commands.selftest.project import CheckFailed, Project
from rlcli.system.errors import RunError, UserError


def main(function: str, folder: str, vllm: str) -> None:
    faulthandler.enable()
    check = pkgutil.resolve_name(function)
    try:
        verdict = True, check(Project(Path(folder), vllm or None))
    except (CheckFailed, RunError, UserError) as error:
        verdict = False, "\n".join(map(str, error.args))
    Path(folder, VERDICT_FILE).write_text(json.dumps(verdict))


if __name__ == "__main__":
    main(*sys.argv[1:])
