"""The keys, values and recurrent states of running completions, and one token's attention over them.

A completion's keys come in three parts: the prefix that all prompts share, the rest of its prompt, and its own. The
first two are held once, and one product reads them for all their completions. One softmax spans all three.

Axes: N completions, H key-value heads, R query heads for each of those, L tokens, D head size.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlcli.models.attention import Convolve, Scan
from rlcli.models.kernels import LayerOptions, soft_cap, softmax_with_sinks
from rlcli.sampling.builtin.sizes import Sizes, aligned
from rlcli.sampling.builtin.tensors import Moves


class Part(NamedTuple):
    """Each is (prompts or completions, H, L, D)."""

    keys: Tensor
    values: Tensor


class LayerCache(NamedTuple):
    prefix: Part
    prompts: Part
    own: Part


class Cache:
    """Its tensors never move, as graphs hold their addresses. What is in use is at the front of each."""

    def __init__(self, capacity: Sizes, device: torch.device) -> None:
        self.capacity = capacity
        self.layers: dict[nn.Module, LayerCache] = {}
        self.states: list[Tensor] = []  # Of a hybrid's convolutions and scans, in the order of their calls.
        self.is_rehearsal = torch.zeros((), dtype=torch.bool, device=device)  # Then a step leaves the states alone.
        self._device = device
        self._cleared = 0

    def add_layer(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """From the first prefill, whose tensors are (tokens, H, D) and begin with the prefix."""
        sizes, pair = self.capacity, (key, value)
        prefix = [states[None, : sizes.prefix_length].transpose(1, 2) for states in pair]
        self.layers[layer] = LayerCache(
            Part(*(states.clone(memory_format=torch.contiguous_format) for states in prefix)),
            Part(*(s.new_zeros(sizes.prompts, s.shape[1], sizes.prompt_length, s.shape[2]) for s in pair)),
            Part(*(s.new_empty(sizes.completions, s.shape[1], sizes.completion_length, s.shape[2]) for s in pair)),
        )

    def clear_up_to(self, length: int) -> None:
        """A masked key has a weight of 0, but that times a NaN in fresh memory is NaN.

        Clearing only what is reached leaves the rest of a CPU's pages untouched.
        """
        if length > self._cleared:
            fresh = slice(self._cleared, aligned(length))
            for layer in self.layers.values():
                for states in layer.own:
                    states[:, :, fresh].zero_()
            self._cleared = fresh.stop

    def start(self, slots: slice, states: list[Tensor]) -> None:
        """These completions go on from one prompt's recurrent states."""
        if not self.states:
            self.states = [state.new_zeros(self.capacity.completions, *state.shape) for state in states]
        for ours, state in zip(self.states, states, strict=True):
            ours[slots].copy_(state)

    def keep(self, slots: list[int], prompts: list[int]) -> None:
        own = (states[:, :, : self._cleared] for layer in self.layers.values() for states in layer.own)
        Moves(slots, self._device).apply([*own, *self.states])
        Moves(prompts, self._device).apply(states for layer in self.layers.values() for states in layer.prompts)


@dataclass(frozen=True)
class Seating:
    """Lays out the completions by prompt, with equally many seats for each. An empty seat repeats any completion."""

    prompts: int
    slot_of_seat: Tensor
    seat_of_slot: Tensor

    def by_head(self, heads: int) -> tuple[Tensor, Tensor]:
        """The indices that reorder (N, H) as (prompts, H, seats), and back. Products then need no other copy."""
        seats, head = len(self.slot_of_seat) // self.prompts, torch.arange(heads, device=self.slot_of_seat.device)
        there = self.slot_of_seat.view(self.prompts, 1, seats) * heads + head[:, None]
        prompt, seat = self.seat_of_slot[:, None] // seats, self.seat_of_slot[:, None] % seats
        return there.flatten(), ((prompt * heads + head) * seats + seat).flatten()


class StepMixer:
    """For one pass over one token of each completion. It reads nothing on the host, so a graph can repeat it."""

    def __init__(self, cache: Cache, sizes: Sizes, seating: Seating, prompt_lengths: Tensor, places: Tensor) -> None:
        """`places` are those of the tokens within their completions."""
        self._cache = cache
        self._sizes = sizes
        self._prompt_lengths = prompt_lengths
        self._places = places
        self._slots = torch.arange(sizes.completions, device=places.device)
        self._seatings = [seating]
        if sizes.prefix_length:
            self._seatings.insert(0, Seating(1, self._slots, self._slots))
        self._states: Iterator[Tensor] = (state[: sizes.completions] for state in cache.states)
        self._orders: dict[int, list[tuple[Tensor, Tensor]]] = {}  # By the number of heads.
        self._masks: dict[tuple[int | None, int | None], Tensor] = {}  # By window and chunk.

    def convolve(self, convolve: Convolve, inputs: Tensor, reach: int) -> Tensor:
        state = next(self._states)
        recent = torch.cat([state, inputs[:, None]], dim=1)
        self._store(state, recent[:, 1:])
        return convolve(recent)[:, -1]

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        state = next(self._states)
        output, new = scan([values[:, None] for values in inputs], state)
        self._store(state, new)
        return output[:, 0]

    def _store(self, state: Tensor, new: Tensor) -> None:
        torch.where(self._cache.is_rehearsal, state, new.to(state.dtype), out=state)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """The first axis of each product is completions or prompts, times H."""
        cache, sizes = self._cache.layers[layer], self._sizes
        completions, heads = key.shape[:2]
        cache.own.keys[self._slots, :, self._places] = key
        cache.own.values[self._slots, :, self._places] = value
        own = _front(cache.own, completions, sizes.completion_length)
        shared = [_front(cache.prompts, sizes.prompts, sizes.prompt_length)]
        if sizes.prefix_length:
            shared.insert(0, _front(cache.prefix, 1, sizes.prefix_length))
        if heads not in self._orders:
            self._orders[heads] = [seating.by_head(heads) for seating in self._seatings]
        orders = self._orders[heads]

        query = query.reshape(completions * heads, -1, query.shape[-1])
        parts = [_seated(_scores, query, part.keys, *order) for part, order in zip(shared, orders, strict=True)]
        parts.append(_scores(query, own.keys))
        weights = self._softmax(torch.cat(parts, dim=-1).unflatten(0, (completions, heads)), options)

        *of_shared, of_own = weights.flatten(0, 1).to(value.dtype).split([part.shape[-1] for part in parts], dim=-1)
        output = torch.bmm(of_own, own.values)
        for of_part, part, order in zip(of_shared, shared, orders, strict=True):
            output += _seated(torch.bmm, of_part, part.values, *order)
        return output.view(completions, -1, output.shape[-1])

    def _softmax(self, scores_NHRL: Tensor, options: LayerOptions) -> Tensor:
        if (options.window, options.chunk) not in self._masks:
            self._masks[options.window, options.chunk] = self._mask(options)
        mask = self._masks[options.window, options.chunk]
        if options.softcap:
            scores_NHRL = soft_cap(scores_NHRL * options.scale, options.softcap) + mask
        else:
            torch.add(mask, scores_NHRL, alpha=options.scale, out=scores_NHRL)
        return softmax_with_sinks(scores_NHRL, options.sinks)

    def _mask(self, options: LayerOptions) -> Tensor:
        sizes, device = self._sizes, self._places.device
        prompt_lengths, position = self._prompt_lengths[:, None], (self._prompt_lengths + self._places)[:, None]
        of_prompt = torch.arange(sizes.prefix_length + sizes.prompt_length, device=device)
        of_own = prompt_lengths + torch.arange(sizes.completion_length, device=device)
        # What lies beyond a prompt's end gets a position that no token sees.
        key_positions = torch.cat([torch.where(of_prompt < prompt_lengths, of_prompt, position + 1), of_own], dim=1)
        is_hidden = key_positions > position
        if options.window:
            is_hidden |= key_positions <= position - options.window
        if options.chunk:
            is_hidden |= key_positions < position - position % options.chunk
        return torch.zeros_like(is_hidden, dtype=torch.float32).masked_fill_(is_hidden, -torch.inf)[:, None, None]


def _front(part: Part, count: int, length: int) -> Part:
    """Views of what is in use, with the first two axes as one."""
    return Part(part.keys[:count, :, :length].flatten(0, 1), part.values[:count, :, :length].flatten(0, 1))


def _seated(
    times: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor, there: Tensor, back: Tensor
) -> Tensor:
    """Multiply the rows of each completion with the matrix of its prompt."""
    product = times(left.index_select(0, there).view(len(right), -1, left.shape[-1]), right)
    return product.view(len(there), -1, product.shape[-1]).index_select(0, back)


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    """In float32, as a flash kernel has them. Qwen2's reach thousands, where bfloat16 has steps of 8 or more."""
    if query.dtype == torch.float32:
        return torch.bmm(query, keys.mT)
    with torch.autocast(query.device.type, enabled=False):
        if query.is_cuda:  # This needs no float32 copy of the cache.
            return torch.bmm(query, keys.mT, out_dtype=torch.float32)
        return torch.bmm(query.float(), keys.mT.float())
