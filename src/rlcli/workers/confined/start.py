"""The sandbox's first code: `start.py PROGRAM MEMORY_BYTES FILE_BYTES CPU_SECONDS [FILE_DESCRIPTOR ...]`."""

import importlib
import os
import resource
import sys


def main() -> None:
    name, *numbers = sys.argv[1:]
    del sys.argv[1:]  # A solution may read its own command line.
    memory, file_size, seconds, *handles = map(int, numbers)

    # The limits are hard, so the code cannot raise them again.
    for kind, limit in {"AS": memory, "FSIZE": file_size, "CPU": seconds, "NPROC": 0, "CORE": 0}.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))

    parent, package = os.path.split(os.path.dirname(__file__))  # noqa: PTH120 (pathlib would slow every start)
    sys.path.insert(0, parent)
    program = importlib.import_module(f"{package}.{name}")
    sys.path.remove(parent)
    program.main(*handles)


if __name__ == "__main__":
    main()
