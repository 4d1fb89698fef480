"""The built-in sampler on several processes, each of which takes some of the prompts."""

from collections.abc import Sequence

from rlcli.config.sections import FsdpConfig
from rlcli.models.policy import Policy
from rlcli.parallel.sharding import gathered
from rlcli.sampling.protocol import Request, Sample, Sampler
from rlcli.system import interrupts
from rlcli.system.errors import RunError
from rlcli.types import Rollout


class SpreadSampler:
    def __init__(self, sampler: Sampler, policy: Policy, settings: FsdpConfig) -> None:
        self.metrics = sampler.metrics
        self.concurrently: Sample | None = None
        self._sampler = sampler
        self._policy = policy
        self._settings = settings

    def sync(self, version: int) -> None:
        self._sampler.sync(version)

    def make_room(self) -> None:
        self._sampler.make_room()

    def sample(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        world = self._policy.world
        ours: list[list[Rollout]] | BaseException
        # Processes finish after different numbers of tokens, so none may wait for another's shards.
        with gathered(self._policy, self._settings):
            try:
                with interrupts.allowed():
                    ours = self._sampler.sample(requests[world.rank :: world.size])
            except (interrupts.Interrupted, RunError) as stop:
                ours = stop
        groups: list[list[Rollout]] = [[] for _ in requests]
        for rank, theirs in enumerate(world.gather(ours)):
            if not isinstance(theirs, BaseException):
                groups[rank :: world.size] = theirs
            elif world.is_leader:  # It saves, and then stops the others.
                raise theirs
        return groups
