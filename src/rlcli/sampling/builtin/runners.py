"""Run the model one token at a time for many completions, computing each prompt once."""

import inspect
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlcli.models.policy import Policy
from rlcli.models.rows import Tokens
from rlcli.models.vision import AXES
from rlcli.sampling.builtin.cache import Cache, Seating, StepMixer
from rlcli.sampling.builtin.graphs import Graphs
from rlcli.sampling.builtin.prefill import Prefilled, prefill, prompts_row
from rlcli.sampling.builtin.sizes import PREFILL_TOKENS, Sizes
from rlcli.sampling.builtin.tensors import close_gaps, upload, with_rows
from rlcli.sampling.protocol import Request
from rlcli.types import Likeliest


@dataclass(eq=False)
class Draft:
    """A completion in the making."""

    request: Request
    limit: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    likeliest: list[Likeliest] = field(default_factory=list)


SharedPrompt = list[Draft]  # Drafts that have the same prompt.


class ModelRunner(Protocol):
    """Each running completion has a slot. They are numbered from 0, without gaps."""

    slots: int

    def admit(self) -> list[tuple[Draft, Tensor]]:
        """Give the next free slots to waiting drafts. Each comes with the hidden state at its prompt's end."""

    def keep(self, slots: list[int]) -> None:
        """Go on with these only, in this order."""

    def step(self, ids: Tensor) -> Tensor:
        """One hidden state for each running completion."""


@dataclass
class _Slot:
    prompt: Prefilled
    last_place: int  # A completion that has reached its limit stays here until the host has seen that.
    place: int = 0  # Of the token that it reads next, within the completion.


class SharedPromptRunner:
    """Continuous batching: waiting completions join as others end, in the order in which they were given."""

    def __init__(
        self, policy: Policy, wave: Sequence[SharedPrompt], capacity: Sizes, graphs: Graphs, has_fixed_shapes: bool
    ) -> None:
        self.slots = capacity.completions
        self._policy = policy
        self._capacity = capacity
        self._graphs = graphs
        self._has_fixed_shapes = has_fixed_shapes
        self._device = policy.hardware.device
        self._cache = Cache(capacity, self._device)

        self._waiting = deque(wave)
        self._ready: deque[tuple[Prefilled, SharedPrompt]] = deque()  # Prefilled, and waiting for slots.
        self._prompts: list[Prefilled] = []  # In the order of the cache.
        self._running: list[_Slot] = []
        self._has_axes = False

        # The device's copy of `_running`, which `_lay_out` writes. None for sizes means that it is out of date.
        self._table = torch.zeros(5, capacity.completions, dtype=torch.long, device=self._device)
        self._slot_of_seat = torch.zeros(capacity.prompts * capacity.group_size, dtype=torch.long, device=self._device)
        self._sizes: Sizes | None = None

    def admit(self) -> list[tuple[Draft, Tensor]]:
        joined: list[tuple[Draft, Tensor]] = []
        while free := self.slots - len(self._running):
            if not self._ready:
                self._prefill_for(free)
            if not self._ready:
                break
            prompt, drafts = self._ready.popleft()
            now, later = drafts[:free], drafts[free:]
            self._cache.start(slice(len(self._running), len(self._running) + len(now)), prompt.states)
            self._running += [_Slot(prompt, last_place=max(draft.limit - 2, 0)) for draft in now]
            joined += [(draft, prompt.hidden) for draft in now]
            if later:
                self._ready.appendleft((prompt, later))
            else:
                prompt.states = []
            self._sizes = None
        return joined

    def _prefill_for(self, free: int) -> None:
        """As many prompts as it takes to fill the free slots, if the cache and one row have room for them."""
        groups: list[SharedPrompt] = []
        tokens = 0
        while self._waiting and free > 0 and len(self._prompts) + len(groups) < self._capacity.prompts:
            tokens += len(self._waiting[0][0].request.prompt.ids)
            if groups and tokens > PREFILL_TOKENS:
                break
            groups.append(self._waiting.popleft())
            free -= len(groups[-1])
        if groups:
            inputs = [drafts[0].request.prompt for drafts in groups]
            prompts = prefill(self._policy, inputs, self._cache, first_place=len(self._prompts))
            self._prompts += prompts
            self._ready.extend(zip(prompts, groups, strict=True))
            self._has_axes |= prompts[0].has_axes

    def keep(self, slots: list[int]) -> None:
        self._running = [self._running[slot] for slot in slots]
        needed = {slot.prompt for slot in self._running} | {prompt for prompt, _ in self._ready}
        prompts = close_gaps([prompt in needed for prompt in self._prompts])
        self._prompts = [self._prompts[place] for place in prompts]
        self._cache.keep(slots, prompts)
        self._sizes = None

    def step(self, ids: Tensor) -> Tensor:
        self._sizes = self._sizes or self._lay_out()
        sizes = self._sizes._replace(completion_length=1 + max(slot.place for slot in self._running))
        if self._has_fixed_shapes:
            sizes = sizes.in_buckets(self._capacity)
        self._cache.clear_up_to(sizes.completion_length)

        key = "model", sizes, self._has_axes
        forward = partial(self._forward, sizes, self._has_axes)
        # Inference mode makes each small operation cheaper. A graph has no need of that, and autocast would stop
        # keeping its casts.
        is_plain = self._policy.hardware.dtype == torch.float32 and not self._has_fixed_shapes
        with torch.inference_mode() if is_plain else nullcontext():
            hidden = self._graphs.run(key, forward, with_rows(ids, sizes.completions), rehearsal=self._rehearsal)

        places, last_places = self._table[:2]
        places.add_(1).clamp_(max=last_places)
        for slot in self._running:
            slot.place = min(slot.place + 1, slot.last_place)
        return hidden[: len(ids)]

    def _lay_out(self) -> Sizes:
        """Tell the device which completion is where. A free slot reads one token of its own, and nobody its result."""
        sizes = self._capacity._replace(
            completions=len(self._running),
            prompts=len(self._prompts),
            group_size=max(Counter(slot.prompt for slot in self._running).values()),
            prompt_length=max(prompt.length for prompt in self._prompts) - self._capacity.prefix_length,
        )
        if self._has_fixed_shapes:
            if self._waiting or self._ready:  # The slots will be full again at once, so no other graph would pay.
                sizes = sizes._replace(completions=self._capacity.completions, prompts=self._capacity.prompts)
            sizes = sizes.in_buckets(self._capacity)

        table, slot_of_seat = np.zeros(self._table.shape, np.int64), np.zeros(self._slot_of_seat.shape, np.int64)
        next_seats = {prompt: place * sizes.group_size for place, prompt in enumerate(self._prompts)}
        for number, slot in enumerate(self._running):
            prompt, seat = slot.prompt, next_seats[slot.prompt]
            next_seats[prompt] += 1
            table[:, number] = slot.place, slot.last_place, prompt.length, prompt.next_position, seat
            slot_of_seat[seat] = number
        self._table.copy_(upload(table, self._device))
        self._slot_of_seat.copy_(upload(slot_of_seat, self._device))
        return sizes

    def _forward(self, sizes: Sizes, has_axes: bool, ids: Tensor) -> Tensor:
        """A graph repeats this, so it may read no attribute that changes during the wave, but only tensors."""
        places, _, prompt_lengths, first_positions, seat_of_slot = self._table[:, : sizes.completions]
        is_long = axes = None
        if (longest_short_input := self._policy.longest_short_input) is not None:
            is_long = prompt_lengths >= longest_short_input
        if has_axes:
            axes = (first_positions + places)[:, None].expand(-1, AXES)
        seating = Seating(sizes.prompts, self._slot_of_seat[: sizes.prompts * sizes.group_size], seat_of_slot)
        mixer = StepMixer(self._cache, sizes, seating, prompt_lengths, places)
        return self._policy.hidden_states(Tokens(ids, prompt_lengths + places, is_long, axes), mixer)

    @contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """A step that is run twice writes the same keys twice, but would advance a recurrent state twice."""
        self._cache.is_rehearsal.fill_(True)
        try:
            yield
        finally:
            self._cache.is_rehearsal.fill_(False)


class StockRunner:
    """For models that keep their own attention or state: one prompt, whose cache is copied per completion."""

    def __init__(self, policy: Policy, drafts: SharedPrompt) -> None:
        self.slots = len(drafts)
        self._policy = policy
        self._waiting = drafts
        self._backbone = policy.decoder
        self._accepted = inspect.signature(self._backbone.forward).parameters
        # The name differs between models and between versions of transformers.
        self._cache_name = next((n for n in ("cache", "cache_params") if n in self._accepted), "past_key_values")
        self._cache: Any = None
        self._position = 0

    def admit(self) -> list[tuple[Draft, Tensor]]:
        drafts, self._waiting = self._waiting, []
        if not drafts:
            return []
        tokens = self._policy.tokens_of(prompts_row(self._policy, [drafts[0].request.prompt]))
        output = self._policy.run_decoder(tokens, None, use_cache=True)
        self._cache = getattr(output, self._cache_name)
        self._position = len(tokens.ids) if tokens.axes is None else 1 + int(tokens.axes[-1].amax())
        self.keep([0] * len(drafts))
        return [(draft, output.last_hidden_state[0, -1]) for draft in drafts]

    def keep(self, slots: list[int]) -> None:
        if slots:
            self._cache.reorder_cache(upload(np.array(slots), self._policy.hardware.device))

    def step(self, ids: Tensor) -> Tensor:
        inputs = {"input_ids": ids[:, None], "use_cache": True, self._cache_name: self._cache}
        if "position_ids" in self._accepted:
            inputs["position_ids"] = torch.full_like(ids[:, None], self._position)
        output = self._backbone(**inputs)
        self._position += 1
        self._cache = getattr(output, self._cache_name)
        hidden: Tensor = output.last_hidden_state[:, -1]
        return hidden
