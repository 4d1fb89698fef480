"""Replay a step's thousands of kernels with one launch, from a CUDA graph.

A graph repeats the recorded kernels on the recorded addresses, and runs no Python. It would go wrong without an error
if a weight moved, or if a step depended on anything but tensors. So:

- Graphs last for one wave. Meanwhile no weight changes, FSDP holds all of them, and autocast keeps its casts.
- All that a step reads is in tensors that stay in place, or is part of its key.
- A step that waits for the device, as some mixtures of experts and dynamic RoPE do, raises while it is recorded.
- A graph is recorded at one token and compared with the plain step at the next, before anything is drawn from it.
"""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol

import torch
from torch import Tensor

from rlcli.system import interrupts
from rlcli.system.errors import first_line

log = logging.getLogger(__name__)

Step = Callable[[], Tensor]
# Within this, a step gives its usual result and can be run again.
Rehearsal = Callable[[], AbstractContextManager[None]]

TOLERANCE = 0.02  # The kernels are the same, but a few add in any order, and bfloat16 then rounds differently.


class Recorder(Protocol):
    def warm_up(self, step: Step) -> Tensor:
        """Run the step, so that it sets up whatever it needs on first use."""

    def record(self, step: Step) -> Step:
        """Runs nothing. Each replay returns the same tensor, which the replay of another step may overwrite."""


class CudaRecorder:
    """Its graphs share one pool of memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, step: Step) -> Tensor:
        with _on_side_stream():
            return step()

    def record(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on using CUDA.
        capture = torch.cuda.graph(graph, self._pool, _side_stream(), capture_error_mode="thread_local")
        with interrupts.deferred(), _on_side_stream(), capture, _refusing_syncs():
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def _side_stream() -> torch.cuda.Stream:
    """The default stream cannot be recorded. There is one other for good, as cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


@contextmanager
def _on_side_stream() -> Iterator[None]:
    main, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    """Torch then raises before CUDA sees the sync. A capture that CUDA itself rejects cannot be ended cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Step
    is_checked: bool = False


class Graphs:
    """Without a recorder, or after one has failed, steps run as they are."""

    def __init__(self, make_recorder: Callable[[], Recorder] | None) -> None:
        self._make_recorder = make_recorder
        self._recorder: Recorder | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self.replays = 0
        self.failure: str | None = None

    @contextmanager
    def for_one_wave(self) -> Iterator[None]:
        self._recorder = self._make_recorder() if self._make_recorder and not self.failure else None
        try:
            yield
        finally:
            self._recorder, self._graphs = None, {}

    def run(
        self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor, rehearsal: Rehearsal = nullcontext
    ) -> Tensor:
        """`function(*inputs)`. Calls with one key must run the same kernels on the same tensors, but for the inputs."""
        if self._recorder is None:
            return function(*inputs)
        if key not in self._graphs:
            return self._run_and_record(self._recorder, key, function, inputs)
        graph = self._graphs[key]
        for kept, given in zip(graph.inputs, inputs, strict=True):
            kept.copy_(given)
        if not graph.is_checked:
            with rehearsal():
                graph.is_checked = _agree(graph.replay().clone(), function(*inputs))
            if not graph.is_checked:
                self._give_up("a replay differed from the plain step")
                return function(*inputs)
        self.replays += 1
        return graph.replay().clone()

    def _run_and_record(
        self, recorder: Recorder, key: Hashable, function: Callable[..., Tensor], inputs: tuple[Tensor, ...]
    ) -> Tensor:
        kept = [given.clone() for given in inputs]
        output = recorder.warm_up(partial(function, *kept))
        try:
            self._graphs[key] = _Graph(kept, recorder.record(partial(function, *kept)))
        except RuntimeError as error:
            self._give_up(first_line(error))
        return output

    def _give_up(self, reason: str) -> None:
        log.info(f"The built-in sampler runs without CUDA graphs, which is slower: {reason}.")
        self.failure, self._recorder, self._graphs = reason, None, {}
        torch.clear_autocast_cache()  # A cast that was only recorded holds no values.


def _agree(replayed: Tensor, plain: Tensor) -> bool:
    """NaN in both is the model's fault, which the sampler reports."""
    replayed, plain = (values.float().nan_to_num(0.0, 0.0, 0.0) for values in (replayed, plain))
    return bool((replayed - plain).norm() <= TOLERANCE * plain.norm())
