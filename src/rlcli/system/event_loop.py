"""The asyncio loop on which episodes, rewards and requests to vLLM run side by side.

It has a thread of its own, so that it goes on while the main thread updates the weights. Some work can be done only
on the main thread: whatever uses the model, as all processes must take part in that, and users' code that needs
signals. A coroutine hands such work over with `on_main_thread`, and the main thread does it while it is in `wait_for`.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

LASTING = "lasting"  # The name of a task that `cancel_all` spares, because the others need it to clean up.
CLOSING_SECONDS = 30
TICK_SECONDS, LONGEST_TICK_SECONDS = 0.1, 0.25


class _LoopThatSkipsSuspension(asyncio.SelectorEventLoop):
    """Its clock stands still while the job is suspended, so that time counts towards no timeout on this loop.

    The clock is wound up at each tick, and runs on only a little beyond the time at which the next is due.
    """

    def __init__(self) -> None:
        self._last_tick = time.monotonic(), 0.0  # By the system's clock and by ours, in one value for other threads.
        super().__init__()
        self.call_soon(self._tick)

    def time(self) -> float:
        system, ours = self._last_tick
        return ours + min(time.monotonic() - system, LONGEST_TICK_SECONDS)

    def _tick(self) -> None:
        ours = self.time()
        self._last_tick = time.monotonic(), ours
        self.call_later(TICK_SECONDS, self._tick)


class EventLoop:
    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=_LoopThatSkipsSuspension)
        self._loop = self._runner.get_loop()
        self._main_thread_jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_until_closed, daemon=True)
        self._thread.start()

    def time(self) -> float:
        """Seconds for which this process has been running and not suspended. Deadlines go by this."""
        return self._loop.time()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Block until the coroutine is done. It must not need the main thread."""
        future = self.submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()

    def wait_for(self, work: Future[T] | Coroutine[Any, Any, T]) -> T:
        """Do the main thread's jobs until the work is done."""
        future = work if isinstance(work, Future) else self.submit(work)
        future.add_done_callback(lambda _: self._main_thread_jobs.put(lambda: None))  # This job only ends the wait.
        while not future.done():
            job = self._main_thread_jobs.get()
            job()
        return future.result()

    async def on_main_thread(self, function: Callable[[], T]) -> T:
        """If the function raises, the exception comes out of `wait_for`, where it ends the run."""
        result: Future[T] = Future()

        def job() -> None:
            if result.set_running_or_notify_cancel():
                result.set_result(function())

        self._main_thread_jobs.put(job)
        return await asyncio.wrap_future(result)

    def cancel_all(self) -> None:
        """End every coroutine. This comes before servers and workers stop, which they would take for a failure."""
        self.run(_cancel_other_tasks())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(CLOSING_SECONDS)

    def _run_until_closed(self) -> None:
        with self._runner:
            self._loop.run_forever()


async def _cancel_other_tasks() -> None:
    others = {task for task in asyncio.all_tasks() if task.get_name() != LASTING} - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
