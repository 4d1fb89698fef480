"""What the rest of rlcli asks of a sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from rlcli.system.errors import RunError
from rlcli.types import Metrics, Rollout


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    count: int
    seed: int  # With a sample's number, this alone decides its random draws.
    max_tokens: int | None = None  # If fewer than a whole completion's are left.
    continues: int | None = None  # For a later turn, the seed of the first.


Sample = Callable[[Sequence[Request]], list[list[Rollout]]]


class SamplerLost(RunError):
    """Sampling on another thread failed. `sample` can mend that, or explain it."""


class Sampler(Protocol):
    metrics: Metrics  # About the latest sync and sample.
    concurrently: Sample | None  # A `sample` for other threads, if it can work while the weights are trained.

    def sync(self, version: int) -> None:
        """Take up the policy's current weights, which have been trained for `version` steps."""

    def sample(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        """`count` completions for each request, in order."""

    def make_room(self) -> None:
        """Give up the memory that it holds on the trainer's GPUs, until the next `sync` or `sample`."""
