"""One run's lease of a server: what it is asked, and when it sleeps. It needs no model, so it can come first."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from rlcli.sampling.vllm.client import Completion, Lease, RequestRefused
from rlcli.sampling.vllm.facts import Needs, ServerFacts, inspect_server
from rlcli.sampling.vllm.installation import check_version
from rlcli.sampling.vllm.logprobs import by_token_id
from rlcli.sampling.vllm.server import Server
from rlcli.sampling.vllm.standalone.rlcli_checksums import Checksums, by_part
from rlcli.sampling.vllm.standalone.rlcli_gate import CHECKSUMS_ROUTE

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Link:
    """How this run stands to its server."""

    needs: Needs
    shared_folder: Path  # In `output_dir`. Weights pass through it only if the server sees nothing faster.
    probe: list[int]
    base_parameters: int
    has_own_gpus: bool  # NCCL cannot join two processes on one GPU.
    shares_gpus: bool
    base_differs: bool  # The trainer's base weights are not those in the model's files.
    sleeps: bool
    corrects: bool  # The loss uses the server's log-probs.
    versions_in_flight: int


class Connection:
    facts: ServerFacts
    lease: Lease

    def __init__(self, server: Server, link: Link) -> None:
        self.server = server
        self.link = link
        self.client = server.client
        self.is_open = False
        self.is_asleep = False
        self.target: dict[str, str] = {}  # Goes into every request. It is replaced whole, as other threads read it.

    def open(self) -> None:
        """Wait for the server, take the lease, and undo whatever a killed run left half done."""
        client = self.client
        self.server.wait_until_healthy()
        self.facts = inspect_server(client, self.link.needs)
        if not self.server.version:
            check_version(self.facts.version)
        self.lease = client.take_lease()
        if not self.lease.is_exclusive:
            log.warning("This server is not from `rlcli vllm-serve`, so rlcli cannot tell if another run is using it.")
        if self.facts.has_nccl and not self.lease.is_exclusive:
            with suppress(RequestRefused):  # There was no update to finish.
                client.post("/finish_weight_update", {})
        # /is_sleeping fails if only some replicas sleep, and it does no harm to wake one that is awake.
        self.is_asleep = self.facts.can_sleep and not self.server.is_ours
        self.wake()
        client.post("/resume")
        self.target = {"model": self.facts.model}
        self.is_open = True

    @property
    def sleeps(self) -> bool:
        return self.link.sleeps and self.facts.can_sleep

    @property
    def forgets_in_sleep(self) -> bool:
        """A server that gets all weights at every step need not save them. One that outlives us must."""
        return self.server.is_ours and not self.facts.max_lora_rank

    def sleep(self) -> None:
        if self.sleeps and not self.is_asleep:
            self.client.post("/sleep", level=2 if self.forgets_in_sleep else 1)
            self.is_asleep = True

    def wake_weights(self) -> None:
        """Without its cache, so that a reload has room."""
        if self.is_asleep:
            self.client.post("/wake_up", tags="weights")

    def wake(self) -> None:
        if self.is_asleep:
            self.client.post("/wake_up")
            self.is_asleep = False

    def checksums(self, adapter: str | None = None) -> list[Checksums]:
        """Of each replica's base weights, or of an adapter. The list is empty if any worker cannot tell."""
        try:
            replicas = self.client.get(CHECKSUMS_ROUTE, adapter=adapter or "")
        except RequestRefused:
            return []
        if any(worker is None for workers in replicas for worker in workers):
            return []
        # Tensor-parallel workers hold either different shards of a tensor, or equal copies, which count once.
        return [
            by_part({(name, int(value)) for worker in workers for name, value in worker.items()})
            for workers in replicas
        ]

    def logprobs(
        self, prompt: Sequence[int], completion: Sequence[int], replica: int = 0, adapter: str | None = None
    ) -> list[float]:
        """The server's log-probs of given tokens, which no sampling setting affects."""
        tokens = [*prompt, *completion]

        def read(reply: Any) -> list[float]:
            scored = list(zip(tokens, reply["choices"][0]["prompt_logprobs"], strict=True))
            return [entry[str(token)]["logprob"] for token, entry in scored[len(prompt) :]]

        body = {"prompt": tokens, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        return self.complete([Completion(body | _uncached(adapter), replica)], read)[0]

    def likeliest_next(
        self, prompts: Sequence[list[int]], count: int, replica: int = 0, adapter: str | None = None
    ) -> list[dict[int, float]]:
        """For each prompt, some next tokens with their log-probs."""
        body = {"max_tokens": 1, "temperature": 1, "seed": 0, "logprobs": count, "return_tokens_as_token_ids": True}
        completions = [Completion(body | _uncached(adapter) | {"prompt": prompt}, replica) for prompt in prompts]
        return self.complete(completions, lambda reply: by_token_id(reply["choices"][0]["logprobs"]["top_logprobs"][0]))

    def complete(self, completions: Sequence[Completion], read: Callable[[Any], T]) -> list[T]:
        target, has_replicas = self.target, self.facts.replicas > 1
        addressed = [Completion(target | one.body, one.replica if has_replicas else None) for one in completions]
        return self.client.complete(addressed, read)


def _uncached(adapter: str | None) -> dict[str, Any]:
    """A probe must be computed by the weights, and not be read from a cache."""
    return {"cache_salt": uuid4().hex} | ({"model": adapter} if adapter else {})
