"""The built-in sampler's queue.

Rounding depends on which requests share a batch, and a resumed run must repeat every bit. So requests wait until
every running episode has made one, and are then served together, in an order that no timing can change.
"""

import asyncio
from functools import partial

from rlcli.sampling.builtin.batch import BatchSampler
from rlcli.sampling.protocol import Request
from rlcli.system.event_loop import EventLoop
from rlcli.types import Completion, Metrics

Waiting = tuple[Request, asyncio.Future[Completion]]


class BuiltinSampler:
    runs_during_update = False

    def __init__(self, batches: BatchSampler, loop: EventLoop) -> None:
        self._batches = batches
        self._loop = loop
        self._version = 0
        self._episodes = 0
        self._queue: list[Waiting] = []

    def sync(self, version: int) -> None:
        self._version = version

    async def generate(self, request: Request) -> Completion:
        completion: asyncio.Future[Completion] = asyncio.Future()
        self._queue.append((request, completion))
        self._serve_if_all_wait()
        return await completion

    def expect(self, episodes: int) -> None:
        self._episodes = episodes
        self._serve_if_all_wait()

    def metrics(self) -> Metrics:
        return {}

    def make_room(self) -> None:
        """It holds no memory between batches."""

    def _serve_if_all_wait(self) -> None:
        if self._queue and len(self._queue) >= self._episodes:
            queue, self._queue = self._queue, []
            self._serving = asyncio.create_task(self._serve(queue))

    async def _serve(self, queue: list[Waiting]) -> None:
        queue.sort(key=lambda waiting: (waiting[0].group, waiting[0].seed, waiting[0].number))
        requests = [request for request, _ in queue]
        completions = await self._loop.on_main_thread(partial(self._batches.sample, requests, self._version))
        for (_, future), completion in zip(queue, completions, strict=True):
            if not future.cancelled():
                future.set_result(completion)
