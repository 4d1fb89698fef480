"""The vLLM sampler. It samples only from servers that have been proved to run the trainer's weights."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from safetensors import SafetensorError

from rlcli.config.specs import SamplingSpec
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.weights import GatheredPolicy
from rlcli.sampling.protocol import Request
from rlcli.sampling.vllm.client import RequestRefused, ServerDown
from rlcli.sampling.vllm.completions import CompletionFormat
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.proof import mean_gap
from rlcli.sampling.vllm.sync import WeightSync
from rlcli.system.errors import RunError
from rlcli.system.event_loop import EventLoop
from rlcli.types import Completion, Metrics

log = logging.getLogger(__name__)

T = TypeVar("T")

REMEMBERED_GROUPS = 100_000


class SyncedServer:
    """One server, kept at the trainer's weights through sleeps and restarts. Only `complete` runs on the event loop."""

    def __init__(
        self, connection: Connection, policy: GatheredPolicy, spec: SamplingSpec, decoder: CompletionDecoder
    ) -> None:
        self.connection = connection
        self.version = 0  # Of the trainer's weights.
        self.probe_gap = 0.0
        self._server = connection.server
        self._policy = policy
        self._served_version: int | None = None  # None from a failure until the server is back.
        self._failure: ServerDown | None = None
        self._restarts = 0
        self._example: tuple[list[int], list[int]] | None = None  # The latest prompt, with a completion of it.
        with self._server.explaining_failures():
            if not connection.is_open:
                connection.open()
            self._weights = WeightSync(connection, policy)
        log.info(f"vLLM {connection.facts.version} is ready, and gets {self._weights.route}.")
        self._follow_long_rope()
        self.format = CompletionFormat(spec, decoder, connection.facts, connection.use)
        if note := self.format.note:
            log.info(note)

    def _follow_long_rope(self) -> None:
        """A server that may get long inputs uses LongRoPE's long frequencies for all, so the trainer must too."""
        switch = self._policy.policy.longest_short_input
        if switch and self.connection.facts.context_length > switch:
            self._policy.use_long_frequencies()
            log.info(
                f"Rollouts may pass {switch:,} tokens, so all get LongRoPE's positions for long inputs, as in vLLM."
            )

    async def complete(self, request: Request, replica: int | None) -> list[Completion]:
        """If the server dies, the main thread brings it back, and the request is made again."""
        while True:
            version, restarts, failure = self._served_version, self._restarts, None
            try:
                if version is not None and not self.connection.is_asleep:
                    settings = self.format.settings(request)
                    reply = await self.connection.complete(request.prompt, settings, replica, self.format.parse)
                    completions = self.format.read(request, reply, version)
                    if not request.prompt.images:
                        self._example = request.prompt.ids, completions[0].ids
                    return completions
            except ServerDown as error:
                failure = error
            except RequestRefused as error:
                raise self._server.failure(str(error)) from None
            await self.connection.client.loop.on_main_thread(partial(self._bring_back, failure, restarts))

    def logprob_gap(self, is_idle: bool) -> float:
        """On one completion, or else on the probe. Scoring a text beside running requests can kill vLLM's engine."""
        prompt, completion = self._example or ([], [])
        # Scoring makes the server generate one token, for which there must be room.
        completion = completion[: self.connection.use.context_length - len(prompt) - 1]
        if not (is_idle and completion):
            return self.probe_gap
        theirs = self._when_in_sync(lambda: self.connection.logprobs(prompt, completion))
        return mean_gap(self._policy.logprobs(prompt, completion), theirs)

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

    def sync(self) -> None:
        """Send the current weights, unless the server has them. `WeightSync.update` does the work."""
        self._when_in_sync(lambda: None)

    def _when_in_sync(self, work: Callable[[], T]) -> T:
        """Do the work on a server that is known to have the current weights, and again if it dies meanwhile."""
        while True:
            try:
                if self._served_version != self.version or self.connection.is_asleep:
                    self._bring_up_to_date()
                return work()
            except ServerDown as error:
                self._served_version, self._failure = None, error
            except RequestRefused as error:
                raise self._server.failure(str(error)) from None
            except (OSError, SafetensorError) as error:
                folder = self._weights.folder
                raise RunError(f"Cannot write weights for vLLM to {folder}: {error}. Free some space.") from None

    def _bring_back(self, failure: ServerDown | None, restarts: int) -> None:
        """All requests that were running report the same death, and only the first report counts."""
        if failure and restarts == self._restarts:
            self._served_version, self._failure = None, failure
        if self._served_version is None or self.connection.is_asleep:
            self.sync()

    def _bring_up_to_date(self) -> None:
        if self.connection.use.shares_gpus:
            self._policy.free_cache()
        if self._failure:
            self._server.recover(self._failure)
            self._failure = None
            self._restarts += 1
            self.connection.open()
            self._weights.attach_after_restart()
        self.probe_gap = self._weights.update(self.version)
        self._served_version = self.version


class VllmSampler:
    """Shares the requests out over all replicas of all servers."""

    runs_during_update = True

    def __init__(self, servers: Sequence[SyncedServer], loop: EventLoop, max_tokens: int, groups: int) -> None:
        """`groups` is the number in a step."""
        self.servers = servers
        self._loop = loop
        self._max_tokens = max_tokens
        replicas = [(server, replica) for server in servers for replica in range(server.connection.facts.replicas)]
        # For each replica, the most tokens that its requests so far could take.
        self._loads = dict.fromkeys(sorted(replicas, key=lambda pair: pair[1]), 0)
        self._has_few_groups = groups < len(replicas)
        self._homes: OrderedDict[int, tuple[SyncedServer, int]] = OrderedDict()
        self._shared: dict[int, asyncio.Task[list[Completion]]] = {}
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    def sync(self, version: int) -> None:
        for server in self.servers:  # Before we wait, since a server that is restarted meanwhile gets these weights.
            server.version = version
        if self.servers[0].connection.use.versions_in_flight == 1:
            self._loop.wait_for(self._is_idle.wait())
        for server in self.servers:
            server.sync()

    async def generate(self, request: Request) -> Completion:
        if request.shared_by == 1:
            return (await self._complete(request))[0]
        # The first episode asks for all of them, since vLLM's front end is slower with a request for each.
        if request.seed not in self._shared:
            self._shared[request.seed] = task = asyncio.create_task(self._complete(replace(request, number=0)))
            task.add_done_callback(lambda _: self._shared.pop(request.seed))
        return (await self._shared[request.seed])[request.number]

    def expect(self, episodes: int) -> None:
        if episodes:
            self._is_idle.clear()
        else:
            self._is_idle.set()

    def metrics(self) -> Metrics:
        metrics: Metrics = {"sampler/probe_gap": max(server.probe_gap for server in self.servers)}
        for server in self.servers:
            if not server.format.has_logprobs:  # Otherwise the learner measures this, on all tokens.
                metrics["sampler/logprob_gap"] = server.logprob_gap(self._is_idle.is_set())
        return metrics

    def make_room(self) -> None:
        for server in self.servers:
            server.make_room()

    async def _complete(self, request: Request) -> list[Completion]:
        server, replica = self._home_of(request)
        is_first_turn = request.max_tokens is None
        # With too few groups for all replicas, vLLM spreads their completions, so that none is idle.
        return await server.complete(request, None if self._has_few_groups and is_first_turn else replica)

    def _home_of(self, request: Request) -> tuple[SyncedServer, int]:
        """A new group goes where the load is least, and its later requests follow it."""
        home = self._homes.setdefault(request.group, min(self._loads, key=self._loads.__getitem__))
        self._loads[home] += len(request.prompt.ids) + request.shared_by * (request.max_tokens or self._max_tokens)
        if len(self._homes) > REMEMBERED_GROUPS:
            self._homes.popitem(last=False)
        return home
