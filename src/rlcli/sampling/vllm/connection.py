"""One run's lease of a server: what it is asked, and when it sleeps. It needs no model, so it can come first."""

import json
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from rlcli.data.processor import Processor
from rlcli.sampling.vllm import images
from rlcli.sampling.vllm.client import Parse, RequestRefused, VllmClient
from rlcli.sampling.vllm.command import check_version
from rlcli.sampling.vllm.server import Server
from rlcli.sampling.vllm.standalone.rlcli_checksums import Checksums, by_part
from rlcli.sampling.vllm.standalone.rlcli_gate import CHECKSUMS_ROUTE
from rlcli.system.errors import UserError
from rlcli.types import ModelInput

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerUse:
    """How this run uses a server."""

    model: str
    context_length: int
    shared_folder: Path  # In `output_dir`. Weights pass through it only if the server sees nothing faster.
    probe: list[int]
    base_parameters: int
    has_own_gpus: bool  # NCCL cannot join two processes on one GPU.
    shares_gpus: bool
    base_differs: bool  # The trainer's base weights are not those in the model's files.
    sleeps: bool
    corrects: bool  # The loss uses the server's log-probs.
    versions_in_flight: int
    banned_ids: Sequence[int] = ()  # The placeholders of a multimodal model.
    processor: Processor | None = None  # If the run has images.
    image_probe: ModelInput | None = None  # One of its prompts that has some.


@dataclass(frozen=True)
class ServerFacts:
    """What the server says of itself."""

    model: str  # The name to put in requests.
    version: str
    dtype: str
    logprobs_mode: str
    max_logprobs: float
    max_lora_rank: int  # 0 without LoRA.
    has_nccl: bool
    can_sleep: bool
    replicas: int
    adapters: list[str]
    context_length: int


def inspect_server(client: VllmClient, use: ServerUse) -> ServerFacts:
    """Only reads, so a server that is refused is left as it was."""

    def refusal(cause: str) -> UserError:
        return UserError(
            f"The server at {client.url} {cause}. It was left alone. "
            "Start it with `rlcli vllm-serve` and this config, or choose another port."
        )

    try:
        cards = client.get("/v1/models")["data"]
        base = next(card for card in cards if not card.get("parent"))
        if use.model not in (base["id"], base.get("root")) or base["id"].startswith(f"{use.model}@"):
            raise refusal(f"serves `{base['id']}`, not `{use.model}`")
        settings = client.get("/server_info", config_format="json")["vllm_config"]
        model = settings["model_config"]
        facts = ServerFacts(
            model=base["id"],
            version=client.get("/version")["version"],
            dtype=model["dtype"].removeprefix("torch."),
            logprobs_mode=model["logprobs_mode"],
            max_logprobs=model["max_logprobs"] if model["max_logprobs"] >= 0 else math.inf,
            max_lora_rank=(settings["lora_config"] or {}).get("max_lora_rank", 0),
            has_nccl=(settings.get("weight_transfer_config") or {}).get("backend") == "nccl",
            can_sleep=bool(model.get("enable_sleep_mode")),
            replicas=settings["parallel_config"]["data_parallel_size"],
            adapters=[card["id"] for card in cards if card.get("parent")],
            context_length=base["max_model_len"],
        )
    except (RequestRefused, LookupError, TypeError, StopIteration):
        raise refusal("is not a vLLM server with the routes that update weights") from None
    if base["max_model_len"] < use.context_length:
        raise refusal(f"takes {base['max_model_len']} tokens, but a prompt and completion need {use.context_length}")
    return facts


class Connection:
    facts: ServerFacts
    has_original_weights: bool  # No earlier run has changed them.

    def __init__(self, server: Server, use: ServerUse) -> None:
        self.server = server
        self.use = use
        self.client = server.client
        self.is_open = False
        self.is_asleep = False
        self.request_fields: dict[str, str] = {}  # It is replaced whole, as other threads read it.

    def open(self) -> None:
        """Wait for the server, take the lease, and undo whatever a killed run left half done."""
        client = self.client
        self.server.wait_until_healthy()
        self.facts = inspect_server(client, self.use)
        if not self.server.version:
            check_version(self.facts.version)
        were_changed = client.take_lease()
        self.has_original_weights = were_changed is False
        if were_changed is None:
            log.warning("This server is not from `rlcli vllm-serve`, so rlcli cannot tell if another run is using it.")
            if self.facts.has_nccl:
                with suppress(RequestRefused):  # There was no update to finish.
                    client.post("/finish_weight_update", {})
        # /is_sleeping fails if only some replicas sleep, and it does no harm to wake one that is awake.
        self.is_asleep = self.facts.can_sleep and not self.server.is_ours
        self.wake()
        client.post("/resume")
        self.request_fields = {"model": self.facts.model}
        self.is_open = True

    @property
    def sleeps(self) -> bool:
        return self.use.sleeps and self.facts.can_sleep

    def sleep(self) -> None:
        if self.sleeps and not self.is_asleep:
            # A server that gets all weights at every step need not save them. One that outlives us must.
            may_forget = self.server.is_ours and not self.facts.max_lora_rank
            self.client.post("/sleep", level=2 if may_forget else 1)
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
        choice = self._probe(ModelInput(tokens), replica, adapter, temperature=0, prompt_logprobs=0)
        scored = list(zip(tokens, choice["prompt_logprobs"], strict=True))
        return [entry[str(token)]["logprob"] for token, entry in scored[len(prompt) :]]

    def likeliest_next(self, prompt: ModelInput, count: int, replica: int, adapter: str | None) -> dict[int, float]:
        """Some next tokens with their log-probs."""
        options = {"temperature": 1, "seed": 0, "logprobs": count, "return_tokens_as_token_ids": True}
        return by_token_id(self._probe(prompt, replica, adapter, **options)["logprobs"]["top_logprobs"][0])

    def _probe(self, prompt: ModelInput, replica: int, adapter: str | None, **options: Any) -> Any:
        """Generate one token. The new salt makes the weights compute the prompt, which a cache may hold."""
        body = {"max_tokens": 1, "cache_salt": uuid4().hex, **options}
        if adapter:
            body["model"] = adapter
        return self.client.loop.run(self.complete(prompt, body, replica))["choices"][0]

    async def complete(
        self, prompt: ModelInput, settings: dict[str, Any], replica: int | None, parse: Parse = json.loads
    ) -> Any:
        """The settings and the reply are those of /v1/completions, and `parse` reads a reply from that route."""
        settings = self.request_fields | settings
        replica = replica if self.facts.replicas > 1 else None
        if not prompt.images:
            return await self.client.complete(settings | {"prompt": prompt.ids}, replica, parse=parse)
        assert self.use.processor
        body = images.request_body(prompt, settings, self.use.processor)
        return images.as_completion(await self.client.complete(body, replica, images.ROUTE), prompt)


def by_token_id(top_logprobs: dict[str, float]) -> dict[int, float]:
    return {int(token.removeprefix("token_id:")): value for token, value in top_logprobs.items()}
