"""Run one of the programs in `confined/` in a new interpreter with limits, inside bubblewrap."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from rlcli.system.errors import UserError
from rlcli.system.scratch import scratch_folder

FILE_BYTES = 2**23  # Of each file that the code writes, and of its output.
SCRATCH_BYTES = 2**26
WAITS_PER_TIMEOUT = 20
SYSTEM_PATHS = ("/usr", "/lib", "/lib64", "/bin", "/etc/ld.so.cache")
WORKING_FOLDER = "/tmp/python-tool"  # Not /tmp itself, in which Python's environment may show.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
PROGRAMS = Path(__file__).resolve().with_name("confined")

Stream = IO[bytes] | int


def open_sandbox(user: str, timeout: float, memory_mb: int, is_confined: bool) -> "Sandbox":
    """A sandbox that has been seen to work. `user` is who needs it, for messages."""
    if timeout <= 0 or memory_mb <= 0:
        raise UserError("`timeout` and `memory_mb` must be above 0.")
    sandbox = Sandbox(timeout, memory_mb, _find_bubblewrap(user) if is_confined else None)
    if (said := sandbox.run("print(6 * 7)")) != "42":
        raise UserError(
            f"{user} does not work here: {said:.300}\nBubblewrap needs user namespaces, which a container may "
            "forbid. If the whole machine is disposable, set `kwargs: {sandbox: false}`."
        )
    return sandbox


@contextmanager
def file_with(text: str) -> Iterator[IO[bytes]]:
    """A file without a name, which only a process that is handed it can read."""
    with TemporaryFile() as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        yield file


def _find_bubblewrap(user: str) -> str:
    if found := shutil.which("bwrap"):
        return found
    raise UserError(
        f"{user} runs model-written code, and needs bubblewrap to confine it. Install it (`apt install "
        "bubblewrap`), or if the whole machine is disposable, set `kwargs: {sandbox: false}`."
    )


@cache
def _has_sizes(bubblewrap: str) -> bool:
    """From version 0.7."""
    return b"--size" in subprocess.run([bubblewrap, "--help"], capture_output=True).stdout


@dataclass(frozen=True)
class Sandbox:
    timeout: float
    memory_mb: int
    bubblewrap: str | None

    def run(self, code: str) -> str:
        """What the code prints, and why it stopped if it did not finish."""
        ending = ""
        with file_with(str(code)) as program, TemporaryFile() as output:
            with self.started("snippet", stdin=program, stdout=output, stderr=output) as process:
                if self.status_of(process) is None:
                    ending = f"\nStopped after {self.timeout:g} seconds."
            output.seek(0)
            printed = output.read(FILE_BYTES)
        if len(printed) == FILE_BYTES:
            ending += "\nStopped for printing too much."
        return (printed.decode(errors="replace") + ending).strip() or "The code printed nothing."

    @contextmanager
    def started(
        self,
        program: str,
        handles: Sequence[int] = (),
        stdin: Stream = subprocess.DEVNULL,
        stdout: Stream = subprocess.DEVNULL,
        stderr: Stream = subprocess.DEVNULL,
    ) -> Iterator[subprocess.Popen[bytes]]:
        """The program's `main` gets the file descriptors in `handles`. Leaving the block kills what still runs."""
        limits = self.memory_mb * 2**20, FILE_BYTES, int(self.timeout) + 2
        python = [sys.executable, "-IBuXutf8", str(PROGRAMS / "start.py"), program, *map(str, [*limits, *handles])]
        with (
            scratch_folder() as scratch,
            subprocess.Popen(
                [*self._confinement(scratch), *python],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=handles,
                cwd=scratch,
                env=ENVIRONMENT,
                start_new_session=True,
            ) as process,
        ):
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def status_of(self, process: subprocess.Popen[bytes]) -> int | None:
        """None after the timeout. It is many short waits, so that a suspension of the whole job uses up only one."""
        for _ in range(WAITS_PER_TIMEOUT):
            with suppress(subprocess.TimeoutExpired):
                return process.wait(self.timeout / WAITS_PER_TIMEOUT)
        return None

    def _confinement(self, scratch: Path) -> list[str]:
        """No network, no other process, and no files but the system's, Python's, the programs and an empty folder."""
        if not self.bubblewrap:
            return []
        readable = dict.fromkeys([*SYSTEM_PATHS, sys.base_prefix, sys.prefix, str(PROGRAMS)])
        return [
            *(self.bubblewrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
            *(["--size", str(SCRATCH_BYTES), "--tmpfs"] if _has_sizes(self.bubblewrap) else ["--bind", str(scratch)]),
            *("/tmp", "--dir", WORKING_FOLDER, "--chdir", WORKING_FOLDER),
            *(word for path in readable for word in ("--ro-bind-try", path, path)),
            *("--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
        ]
