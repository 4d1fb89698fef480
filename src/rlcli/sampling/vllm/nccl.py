"""Send weights from GPU to GPU with vLLM's own transfer engine, which must be importable here.

A broadcast has no timeout, and waits for ever if the server fails. So the engine runs on a thread of its own, while
this one watches the requests that the engine makes, and the clock.
"""

import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rlcli.sampling.vllm.client import RequestRefused, ServerDown, VllmClient
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.sampling.vllm.transfer import SLOWEST_BYTES_PER_SECOND, Weights
from rlcli.system import interrupts, network
from rlcli.system.errors import RunError

NCCL_BUFFER = 2**28  # Weights go to the server through two of these.
POLL_SECONDS = 0.1
RELEASE_SECONDS = 60


class NcclTransfer:
    def __init__(self, client: VllmClient, record: ServerRecord, size: int) -> None:
        self._client = client
        self._record = record
        self._extra_seconds = size / SLOWEST_BYTES_PER_SECOND
        self._routes = _Routes(client, self._extra_seconds)
        self._engine: Any = None
        # ModuleSource asks a module for nothing else, and is the one source that every supported version has.
        self._module = SimpleNamespace(named_parameters=None)

    def send(self, weights: Weights) -> None:
        self._module.named_parameters = feed = _Feed(weights)
        outcome: Future[None] = Future()
        device = torch.cuda.current_device() if torch.cuda.is_available() else None
        with interrupts.deferred():  # The other processes are gathering weights with that thread.
            threading.Thread(target=self._run_engine, args=(outcome, device), daemon=True).start()
            try:
                self._watch(outcome)
            except Exception:
                self._leave_group()
                raise
            finally:
                feed.close()

    def _run_engine(self, outcome: Future[None], device: int | None) -> None:
        try:
            if device is not None:
                torch.cuda.set_device(device)
            self._engine = self._engine or self._join_server()
            self._engine.send_weights()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    def _watch(self, outcome: Future[None]) -> None:
        seconds = self._client.timeout + self._extra_seconds
        deadline = self._client.loop.time() + seconds
        while not wait([outcome], POLL_SECONDS).done and not self._routes.failure:
            if self._client.loop.time() > deadline:
                raise ServerDown(f"vLLM at {self._client.url} did not take its weights within {seconds:.0f} s")
        if self._routes.failure:
            raise self._routes.failure
        error = outcome.exception()
        if isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
            raise ServerDown(f"The NCCL transfer to vLLM at {self._client.url} failed ({error})")
        outcome.result()

    def _join_server(self) -> Any:
        from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        self._release_servers_end()  # Of the group of a run that was killed.
        group = NCCLTrainerInitInfo(
            master_address=network.address_seen_by(network.reachable(self._record.host), self._record.port),
            master_port=network.free_port(),
            world_size=self._client.get("/get_world_size")["world_size"] + 1,
            rank=0,
            packed_buffer_size_bytes=NCCL_BUFFER,
        )
        source = ModuleSource(self._module)
        if callable(getattr(ModuleSource, "metadata", None)):  # Or 0.32 gathers the model twice for every sync.
            source.metadata = cache(source.metadata)
        return WeightTransferTrainerFactory.trainer_init(group, client=self._routes, source=source)

    def _leave_group(self) -> None:
        """This aborts a broadcast that is still waiting."""
        if self._engine is not None:
            engine, self._engine = self._engine, None
            engine.shutdown()

    def _release_servers_end(self) -> None:
        """A server that lives on would keep the group's buffers for ever."""
        with suppress(RequestRefused):
            self._client.post("/shutdown_weight_transfer_engine")

    def close(self) -> None:
        if self._engine is not None:
            self._leave_group()
            self._release_servers_end()


class _Feed:
    """The weights, for a thread that may be abandoned. Closing them lets the other processes finish their gathers."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._passes: list[Generator[tuple[str, Tensor], None, None]] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def __call__(self) -> Iterator[tuple[str, Tensor]]:
        self._passes.append(tensors := self._weights())
        while True:
            with self._lock:
                item = None if self._is_closed else _next_in_stream_order(tensors)
            if item is None:
                return
            yield item

    def close(self) -> None:
        self._is_closed = True
        if not self._lock.acquire(timeout=RELEASE_SECONDS):
            raise RunError("The GPU is stuck in a weight transfer to vLLM. Resume from the last checkpoint.")
        try:
            for tensors in self._passes:
                tensors.close()
        finally:
            self._lock.release()


def _next_in_stream_order(tensors: Iterator[tuple[str, Tensor]]) -> tuple[str, Tensor] | None:
    """The engine reads on two CUDA streams of its own, which wait neither for each other nor for the optimiser.

    So a tensor is made on the trainer's stream. The reader waits for it, and keeps its memory from being reused.
    """
    if not torch.cuda.is_available():
        return next(tensors, None)
    reader, trainer = torch.cuda.current_stream(), torch.cuda.default_stream()
    with torch.cuda.stream(trainer):
        item = next(tensors, None)
    if item:
        reader.wait_stream(trainer)
        item[1].record_stream(reader)
    return item


class _Routes:
    """The engine's HTTP client. vLLM's own cannot send our token."""

    def __init__(self, client: VllmClient, extra_seconds: float) -> None:
        self.failure: Exception | None = None  # The engine looks at its requests only once the broadcast is over.
        self._client = client
        self._extra_seconds = extra_seconds

    def _post(self, route: str, body: Any = None) -> None:
        try:
            self._client.post(route, body, self._extra_seconds)
        except Exception as error:
            self.failure = error
            raise

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("/init_weight_transfer_engine", {"init_info": init_info})

    def shutdown_weight_transfer_engine(self) -> None:
        self._post("/shutdown_weight_transfer_engine")

    def start_weight_update(self) -> None:
        self._post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("/update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._post("/finish_weight_update", {"weight_version": weight_version})
