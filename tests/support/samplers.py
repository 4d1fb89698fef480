"""Samplers to inject through `open_trainer`'s `wrap_sampler`."""

import asyncio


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


def start_generating(trainer, requests):
    """A future for the completions, from the trainer's vLLM."""

    async def generate():
        return await asyncio.gather(*map(trainer.sampler.generate, requests))

    return trainer.sampler.servers[0].connection.client.loop.submit(generate())
