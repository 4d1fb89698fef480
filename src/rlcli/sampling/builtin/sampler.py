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
from rlcli.models.frozen import frozen_for_sampling
from rlcli.models.hardware import naming_lack_of_memory
from rlcli.models.head import Head
from rlcli.models.onednn import fast_products
from rlcli.models.policy import Policy
from rlcli.models.shape import Shape
from rlcli.parallel.sharding import gathered
from rlcli.sampling.builtin.drawing import TokenDrawer
from rlcli.sampling.builtin.runners import ModelRunner, SharedPrompt, SharedPromptRunner, StockRunner
from rlcli.sampling.protocol import Request
from rlcli.system import interrupts
from rlcli.system.errors import RunError
from rlcli.system.event_loop import EventLoop
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Completion, Likeliest, Metrics

Waiting = tuple[Request, asyncio.Future[Completion]]

MAX_COMPLETIONS_AT_ONCE = 256
SHARE_OF_CPU_MEMORY = 0.2
BYTES_PER_LOGIT = 24  # Logits, log-probs, probabilities and their running sum in float64.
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


def wave_bytes(shape: Shape, width: int, prompt_tokens: int, completions: int, completion_length: int) -> int:
    """The memory that it takes to generate so many completions at once, which is called a wave."""
    cache = (prompt_tokens + completions * completion_length) * shape.cache_per_token * width
    cache += completions * shape.state * 4
    prefill = prompt_tokens * (3 * shape.intermediate * width + 4 * shape.hidden * 4)
    decoding = completions * shape.vocabulary * BYTES_PER_LOGIT
    return cache + max(prefill, decoding)


class BatchSampler:
    def __init__(
        self, policy: Policy, spec: SamplingSpec, decoder: CompletionDecoder, sharding: ShardingSpec, budget: int | None
    ) -> None:
        """`budget` is the memory that the plan gives a wave on a GPU."""
        self._policy = policy
        self._shape = Shape.of(policy.causal_lm.config)
        self._spec = spec
        self._decoder = decoder
        self._sharding = sharding
        self._budget = budget or SHARE_OF_CPU_MEMORY * policy.hardware.memory_bytes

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

    def _sample_here(self, prompts: list[SharedPrompt], version: int) -> list[Completion]:
        hardware = self._policy.hardware
        # Float32 products are already as fast as they get here, through the frozen layers.
        products = fast_products(hardware, self._shape.hidden) if hardware.dtype == torch.bfloat16 else nullcontext()
        with (
            torch.no_grad(),
            products,
            hardware.autocast(keeps_casts=True),
            naming_lack_of_memory("sampling", LESS_MEMORY),
            frozen_for_sampling(self._policy) as head,
        ):
            first = self._in_waves(prompts, head, version)
            return self._continued([request for alike in prompts for request in alike], first, head, version)

    def _in_waves(self, prompts: list[SharedPrompt], head: Head, version: int) -> list[Completion]:
        return [completion for wave in self._waves(prompts) for completion in self._generate(wave, head, version)]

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
        for place, rest in zip(rests, self._in_waves(list(rests.values()), head, version), strict=True):
            ids = self._decoder.up_to_end(first[place].ids + rest.ids)
            logprobs = [*(first[place].logprobs or []), *(rest.logprobs or [])][: len(ids)]
            likeliest = [*(first[place].likeliest or []), *(rest.likeliest or [])][: len(ids)] or None
            completions[place] = Completion(ids, logprobs, self._decoder.stop_reason(ids), version, None, likeliest)
        return completions

    def _generate(self, wave: list[SharedPrompt], head: Head, version: int) -> list[Completion]:
        policy, decoder = self._policy, self._decoder
        requests = [request for alike in wave for request in alike]
        limits = list(map(self._limit, requests))
        runner: ModelRunner = (
            SharedPromptRunner(policy, wave, max(limits)) if policy.shares_prompts else StockRunner(policy, wave[0])
        )
        drawer = TokenDrawer(requests, self._spec, policy.hardware.device, placeholder_ids(policy.causal_lm.config))
        active = list(range(len(requests)))
        ids: list[list[int]] = [[] for _ in active]
        logprobs: list[list[float]] = [[] for _ in active]
        likeliest: list[list[Likeliest]] = [[] for _ in active]

        hidden = runner.prefill()
        for position in range(max(limits)):
            logits = head.logits(hidden)
            for index, token, logprob in zip(active, *drawer.draw(logits, active, position), strict=True):
                ids[index].append(token)
                logprobs[index].append(logprob)
            if self._spec.likeliest:
                for index, tokens in zip(active, drawer.likeliest(logits), strict=True):
                    likeliest[index].append(tokens)
            del logits  # Or two positions' logits would be held at once.
            kept = _close_gaps([position + 1 < limits[index] and not decoder.has_ended(ids[index]) for index in active])
            if not kept:
                break
            if len(kept) < len(active):
                runner.keep(kept)
                active = [active[row] for row in kept]
            hidden = runner.step(torch.tensor([ids[index][-1] for index in active], device=hidden.device))

        return [
            Completion(tokens, values, decoder.stop_reason(tokens), version, likeliest=others or None)
            for tokens, values, others in zip(ids, logprobs, likeliest, strict=True)
        ]

    def _waves(self, prompts: list[SharedPrompt]) -> Iterator[list[SharedPrompt]]:
        """As many prompts at a time as the cache has room for."""
        wave: list[SharedPrompt] = []
        for alike in prompts:
            if wave and not self._fits([*wave, alike]):
                yield wave
                wave = []
            wave.append(alike)
        if wave:
            yield wave

    def _fits(self, wave: list[SharedPrompt]) -> bool:
        if not self._policy.shares_prompts:
            return False
        completions = sum(map(len, wave))
        prompt_tokens = len(wave) * max(len(alike[0].prompt.ids) for alike in wave)
        width, length = self._policy.hardware.dtype.itemsize, self._spec.max_completion_length
        size = wave_bytes(self._shape, width, prompt_tokens, completions, length)
        return completions <= MAX_COMPLETIONS_AT_ONCE and size <= self._budget


def _close_gaps(goes_on: list[bool]) -> list[int]:
    """The rows that go on, with the last ones moved into the gaps so that the others' caches stay put."""
    count = sum(goes_on)
    spare = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(spare) for row in range(count)]
