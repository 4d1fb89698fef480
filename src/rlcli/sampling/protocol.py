"""What the rest of rlcli asks of a sampler. `generate` and `expect` run on the event loop, and the rest on the main
thread."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from rlcli.types import Completion, Metrics, ModelInput


@dataclass(frozen=True)
class Request:
    """For one completion."""

    prompt: ModelInput
    seed: int
    number: int = 0  # The requests of a group's first turn share a seed, and this gives each its own random draws.
    max_tokens: int | None = None  # For a later turn, what the earlier ones have left.
    group: int = 0  # A group's requests go to one replica, which has its prompt in the cache.
    shared_by: int = 1  # So many episodes make this request and end with it, so one reply may serve them all.


Generate = Callable[[Request], Awaitable[Completion]]


class Sampler(Protocol):
    runs_during_update: bool  # It has a copy of the weights, so the trainer may change its own meanwhile.

    def sync(self, version: int) -> None:
        """Take up the policy's current weights, which have had `version` steps of RL.

        A warm start counts up to 0.
        """

    async def generate(self, request: Request) -> Completion: ...

    def expect(self, episodes: int) -> None:
        """Told whenever the number of running episodes changes. Each has at most one request at a time."""

    def metrics(self) -> Metrics:
        """About the latest sync, and the completions since."""

    def make_room(self) -> None:
        """Give up the memory that it holds on the trainer's GPUs, until the next `sync`."""
