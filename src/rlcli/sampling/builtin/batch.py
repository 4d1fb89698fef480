"""The built-in sampler: the policy itself, in this process, on any device."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice

import torch

from rlcli.config.sections import TrlConfig
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.frozen import frozen_for_sampling
from rlcli.models.hardware import naming_lack_of_memory
from rlcli.models.head import Head
from rlcli.models.onednn import fast_products
from rlcli.models.policy import Policy
from rlcli.models.shape import Shape
from rlcli.planning import memory
from rlcli.planning.training import MAX_COMPLETIONS_AT_ONCE
from rlcli.sampling.builtin.drawing import TokenDrawer
from rlcli.sampling.builtin.runners import ModelRunner, SharedPromptRunner, StockRunner
from rlcli.sampling.protocol import Request, Sample
from rlcli.types import Metrics, Rollout

SHARE_OF_CPU_MEMORY = 0.2
LESS_MEMORY = "Lower `trl.max_completion_length` or `trl.num_generations`, or sample with vLLM on another GPU"


class BuiltinSampler:
    def __init__(
        self, policy: Policy, settings: TrlConfig, text: CompletionDecoder, wave_bytes: int | None = None
    ) -> None:
        """`wave_bytes` is the memory that the plan gives it on a GPU."""
        self.metrics: Metrics = {}
        self.concurrently: Sample | None = None
        self._policy = policy
        self._shape = Shape.of(policy.causal_lm.config)
        self._settings = settings
        self._text = text
        self._wave_bytes = wave_bytes or SHARE_OF_CPU_MEMORY * policy.hardware.memory_bytes
        self._version = 0

    def sync(self, version: int) -> None:
        self._version = version

    def make_room(self) -> None:
        """It holds no memory between calls."""

    def sample(self, requests: Sequence[Request]) -> list[list[Rollout]]:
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
            rollouts = [rollout for wave in self._waves(requests) for rollout in self._generate(wave, head)]
        remaining = iter(rollouts)
        return [list(islice(remaining, request.count)) for request in requests]

    def _generate(self, requests: list[Request], head: Head) -> list[Rollout]:
        limits = [r.max_tokens or self._settings.max_completion_length for r in requests for _ in range(r.count)]
        policy, limit = self._policy, max(limits)
        decoder: ModelRunner = (
            SharedPromptRunner(policy, requests, limit) if policy.shares_prompts else StockRunner(policy, requests[0])
        )
        drawer = TokenDrawer(requests, self._settings, policy.hardware.device)
        active = list(range(sum(request.count for request in requests)))
        ids: list[list[int]] = [[] for _ in active]
        logprobs: list[list[float]] = [[] for _ in active]

        hidden = decoder.prefill()
        for position in range(limit):
            drawn = drawer.draw(head.logits(hidden), active, position)
            for completion, token, logprob in zip(active, *drawn, strict=True):
                ids[completion].append(token)
                logprobs[completion].append(logprob)
            kept = _close_gaps([position + 1 < limits[one] and not self._text.has_ended(ids[one]) for one in active])
            if not kept:
                break
            if len(kept) < len(active):
                decoder.keep(kept)
                active = [active[row] for row in kept]
            hidden = decoder.step(torch.tensor([ids[completion][-1] for completion in active], device=hidden.device))

        return [
            Rollout(tokens, values, "stop" if self._text.has_ended(tokens) else "length", self._version)
            for tokens, values in zip(ids, logprobs, strict=True)
        ]

    def _waves(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """As many requests at a time as the cache has room for."""
        wave: list[Request] = []
        for request in requests:
            if wave and not self._fits([*wave, request]):
                yield wave
                wave = []
            wave.append(request)
        if wave:
            yield wave

    def _fits(self, wave: list[Request]) -> bool:
        if not self._policy.shares_prompts:
            return False
        completions = sum(request.count for request in wave)
        prompt_tokens = len(wave) * max(len(request.prompt_ids) for request in wave)
        width, length = self._policy.hardware.dtype.itemsize, self._settings.max_completion_length
        size = memory.wave(self._shape, width, prompt_tokens, completions, length)
        return completions <= MAX_COMPLETIONS_AT_ONCE and size <= self._wave_bytes


def _close_gaps(goes_on: list[bool]) -> list[int]:
    """The rows that go on, with the last ones moved into the gaps so that the others' caches stay put."""
    count = sum(goes_on)
    spare = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(spare) for row in range(count)]
