"""An object with state, for a worker to hold."""

import asyncio
import os
import signal
import time
from collections import defaultdict

finished = defaultdict(asyncio.Event)


class Game:
    def __init__(self, start):
        self.total = start

    def add(self, number):
        self.total += number
        return self.total

    async def wait_for_next(self, last):
        if self.total < last:
            await finished[self.total + 1].wait()
        finished[self.total].set()
        return self.total

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)

    def suspend_caller(self, pid_and_seconds):
        pid, seconds = pid_and_seconds
        os.kill(pid, signal.SIGSTOP)
        time.sleep(seconds)
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.2)
        return self.total

    def crash(self, status):
        os._exit(status)

    def run_own_loop(self, _):
        return asyncio.run(asyncio.sleep(0, self.total))
