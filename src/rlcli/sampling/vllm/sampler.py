"""The vLLM sampler. It samples only from a server that has been proved to run the trainer's weights."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from safetensors import SafetensorError

from rlcli.config.sections import TrlConfig
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.gathered import GatheredPolicy
from rlcli.sampling.homes import Homes
from rlcli.sampling.protocol import Request, Sample, SamplerLost
from rlcli.sampling.vllm.client import Completion, RequestRefused, ServerDown
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.logprobs import LogprobReader
from rlcli.sampling.vllm.probe import mean_gap
from rlcli.sampling.vllm.sync import WeightSync
from rlcli.system.errors import RunError
from rlcli.types import Metrics, Rollout

log = logging.getLogger(__name__)

MAX_STOP_STRINGS = 4  # vLLM refuses more. We cut at the others afterwards.

T = TypeVar("T")


class VllmSampler:
    def __init__(
        self, connection: Connection, whole: GatheredPolicy, settings: TrlConfig, text: CompletionDecoder
    ) -> None:
        self.metrics: Metrics = {}
        self.concurrently: Sample | None = self._sample_on_another_thread
        self.connection = connection
        self._server = connection.server
        self._link = connection.link
        self._whole = whole
        self._settings = settings
        self._text = text
        self._version = 0
        self._served_version: int | None = None
        self._failure: ServerDown | None = None  # If the server has yet to be restarted.
        with self._server.explaining_failures():
            if not connection.is_open:
                connection.open()
            self._weights = WeightSync(connection, whole)
        log.info(f"vLLM {connection.facts.version} is ready, and gets {self._weights.route}.")
        self._homes = Homes(connection.facts.replicas, settings.max_completion_length)
        self._logprobs = LogprobReader(settings, connection.facts, self._link.corrects)
        if note := self._logprobs.note:
            log.info(note)

    def sync(self, version: int) -> None:
        self._version = version
        self._when_in_sync(lambda: None)

    def sample(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        return self._when_in_sync(lambda: self._generate(requests))

    def make_room(self) -> None:
        if self._failure:
            return
        try:
            self.connection.sleep()
        except ServerDown as error:
            # Its memory is free once it has ended. A new one must not measure the GPU during the update.
            self._server.give_up(error)
            self._served_version, self._failure = None, error
        except RequestRefused as error:
            raise self._server.failure(str(error)) from None

    def close(self) -> None:
        self._weights.close()

    def _when_in_sync(self, work: Callable[[], T]) -> T:
        """Do the work on a server that is known to have the current weights, and again if it dies meanwhile."""
        while True:
            try:
                if self._served_version != self._version or self.connection.is_asleep:
                    self._bring_up_to_date()
                return work()
            except ServerDown as error:
                self._served_version, self._failure = None, error
            except RequestRefused as error:
                raise self._server.failure(str(error)) from None
            except (OSError, SafetensorError) as error:
                raise RunError(
                    f"Cannot write weights for vLLM to {self._weights.folder}: {error}. Free some space."
                ) from None

    def _bring_up_to_date(self) -> None:
        if self._link.shares_gpus:
            self._whole.free_cache()
        if self._failure:
            self._server.recover(self._failure)
            self._failure = None
            self.connection.open()
            self._weights.attach_after_restart()
        self.metrics["sampler/probe_gap"] = gap = self._weights.update(self._version)
        if not self._logprobs.are_usable:  # Sampling on this thread replaces it with a rollout's.
            self.metrics["sampler/logprob_gap"] = gap
        self._served_version = self._version

    def _sample_on_another_thread(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        """It must not touch the trainer's weights, which may be halfway through an update."""
        try:
            return self._complete(requests)
        except (ServerDown, RequestRefused) as error:
            raise SamplerLost(str(error)) from None

    def _generate(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        groups = self._complete(requests)
        if not self._logprobs.are_usable and self._link.versions_in_flight == 1:
            prompt, completion = requests[0].prompt_ids, groups[0][0].ids
            # Scoring makes the server generate one token, for which there must be room.
            if completion := completion[: self._link.needs.context_length - len(prompt) - 1]:
                scores = self._whole.logprobs(prompt, completion), self.connection.logprobs(prompt, completion)
                self.metrics["sampler/logprob_gap"] = mean_gap(*scores)
        return groups

    def _complete(self, requests: Sequence[Request]) -> list[list[Rollout]]:
        if (version := self._served_version) is None:
            raise ServerDown("vLLM is being restarted")

        def read(reply: Any) -> list[Rollout]:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            return [self._rollout(choice, version) for choice in choices]

        completions = list(map(Completion, map(self._body, requests), self._replicas_for(requests)))
        groups = self.connection.complete(completions, read)
        if list(map(len, groups)) != [request.count for request in requests]:
            raise RequestRefused("vLLM returned fewer completions than were asked for")
        return groups

    def _replicas_for(self, requests: Sequence[Request]) -> Sequence[int | None]:
        """With too few groups for all replicas, vLLM spreads their completions, and none is idle."""
        is_first_turn = requests[0].continues is None
        if is_first_turn and len(requests) < self.connection.facts.replicas:
            return [None] * len(requests)
        return self._homes.assign(requests)

    def _body(self, request: Request) -> dict[str, Any]:
        settings = self._settings
        return {
            "prompt": request.prompt_ids,
            "n": request.count,
            "seed": request.seed,
            "max_tokens": request.max_tokens or settings.max_completion_length,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": max(settings.top_k, 0),
            "min_p": settings.min_p,
            "repetition_penalty": settings.repetition_penalty,
            "ignore_eos": True,  # Our own list decides, as it does for the built-in sampler.
            "stop_token_ids": sorted(self._text.end_ids),
            "stop": self._text.stops[:MAX_STOP_STRINGS],
            "skip_special_tokens": False,
            "logprobs": self._logprobs.candidates_asked,
            "return_tokens_as_token_ids": True,
            "return_token_ids": True,
        }

    def _rollout(self, choice: dict[str, Any], version: int) -> Rollout:
        ids, reason = choice["token_ids"], choice["finish_reason"]
        if not ids or reason not in ("stop", "length"):
            raise ServerDown(f"vLLM broke off a completion ({reason})")
        if len(self._text.stops) > MAX_STOP_STRINGS:
            ids = next((ids[:end] for end in range(1, len(ids)) if self._text.has_ended(ids[:end])), ids)
        logprobs, candidates = self._logprobs.read(choice["logprobs"], len(ids))
        return Rollout(ids, logprobs, "stop" if self._text.has_ended(ids) else reason, version, candidates)
