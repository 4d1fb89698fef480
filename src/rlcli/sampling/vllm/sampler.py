"""The vLLM sampler. It samples only from servers that have been proved to run the trainer's weights."""

import asyncio
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from safetensors import SafetensorError

from rlcli.config.specs import SamplingSpec
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.weights import GatheredPolicy
from rlcli.sampling.protocol import Request
from rlcli.sampling.vllm.client import RequestRefused, ServerDown
from rlcli.sampling.vllm.completions import CompletionFormat
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.proof import mean_gap
from rlcli.sampling.vllm.shipment import Shipment
from rlcli.sampling.vllm.sync import Evidence, WeightSync
from rlcli.system import interrupts
from rlcli.system.errors import RunError
from rlcli.system.event_loop import EventLoop
from rlcli.types import Completion, Metrics

log = logging.getLogger(__name__)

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
        self.policy = policy
        self._served_version: int | None = None  # None from a failure until the server is back.
        self._failure: ServerDown | None = None
        self._restarts = 0
        self._delivery: Callable[[], Evidence] | None = None
        self._evidence: Evidence | None = None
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
        switch = self.policy.policy.longest_short_input
        if switch and self.connection.facts.context_length > switch:
            self.policy.use_long_frequencies()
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
        theirs = None
        while theirs is None:
            sync_together([self])
            with self._noting_failure():
                theirs = self.connection.logprobs(prompt, completion)
        return mean_gap(self.policy.logprobs(prompt, completion), theirs)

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

    def _bring_back(self, failure: ServerDown | None, restarts: int) -> None:
        """All requests that were running report the same death, and only the first report counts."""
        if failure and restarts == self._restarts:
            self._served_version, self._failure = None, failure
        if self._served_version is None or self.connection.is_asleep:
            sync_together([self])

    @property
    def is_behind(self) -> bool:
        return self._served_version != self.version or self.connection.is_asleep

    # The three stages of a sync, which `sync.py` explains. A server that dies in one of them skips the rest.

    def prepare(self, shipment: Shipment) -> None:
        self._delivery = self._evidence = None
        with self._noting_failure():
            if self.connection.use.shares_gpus:
                shipment.make_room_on_gpus()
            if self._failure:
                self._server.recover(self._failure)
                self._failure = None
                self._restarts += 1
                self.connection.open()
                self._weights.attach_after_restart()
            self._delivery = self._weights.prepare(shipment)

    def deliver(self) -> None:
        delivery, self._delivery = self._delivery, None
        if delivery:
            with self._noting_failure():
                self._evidence = delivery()

    def prove(self, shipment: Shipment) -> None:
        with self._noting_failure():
            if self._evidence and (gap := self._weights.prove(shipment, self._evidence)) is not None:
                self.probe_gap, self._served_version = gap, shipment.version

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A death is only noted, and the next sync sees to it."""
        try:
            yield
        except ServerDown as error:
            self._served_version, self._failure = None, error
        except RequestRefused as error:
            raise self._server.failure(str(error)) from None
        except (OSError, SafetensorError) as error:
            folder = self._weights.folder
            raise RunError(f"Cannot write weights for vLLM to {folder}: {error}. Free some space.") from None


def sync_together(servers: Sequence[SyncedServer]) -> None:
    """Send the current weights to those that lack them.

    It goes round again for a server that has died, or that needed the base weights before its adapter.
    """
    while behind := [server for server in servers if server.is_behind]:
        with closing(Shipment(behind[0].policy, behind[0].version)) as shipment:
            for server in behind:
                server.prepare(shipment)
            _side_by_side([server.deliver for server in behind])
            for server in behind:
                server.prove(shipment)


def _side_by_side(jobs: Sequence[Callable[[], None]]) -> None:
    """All of them end before the first failure is raised, so that no server is left halfway through a load."""
    if len(jobs) == 1:
        jobs[0]()
        return
    failures: list[BaseException] = []

    def run(job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            failures.append(error)

    # A pool's threads would hold up the exit after a second Ctrl-C.
    threads = [threading.Thread(target=run, args=(job,), daemon=True) for job in jobs]
    with interrupts.deferred():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]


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
        sync_together(self.servers)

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
