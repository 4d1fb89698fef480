"""Several servers as one sampler. A group, with all its turns, goes to one of them, which caches its prompt."""

from collections.abc import Sequence
from multiprocessing.pool import ThreadPool

from rlcli.sampling.homes import Homes
from rlcli.sampling.protocol import Request, Sample, Sampler, SamplerLost
from rlcli.types import Metrics, Rollout


class Fleet:
    def __init__(self, samplers: Sequence[Sampler], max_completion_length: int) -> None:
        self.metrics: Metrics = {}
        self.concurrently: Sample | None = self._side_by_side
        self._samplers = samplers
        self._homes = Homes(len(samplers), max_completion_length)

    def make_room(self) -> None:
        for sampler in self._samplers:
            sampler.make_room()

    def sync(self, version: int) -> None:
        for sampler in self._samplers:
            sampler.sync(version)
        self.metrics["sampler/probe_gap"] = max(sampler.metrics["sampler/probe_gap"] or 0 for sampler in self._samplers)

    def sample(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        try:
            return self._side_by_side(requests)
        except SamplerLost:
            pass
        for sampler in self._samplers:  # The one at fault explains itself.
            sampler.sample(requests[:1])
        return self._side_by_side(requests)

    def _side_by_side(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        homes = self._homes.assign(requests)

        def work(number: int) -> list[list[Rollout]]:
            ours = [request for request, home in zip(requests, homes, strict=True) if home == number]
            sample = self._samplers[number].concurrently
            assert sample
            return sample(ours) if ours else []

        with ThreadPool(len(self._samplers)) as threads:
            replies = [iter(groups) for groups in threads.map(work, range(len(self._samplers)))]
        return [next(replies[home]) for home in homes]
