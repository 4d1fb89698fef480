"""A private folder through which the launcher and its workers talk."""

import os
import pickle
import sys
import time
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


def ended_without_a_word(rank: int) -> WorkerLost:
    return WorkerLost(f"Process {rank} was killed or crashed. If it was killed, memory may have run out.")


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    @property
    def worker_command(self) -> list[str]:
        return [sys.executable, "-uP", "-m", "rlcli.launch.worker", str(self.folder)]

    def put_config(self, config: Config) -> None:
        self._put("config", config)

    def config(self) -> Config:
        [config] = self._get("config")
        assert isinstance(config, Config)
        return config

    def put_server(self, record: ServerRecord) -> None:
        """Makes the worker a vLLM server, not a trainer."""
        self._put("server", record)

    def server(self) -> ServerRecord | None:
        return next(iter(self._get("server")), None)

    def put_start(self, rank: int) -> None:
        self._put(f"start-{rank}", (rank, os.getpid()))

    def pids(self) -> dict[int, int]:
        return dict(self._get("start-*"))

    def put_ending(self, rank: int, error: BaseException | None) -> None:
        self._put(f"ending-{rank}", Ending(rank, error, time.time()))

    def endings(self) -> list[Ending]:
        """Earliest first. When one process fails, the others' errors are only its echo."""
        return sorted(self._get("ending-*"), key=lambda ending: ending.time)

    def _put(self, name: str, value: object) -> None:
        draft = self.folder / f".{name}"
        draft.write_bytes(pickle.dumps(value))
        draft.rename(self.folder / name)

    def _get(self, pattern: str) -> list[Any]:
        return [pickle.loads(path.read_bytes()) for path in self.folder.glob(pattern)]
