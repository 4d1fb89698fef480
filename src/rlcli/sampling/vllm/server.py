"""A server's life: one that we start, restart and stop, or one that we only visit."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.client import RequestRefused, ServerDown, VllmClient
from rlcli.sampling.vllm.command import ServeCommand
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system.errors import RunError, ServerLost
from rlcli.system.event_loop import EventLoop
from rlcli.system.watchdog import WatchedProcess

log = logging.getLogger(__name__)

MAX_RESTARTS = 3
MAX_TIMEOUTS_WHILE_BUSY = 10  # A large model loads for long, but shows signs of life.
LOG_TAIL_LINES = 25


class Server:
    """Someone else's server. We wait for it and use it, and never stop it."""

    version: str | None = None  # If it is known before the server answers.
    is_ours = False

    def __init__(self, record: ServerRecord, timeout: float, loop: EventLoop) -> None:
        self.record = record
        self.client = VllmClient(record, timeout, loop)
        self._timeout = timeout

    def wait_until_healthy(self) -> None:
        started = last_sign_of_life = self.client.loop.time()
        progress = None
        while not self.client.is_healthy():
            if ending := self.ending():
                raise self.failure(f"vLLM {ending} before it was ready")
            now = self.client.loop.time()
            before, progress = progress, self._progress()
            if progress != before:
                last_sign_of_life = now
            if now > min(last_sign_of_life + self._timeout, started + MAX_TIMEOUTS_WHILE_BUSY * self._timeout):
                raise self.failure(
                    f"vLLM at {self.client.url} was not ready after {now - started:.0f} s. "
                    "Check that it runs there, or raise `trl.vllm_server_timeout`"
                )
            time.sleep(0.25)

    def _progress(self) -> object:
        """Something that changes for as long as the server is busy starting."""
        if not self.record.log:
            return None
        with suppress(OSError):
            return Path(self.record.log).stat().st_size
        return 0

    def ending(self) -> str | None:
        """How the server ended, if we know that it has."""
        was_registered = bool(self.record.model)
        is_registered = any(other.port == self.record.port for other in registry.records())
        return "exited" if was_registered and not is_registered else None

    def give_up(self, error: ServerDown) -> None:
        """End a server that has failed, so that its memory is free. Raises if it is not ours to end."""
        raise ServerLost(str(self.failure(str(error))))

    def recover(self, error: ServerDown) -> None:
        self.give_up(error)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """For work that is not worth a restart."""
        try:
            yield
        except (ServerDown, RequestRefused) as error:
            raise self.failure(str(error)) from None

    def failure(self, cause: str) -> RunError:
        if not self.record.log:
            return RunError(f"{cause}.")
        lines = self._log_text().splitlines()
        # vLLM's front end ends on a long traceback that only says "see root cause above".
        causes = [line for line in lines[:-LOG_TAIL_LINES] if re.search(r"\bERROR\b.* \w+(Error|Exception): ", line)]
        shown = lines[-LOG_TAIL_LINES:]
        if causes:
            shown = [causes[0], "...", *shown]
        return RunError("\n".join([f"{cause}. The end of {self.record.log}:", *(line[:400] for line in shown)]))

    def _log_text(self) -> str:
        with suppress(OSError), Path(self.record.log or "").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 64 * 1024))
            return file.read().decode(errors="replace")
        return ""

    def close(self) -> None:
        self.client.close()


class OwnServer(Server):
    is_ours = True

    def __init__(self, command: ServeCommand, version: str | None, loop: EventLoop) -> None:
        super().__init__(command.record, command.spec.timeout, loop)
        self.version = version
        self._command = command
        self._restarts = 0
        self._process = self._start()

    def _start(self) -> WatchedProcess:
        assert self.record.log
        with Path(self.record.log).open("ab") as output:
            return WatchedProcess(self._command.arguments, self._command.environment, output)

    def wait_until_healthy(self) -> None:
        try:
            super().wait_until_healthy()
        except RunError:
            if not self.restart_without_lora():
                raise
            super().wait_until_healthy()

    def restart_without_lora(self) -> bool:
        """Try again if the server would not start because it has no LoRA for this model."""
        if not self._command.allows_lora or "does not support LoRA" not in self._log_text():
            return False
        log.info("vLLM has no LoRA support for this model, so it restarts without.")
        self._command = replace(self._command, allows_lora=False)
        self.restart()
        return True

    def restart(self) -> None:
        self._process.stop()
        self._process = self._start()

    def _progress(self) -> object:
        """Compiling kernels takes minutes, and writes nothing to the log."""
        return super()._progress(), int(self._process.cpu_seconds)

    @property
    def exit_code(self) -> int | None:
        return self._process.exit_code

    def ending(self) -> str | None:
        code = self.exit_code
        return None if code is None else f"exited with status {code}"

    def give_up(self, error: ServerDown) -> None:
        self._process.stop()

    def recover(self, error: ServerDown) -> None:
        self.give_up(error)
        if self._restarts == MAX_RESTARTS:
            raise self.failure(f"{error}, after {MAX_RESTARTS} restarts")
        self._restarts += 1
        log.warning(f"{error}. Restarting it ({self._restarts} of {MAX_RESTARTS}). See {self.record.log}.")
        self._process = self._start()

    def close(self) -> None:
        super().close()
        self._process.stop()
