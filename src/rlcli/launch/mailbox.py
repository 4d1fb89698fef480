"""A private folder through which the launcher and its workers talk."""

import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlcli.config.schema import Config
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system.errors import WorkerLost


@dataclass(frozen=True)
class Ending:
    rank: int
    error: BaseException | None
    time: float


def crash_error(rank: int) -> WorkerLost:
    return WorkerLost(f"Process {rank} was killed or crashed. If it was killed, memory may have run out.")


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    @property
    def worker_command(self) -> list[str]:
        return [sys.executable, "-uP", "-m", "rlcli.launch.worker", str(self.folder)]

    def put_job(self, config: Config, server: ServerRecord | None = None) -> None:
        """With a `server`, the worker is that vLLM server and not a trainer."""
        self._put("job", (config, server))

    def job(self) -> tuple[Config, ServerRecord | None]:
        [(config, server)] = self._get("job")
        return config, server

    def remove_job(self) -> None:
        """For when every worker has started, and so has read it. The config may hold keys."""
        (self.folder / "job").unlink(missing_ok=True)

    def put_start(self, rank: int) -> None:
        self._put(f"start-{rank}", (rank, os.getpid()))

    def pids(self) -> dict[int, int]:
        return dict(self._get("start-*"))

    def terminate_workers(self) -> bool:
        """Send SIGTERM to the workers that have started, and say whether any was still there."""
        was_sent = False
        for pid in self.pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
                was_sent = True
        return was_sent

    def put_step(self, row: dict[str, Any]) -> None:
        self._put(f"step-{time.monotonic_ns():020}", row)

    def take_steps(self) -> list[dict[str, Any]]:
        """The rows of metrics that the leader has put since the last call, in order."""
        rows = []
        for path in sorted(self.folder.glob("step-*")):
            rows.append(pickle.loads(path.read_bytes()))
            path.unlink()
        return rows

    def put_ending(self, rank: int, error: BaseException | None) -> None:
        self._put(f"ending-{rank}", Ending(rank, error, time.time()))

    def endings(self) -> list[Ending]:
        """Earliest first. When one process fails, the others' errors are only its consequences."""
        return sorted(self._get("ending-*"), key=lambda ending: ending.time)

    def _put(self, name: str, value: object) -> None:
        draft = self.folder / f".{name}"
        draft.write_bytes(pickle.dumps(value))
        draft.rename(self.folder / name)

    def _get(self, pattern: str) -> list[Any]:
        return [pickle.loads(path.read_bytes()) for path in self.folder.glob(pattern)]
