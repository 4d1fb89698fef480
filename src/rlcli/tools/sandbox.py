"""The built-in Python tool: model-written code in a subprocess with limits, inside bubblewrap."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile

from rlcli.system.errors import UserError
from rlcli.system.scratch import scratch_folder

FILE_BYTES = 2**23  # Of each file that the code writes, and of its output.
SCRATCH_BYTES = 2**26
WAITS_PER_TIMEOUT = 20
SYSTEM_PATHS = ("/usr", "/lib", "/lib64", "/bin", "/etc/ld.so.cache")
WORKING_FOLDER = "/tmp/python-tool"  # Not /tmp itself, in which Python's environment may show.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

# Runs in the new interpreter. The limits are hard, so the code cannot raise them again.
BOOTSTRAP = """
import resource, sys, traceback
for name, limit in zip(("AS", "FSIZE", "CPU", "NPROC", "CORE"), [*map(int, sys.argv[1:]), 0, 0]):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
try:
    exec(compile(sys.stdin.read(), "<code>", "exec"), {"__name__": "__main__"})
except Exception as error:
    print(traceback.format_exception_only(error)[-1], end="")
"""


def python(timeout: float = 10, memory_mb: int = 1024, sandbox: bool = True) -> Callable[[str], str]:
    """Make the tool. With `sandbox: false`, the code can read your files and reach the network."""
    runner = _Runner(timeout, memory_mb, _find_bubblewrap() if sandbox else None)
    if (said := runner.run("print(6 * 7)")) != "42":
        raise UserError(
            f"the Python tool does not work here: {said:.300}\nBubblewrap needs user namespaces, which a container may "
            "forbid. If the whole machine is disposable, set `kwargs: {sandbox: false}`."
        )

    def python(code: str) -> str:
        """Run Python code and return what it prints. Nothing is kept between calls.

        Args:
            code: The program.
        """
        return runner.run(code)

    return python


def _find_bubblewrap() -> str:
    if found := shutil.which("bwrap"):
        return found
    raise UserError(
        "the Python tool runs model-written code, and needs bubblewrap to confine it. Install it (`apt install "
        "bubblewrap`), or if the whole machine is disposable, set `kwargs: {sandbox: false}`."
    )


@cache
def _has_sizes(bubblewrap: str) -> bool:
    """From version 0.7."""
    return b"--size" in subprocess.run([bubblewrap, "--help"], capture_output=True).stdout


@dataclass(frozen=True)
class _Runner:
    timeout: float
    memory_mb: int
    bubblewrap: str | None

    def run(self, code: str) -> str:
        with scratch_folder() as scratch, TemporaryFile() as program, TemporaryFile() as output:
            program.write(str(code).encode(errors="replace"))
            program.seek(0)
            limits = self.memory_mb * 2**20, FILE_BYTES, int(self.timeout) + 2
            command = [*self._confinement(scratch), sys.executable, "-IBuXutf8", "-c", BOOTSTRAP, *map(str, limits)]
            ending = ""
            with subprocess.Popen(
                command,
                stdin=program,
                stdout=output,
                stderr=output,
                cwd=scratch,
                env=ENVIRONMENT,
                start_new_session=True,
            ) as process:
                try:
                    if not self._ends_in_time(process):
                        ending = f"\nStopped after {self.timeout:g} seconds."
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            printed = output.read(FILE_BYTES)
        ending += "\nStopped for printing too much." if len(printed) == FILE_BYTES else ""
        return (printed.decode(errors="replace") + ending).strip() or "The code printed nothing."

    def _ends_in_time(self, process: subprocess.Popen[bytes]) -> bool:
        """In many short waits, so that a suspension of the whole job uses up only one of them."""
        for _ in range(WAITS_PER_TIMEOUT):
            with suppress(subprocess.TimeoutExpired):
                process.wait(self.timeout / WAITS_PER_TIMEOUT)
                return True
        return False

    def _confinement(self, scratch: Path) -> list[str]:
        """No network, no other process, and no files but the system's, Python's and an empty folder."""
        if not self.bubblewrap:
            return []
        readable = dict.fromkeys([*SYSTEM_PATHS, sys.base_prefix, sys.prefix])
        return [
            *(self.bubblewrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
            *(["--size", str(SCRATCH_BYTES), "--tmpfs"] if _has_sizes(self.bubblewrap) else ["--bind", str(scratch)]),
            *("/tmp", "--dir", WORKING_FOLDER, "--chdir", WORKING_FOLDER),
            *(word for path in readable for word in ("--ro-bind-try", path, path)),
            *("--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
        ]
