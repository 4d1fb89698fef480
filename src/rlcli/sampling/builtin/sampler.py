"""The built-in sampler: a queue of requests, and the generation of a batch of them with the policy itself.

Rounding depends on which requests share a batch, and a resumed run must repeat every bit. So requests wait until
every running episode has made one, and are then served together, in an order that no timing can change.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

import torch

from rlcli.config.specs import SamplingSpec, ShardingSpec
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.anatomy import placeholder_ids
from rlcli.models.frozen import frozen_for_sampling, without_fsdp_hooks
from rlcli.models.hardware import naming_lack_of_memory
from rlcli.models.head import Head
from rlcli.models.onednn import fast_products
from rlcli.models.policy import Policy
from rlcli.models.shape import Shape
from rlcli.parallel.sharding import gathered
from rlcli.sampling.builtin.decoding import CPU_PACE, GPU_PACE, Decoding, Pace
from rlcli.sampling.builtin.drawing import TokenDrawer
from rlcli.sampling.builtin.graphs import Graphs
from rlcli.sampling.builtin.runners import Draft, ModelRunner, SharedPrompt, SharedPromptRunner, StockRunner
from rlcli.sampling.builtin.sizes import Sizes, aligned, fitted, prefix_length
from rlcli.sampling.protocol import Request
from rlcli.system import interrupts
from rlcli.system.errors import RunError
from rlcli.system.event_loop import EventLoop
from rlcli.system.heap import release_freed_memory
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Completion, Metrics

Waiting = tuple[Request, asyncio.Future[Completion]]

SHARE_OF_CPU_MEMORY = 0.2
WORTH_A_WAVE = 1.5  # Short prompts get a cache of their own if it has so many times the slots.
LESS_MEMORY = "Lower `trl.max_completion_length` or `trl.num_generations`, or sample with vLLM on another GPU"


class BuiltinSampler:
    runs_during_update = False

    def __init__(self, batches: "BatchSampler", loop: EventLoop) -> None:
        self._batches = batches
        self._loop = loop
        self._version = 0
        self._episodes = 0
        self._queue: list[Waiting] = []

    def sync(self, version: int) -> None:
        self._version = version  # It samples from the policy itself, so there is nothing to copy.

    async def generate(self, request: Request) -> Completion:
        completion: asyncio.Future[Completion] = asyncio.Future()
        self._queue.append((request, completion))
        self._serve_if_all_wait()
        return await completion

    def expect(self, episodes: int) -> None:
        self._episodes = episodes
        self._serve_if_all_wait()

    def metrics(self) -> Metrics:
        return {}

    def make_room(self) -> None:
        """It holds no memory between batches."""

    def _serve_if_all_wait(self) -> None:
        if self._queue and len(self._queue) >= self._episodes:
            queue, self._queue = self._queue, []
            self._serving = asyncio.create_task(self._serve(queue))

    async def _serve(self, queue: list[Waiting]) -> None:
        # Episodes that have gone alike so far become neighbours, and so share their context.
        queue.sort(key=lambda waiting: (waiting[0].group, waiting[0].prompt.ids, waiting[0].seed, waiting[0].number))
        requests = [request for request, _ in queue]
        completions = await self._loop.on_main_thread(partial(self._batches.sample, requests, self._version))
        for (_, future), completion in zip(queue, completions, strict=True):
            if not future.cancelled():
                future.set_result(completion)


class BatchSampler:
    def __init__(
        self,
        policy: Policy,
        spec: SamplingSpec,
        decoder: CompletionDecoder,
        sharding: ShardingSpec,
        budget: int | None,
        pace: Pace | None = None,
    ) -> None:
        """`budget` is the memory that the plan gives a wave on a GPU. `pace` is the device's own unless given."""
        self._policy = policy
        self._shape = Shape.of(policy.causal_lm.config)
        self._spec = spec
        self._decoder = decoder
        self._sharding = sharding
        self._budget = budget or SHARE_OF_CPU_MEMORY * policy.hardware.memory_bytes
        self._pace = pace or (GPU_PACE if policy.hardware.device.type == "cuda" else CPU_PACE)
        if not policy.shares_prompts:  # Its own cache grows with each token.
            self._pace = Pace(self._pace.tokens_per_read)
        self.graphs = Graphs(self._pace.recorder)

    def sample(self, requests: Sequence[Request], version: int = 0) -> list[Completion]:
        """Neighbouring requests of one group with the same prompt share its computation."""
        world = self._policy.world
        prompts = [list(alike) for _, alike in groupby(requests, key=lambda request: (request.group, request.prompt))]
        ours: list[Completion] | BaseException
        # Processes finish after different numbers of tokens, so none may wait for another's shards.
        with gathered(self._policy, self._sharding):
            try:
                with interrupts.allowed():
                    ours = self._sample_here(prompts[world.rank :: world.size], version)
            except (interrupts.Interrupted, RunError) as stop:
                ours = stop
        # Or the cache and the merged layers would stay resident during the update.
        if self._policy.hardware.device.type == "cpu":
            release_freed_memory()

        by_rank = []
        for theirs in world.gather(ours):
            if not isinstance(theirs, BaseException):
                by_rank.append(iter(theirs))
            elif world.is_leader:  # It saves a checkpoint, and then stops the others.
                raise theirs
            else:
                return []
        return [
            done for number, alike in enumerate(prompts) for done in islice(by_rank[number % world.size], len(alike))
        ]

    def _sample_here(self, prompts: list[list[Request]], version: int) -> list[Completion]:
        hardware = self._policy.hardware
        # Float32 products are already as fast as they get here, through the frozen layers.
        products = fast_products(hardware, self._shape.hidden) if hardware.dtype == torch.bfloat16 else nullcontext()
        with (
            torch.no_grad(),
            products,
            hardware.autocast(keeps_casts=True),
            naming_lack_of_memory("sampling", LESS_MEMORY),
            without_fsdp_hooks(self._policy),
            frozen_for_sampling(self._policy) as head,
        ):
            first = self._generate(prompts, head, version)
            return self._continued([request for alike in prompts for request in alike], first, head, version)

    def _limit(self, request: Request) -> int:
        """Under LongRoPE a short rollout stops where it becomes long, since all its keys then change."""
        limit = request.max_tokens or self._spec.max_completion_length
        room = (self._policy.longest_short_input or 0) - len(request.prompt.ids)
        return min(limit, room) if room > 0 else limit

    def _continued(
        self, requests: list[Request], first: list[Completion], head: Head, version: int
    ) -> list[Completion]:
        """Those that stopped for that reason go on with all their tokens computed anew, as in transformers."""
        rests = {}
        for place, (request, done) in enumerate(zip(requests, first, strict=True)):
            left = (request.max_tokens or self._spec.max_completion_length) - len(done.ids)
            if left and done.stop_reason == "length":
                seed = derive_seed(request.seed, Purpose.TURNS, len(done.ids))
                rests[place] = [
                    replace(request, prompt=request.prompt.followed_by(done.ids), seed=seed, max_tokens=left)
                ]
        completions = list(first)
        for place, rest in zip(rests, self._generate(list(rests.values()), head, version), strict=True):
            ids = self._decoder.up_to_end(first[place].ids + rest.ids)
            logprobs = [*(first[place].logprobs or []), *(rest.logprobs or [])][: len(ids)]
            likeliest = [*(first[place].likeliest or []), *(rest.likeliest or [])][: len(ids)] or None
            completions[place] = Completion(ids, logprobs, self._decoder.stop_reason(ids), version, None, likeliest)
        return completions

    def _generate(self, prompts: list[list[Request]], head: Head, version: int) -> list[Completion]:
        policy, decoder = self._policy, self._decoder
        groups = [[Draft(request, self._limit(request)) for request in alike] for alike in prompts]
        banned = placeholder_ids(policy.causal_lm.config)
        for runner in self._runners(groups):
            drawer = TokenDrawer(self._spec, runner.slots, self._shape.vocabulary, policy.hardware.device, banned)
            with self.graphs.for_one_wave():
                Decoding(runner, drawer, head, decoder, self._pace, self.graphs).run()
            del runner  # Or two caches would be held at once.
        return [
            Completion(
                draft.ids, draft.logprobs, decoder.stop_reason(draft.ids), version, None, draft.likeliest or None
            )
            for drafts in groups
            for draft in drafts
        ]

    def _runners(self, groups: list[SharedPrompt]) -> Iterator[ModelRunner]:
        if not self._policy.shares_prompts:
            yield from (StockRunner(self._policy, drafts) for drafts in groups)
            return
        # In this order, prompts that begin alike are prefilled together.
        for wave in self._waves(sorted(groups, key=lambda drafts: drafts[0].request.prompt.ids)):
            yield SharedPromptRunner(self._policy, wave, self._capacity(wave), self.graphs, self._pace.has_fixed_shapes)

    def _waves(self, groups: list[SharedPrompt]) -> list[list[SharedPrompt]]:
        """Usually one. But each prompt gets the room of the longest, and a few long ones must not crowd out others."""
        if not groups:
            return []
        lengths = [len(drafts[0].request.prompt.ids) for drafts in groups]
        half = max(lengths) / 2
        long = [drafts for drafts, length in zip(groups, lengths, strict=True) if length > half]
        short = [drafts for drafts, length in zip(groups, lengths, strict=True) if length <= half]
        if short and self._capacity(short).completions >= WORTH_A_WAVE * self._capacity(groups).completions:
            return [long, *self._waves(short)]
        return [groups]

    def _capacity(self, wave: list[SharedPrompt]) -> Sizes:
        prompts = [drafts[0].request.prompt for drafts in wave]
        prefix = prefix_length(prompts, self._policy.longest_short_input)
        whole = Sizes(
            completions=sum(map(len, wave)),
            prompts=len(wave),
            group_size=max(map(len, wave)),
            prefix_length=prefix,
            prompt_length=aligned(max(len(prompt.ids) for prompt in prompts) - prefix),
            completion_length=aligned(max(draft.limit for drafts in wave for draft in drafts)),
        )
        return fitted(whole, self._shape, self._policy.hardware.dtype.itemsize, self._budget)
