"""Run a solution as a script, which reads standard input and prints its answer."""

import sys
from types import ModuleType


def main(code_handle: int) -> None:
    with open(code_handle) as file:
        code = file.read()
    # Unbuffered printing would time out a solution that prints many lines.
    sys.stdout = open(sys.stdout.fileno(), "w", closefd=False)  # noqa: SIM115 (Python flushes it at exit)
    module = sys.modules["__main__"] = ModuleType("__main__")
    exec(compile(code, "<solution>", "exec"), vars(module))
