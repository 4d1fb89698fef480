"""Run the model one token at a time for many completions, computing each prompt once."""

import inspect
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlcli.models.attention import Convolve, Scan
from rlcli.models.kernels import LayerOptions, soft_cap, softmax_with_sinks
from rlcli.models.policy import Policy
from rlcli.models.row_mixer import RowMixer
from rlcli.models.rows import Row, Segment, Tokens, build_row
from rlcli.models.vision import AXES
from rlcli.sampling.protocol import Request

SharedPrompt = list[Request]  # Requests that have the same prompt.


class ModelRunner(Protocol):
    """Each method that returns a tensor gives one hidden state per unfinished completion."""

    def prefill(self) -> Tensor: ...

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows only, in this order."""

    def step(self, ids: Tensor) -> Tensor: ...


@dataclass
class _LayerCache:
    """Axes: P prompts, N completions, H key-value heads, L prompt tokens, T completion tokens, D head size."""

    prompt_keys_PHLD: Tensor
    prompt_values_PHLD: Tensor
    keys_NHTD: Tensor
    values_NHTD: Tensor


def _prompts_row(policy: Policy, wave: Sequence[SharedPrompt]) -> tuple[Row, Tokens]:
    prompts = [alike[0].prompt for alike in wave]
    row = build_row([Segment(prompt.ids, [], prompt.images) for prompt in prompts], policy.hardware.device)
    return row, policy.tokens_of(row)


def _next_positions(tokens: Tokens, places: Tensor) -> Tensor:
    """The rotary positions after these places. An image may take up fewer positions than tokens."""
    return 1 + (tokens.positions[places] if tokens.axes is None else tokens.axes[places].amax(-1))


class _Prefill(RowMixer):
    """Runs a row of prompts, and keeps what each layer needs to go on from their ends."""

    def __init__(self, policy: Policy, row: Row, tokens: Tokens) -> None:
        assert policy.kernels
        super().__init__(row, tokens, policy.kernels)
        self._lengths = row.sequences.query_lengths
        self.keys_and_values: dict[nn.Module, list[Tensor]] = {}
        self.states: list[Tensor] = []  # Of a hybrid's convolutions and scans, in the order of their calls.

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        self.keys_and_values[layer] = [self._by_prompt(states).transpose(1, 2).contiguous() for states in (key, value)]
        return super().attend(layer, query, key, value, options)

    def convolve(self, convolve: Convolve, inputs: Tensor, reach: int) -> Tensor:
        self.states.append(torch.stack([pad(own, (0, 0, reach, 0))[-reach:] for own in inputs.split(self._lengths)]))
        return super().convolve(convolve, inputs, reach)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        by_prompt = zip(*(values[None].split(self._lengths, dim=1) for values in inputs), strict=True)
        outputs, states = zip(*(scan(own, None) for own in by_prompt), strict=True)
        self.states.append(torch.cat(states))
        return torch.cat(outputs, dim=1)[0]

    def _by_prompt(self, states: Tensor) -> Tensor:
        """Padded on the left, so that a window ends at the same place for all prompts."""
        return pad_sequence(list(states.split(self._lengths)), batch_first=True, padding_side="left")


class SharedPromptRunner:
    """The completions of a prompt all read one copy of its keys and values. It is the `Mixer` of its own steps."""

    def __init__(self, policy: Policy, wave: Sequence[SharedPrompt], max_tokens: int) -> None:
        self._policy = policy
        self._wave = wave
        self._max_tokens = max_tokens
        self._group_size = max(map(len, wave))
        self._caches: dict[nn.Module, _LayerCache] = {}
        self._states: deque[Tensor] = deque()  # Each recurrent layer takes its state from the front, and adds the new.
        self._length = 0
        device = policy.hardware.device
        self._prompt_lengths = torch.tensor([len(alike[0].prompt.ids) for alike in wave], device=device)
        slots = [p * self._group_size + n for p, alike in enumerate(wave) for n in range(len(alike))]
        self._slot_of = torch.tensor(slots, device=device)
        self._prompt_of = self._slot_of // self._group_size
        self._masks: dict[tuple[int | None, int | None], Tensor] = {}  # By window and chunk, for the current token.

    def prefill(self) -> Tensor:
        row, tokens = _prompts_row(self._policy, self._wave)
        mixer, last_places = _Prefill(self._policy, row, tokens), self._prompt_lengths.cumsum(0) - 1
        hidden = self._policy.hidden_states(tokens, mixer)
        for layer, of_prompts in mixer.keys_and_values.items():
            own = [s.new_empty(len(self._prompt_of), s.shape[1], self._max_tokens, s.shape[3]) for s in of_prompts]
            self._caches[layer] = _LayerCache(*of_prompts, *own)
        self._states.extend(state[self._prompt_of] for state in mixer.states)
        self._first_axes = None if tokens.axes is None else _next_positions(tokens, last_places)
        self._is_long = None if tokens.is_long is None else tokens.is_long[last_places]
        return hidden[last_places][self._prompt_of]

    def keep(self, rows: list[int]) -> None:
        self._prompt_of, self._slot_of = self._prompt_of[rows], self._slot_of[rows]
        for _ in range(len(self._states)):
            self._states.append(self._states.popleft()[rows])
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        if moves and self._length:
            new, old = torch.tensor(moves, device=self._prompt_of.device).unbind(1)
            for cache in self._caches.values():
                for states in (cache.keys_NHTD, cache.values_NHTD):
                    states[new, :, : self._length] = states[old, :, : self._length]

    def step(self, ids: Tensor) -> Tensor:
        tokens = Tokens(ids, self._prompt_lengths[self._prompt_of] + self._length)
        if self._first_axes is not None:
            tokens = replace(tokens, axes=(self._first_axes[self._prompt_of, None] + self._length).expand(-1, AXES))
        if self._is_long is not None:
            tokens = replace(tokens, is_long=self._is_long[self._prompt_of])
        self._length += 1
        self._masks = {}
        return self._policy.hidden_states(tokens, self)

    def convolve(self, convolve: Convolve, inputs: Tensor, reach: int) -> Tensor:
        recent = torch.cat([self._states.popleft(), inputs[:, None]], dim=1)
        self._states.append(recent[:, 1:])
        return convolve(recent)[:, -1]

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        output, state = scan([values[:, None] for values in inputs], self._states.popleft())
        self._states.append(state)
        return output[:, 0]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """One softmax over the prompt's keys and the completion's own. R is query heads per key head."""
        cache, rows, length = self._caches[layer], len(query), self._length
        cache.keys_NHTD[:rows, :, length - 1] = key
        cache.values_NHTD[:rows, :, length - 1] = value
        query_NHRD = query.unflatten(1, (key.shape[1], -1))

        prompt_scores = self._times_own_prompt(query_NHRD, cache.prompt_keys_PHLD.mT, _float32_product)
        own_scores = _float32_product(query_NHRD, cache.keys_NHTD[:rows, :, :length].mT)
        scores = soft_cap(torch.cat([prompt_scores, own_scores], dim=-1) * options.scale, options.softcap)
        scores += self._mask(options, scores.shape[-1])

        weights = softmax_with_sinks(scores, options.sinks).to(value.dtype)
        from_prompt = self._times_own_prompt(weights[..., :-length], cache.prompt_values_PHLD, torch.matmul)
        return (from_prompt + weights[..., -length:] @ cache.values_NHTD[:rows, :, :length]).flatten(1, 2)

    def _mask(self, options: LayerOptions, keys: int) -> Tensor:
        if (options.window, options.chunk) not in self._masks:
            reach_N = self._prompt_lengths[self._prompt_of] + self._length
            if options.chunk:
                reach_N = (reach_N - 1) % options.chunk + 1
            distance = torch.arange(keys - 1, -1, -1, device=reach_N.device)
            is_seen = distance < reach_N.clamp(max=options.window or keys)[:, None, None, None]
            self._masks[options.window, options.chunk] = torch.where(is_seen, 0.0, -torch.inf)
        return self._masks[options.window, options.chunk]

    def _times_own_prompt(
        self, left_NHRX: Tensor, right_PHXY: Tensor, times: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Lay out the completions by prompt, so that one product serves a whole group without copying its prompt."""
        prompts, repeats = len(right_PHXY), left_NHRX.shape[2]
        slots = left_NHRX.new_zeros(prompts * self._group_size, *left_NHRX.shape[1:]).index_copy_(
            0, self._slot_of, left_NHRX
        )
        grouped_PHGRX = slots.unflatten(0, (prompts, -1)).transpose(1, 2)
        product_PHGRY: Tensor = times(grouped_PHGRX.flatten(2, 3), right_PHXY).unflatten(2, (-1, repeats))
        return product_PHGRY.transpose(1, 2).flatten(0, 1).index_select(0, self._slot_of)


def _float32_product(left: Tensor, right: Tensor) -> Tensor:
    """Attention scores as a flash kernel has them. Qwen2's reach thousands, where bfloat16 has steps of 8 or more."""
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cuda and left.dtype != torch.float32:  # This needs no float32 copy of the cache.
            product = torch.bmm(left.flatten(0, 1), right.flatten(0, 1), out_dtype=torch.float32)
            return product.view(*left.shape[:-1], -1)
        return left.float() @ right.float()


class StockRunner:
    """For models that keep their own attention or state: one prompt, whose cache is copied per completion."""

    def __init__(self, policy: Policy, requests: SharedPrompt) -> None:
        self._policy = policy
        self._requests = requests
        self._backbone = policy.decoder
        self._accepted = inspect.signature(self._backbone.forward).parameters
        # The name differs between models and between versions of transformers.
        self._cache_name = next((n for n in ("cache", "cache_params") if n in self._accepted), "past_key_values")
        self._cache: Any = None
        self._position = 0

    def prefill(self) -> Tensor:
        _, tokens = _prompts_row(self._policy, [self._requests])
        output = self._policy.run_decoder(tokens, None, use_cache=True)
        self._cache = getattr(output, self._cache_name)
        self._position = int(_next_positions(tokens, torch.tensor(-1)))
        self.keep([0] * len(self._requests))
        hidden: Tensor = output.last_hidden_state[:, -1]
        return hidden.expand(len(self._requests), -1)

    def keep(self, rows: list[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self._policy.hardware.device))

    def step(self, ids: Tensor) -> Tensor:
        inputs = {"input_ids": ids[:, None], "use_cache": True, self._cache_name: self._cache}
        if "position_ids" in self._accepted:
            inputs["position_ids"] = torch.full_like(ids[:, None], self._position)
        output = self._backbone(**inputs)
        self._position += 1
        self._cache = getattr(output, self._cache_name)
        hidden: Tensor = output.last_hidden_state[:, -1]
        return hidden
