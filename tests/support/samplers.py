"""Samplers to inject through `open_trainer`'s `wrap_sampler`."""

import asyncio

from rlcli.types import Completion
from tests.support.tiny import EOS


class Wrapped:
    """Passes everything on to the run's own sampler."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __getattr__(self, name):
        return getattr(self.sampler, name)


class Watched(Wrapped):
    """Calls `watch` with each request first."""

    def __init__(self, sampler, watch):
        super().__init__(sampler)
        self._watch = watch

    async def generate(self, request):
        self._watch(request)
        return await self.sampler.generate(request)


class Remote(Wrapped):
    """Answers each request on its own, as a server does, once `wait` has returned for it."""

    runs_during_update = True

    def __init__(self, sampler, wait):
        super().__init__(sampler)
        self._wait = wait

    async def generate(self, request):
        await self._wait(request)
        return Completion([2 + request.number, EOS], None, "stop")


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


def start_generating(trainer, requests):
    """A future for the completions, from the trainer's vLLM."""

    async def generate():
        return await asyncio.gather(*map(trainer.sampler.generate, requests))

    return trainer.sampler.servers[0].connection.client.loop.submit(generate())
