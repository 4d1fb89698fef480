"""Run the code on standard input for the Python tool, and print an error as the model should read it."""

import sys
import traceback


def main() -> None:
    try:
        exec(compile(sys.stdin.read(), "<code>", "exec"), {"__name__": "__main__"})
    except Exception as error:
        print(traceback.format_exception_only(error)[-1], end="")
