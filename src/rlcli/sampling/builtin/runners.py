"""Run the model one token at a time for many completions, computing each prompt once."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rlcli.models.attention import LayerOptions, soft_cap
from rlcli.models.policy import Policy
from rlcli.models.rows import Segment, build_row
from rlcli.sampling.protocol import Request

SharedPrompt = list[Request]  # Requests that have the same prompt.


class ModelRunner(Protocol):
    """Each method that returns a tensor gives one hidden state per unfinished completion."""

    def prefill(self) -> Tensor: ...

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows only, in this order."""

    def step(self, tokens: Tensor) -> Tensor: ...


@dataclass
class _LayerCache:
    """Axes: P prompts, N completions, H key-value heads, L prompt tokens, T completion tokens, D head size."""

    prompt_keys_PHLD: Tensor
    prompt_values_PHLD: Tensor
    keys_NHTD: Tensor
    values_NHTD: Tensor


class SharedPromptRunner:
    """The completions of a prompt all read one copy of its keys and values."""

    def __init__(self, policy: Policy, wave: Sequence[SharedPrompt], max_tokens: int) -> None:
        self._policy = policy
        self._prompts = [alike[0].prompt.ids for alike in wave]
        self._max_tokens = max_tokens
        self._group_size = max(map(len, wave))
        self._caches: dict[nn.Module, _LayerCache] = {}
        self._length = 0
        device = policy.hardware.device
        self._prompt_lengths = torch.tensor(list(map(len, self._prompts)), device=device)
        slots = [p * self._group_size + n for p, alike in enumerate(wave) for n in range(len(alike))]
        self._slot_of = torch.tensor(slots, device=device)
        self._prompt_of = self._slot_of // self._group_size
        self._masks: dict[int | None, Tensor] = {}  # By window, for the current token.

    def prefill(self) -> Tensor:
        row = build_row([Segment(prompt, []) for prompt in self._prompts], self._policy.hardware.device)
        kernel = self._policy.kernel
        assert kernel is not None

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
            lengths = row.sequences.query_lengths
            # Padded on the left, so that a window ends at the same place for all prompts.
            prompts = [
                pad_sequence(list(s.split(lengths)), batch_first=True, padding_side="left") for s in (key, value)
            ]
            own = [s.new_empty(len(self._prompt_of), s.shape[1], self._max_tokens, s.shape[2]) for s in (key, value)]
            self._caches[layer] = _LayerCache(*(s.transpose(1, 2).contiguous() for s in prompts), *own)
            return kernel(query, key, value, row.sequences, options)

        hidden = self._policy.hidden_states(row.ids, row.positions, attend)
        return hidden[self._prompt_lengths.cumsum(0) - 1][self._prompt_of]

    def keep(self, rows: list[int]) -> None:
        self._prompt_of, self._slot_of = self._prompt_of[rows], self._slot_of[rows]
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        if moves and self._length:
            new, old = torch.tensor(moves, device=self._prompt_of.device).unbind(1)
            for cache in self._caches.values():
                for states in (cache.keys_NHTD, cache.values_NHTD):
                    states[new, :, : self._length] = states[old, :, : self._length]

    def step(self, tokens: Tensor) -> Tensor:
        positions = self._prompt_lengths[self._prompt_of] + self._length
        self._length += 1
        self._masks = {}
        return self._policy.hidden_states(tokens, positions, self._attend)

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """One softmax over the prompt's keys and the completion's own. R is query heads per key head."""
        cache, rows, length = self._caches[layer], len(query), self._length
        cache.keys_NHTD[:rows, :, length - 1] = key
        cache.values_NHTD[:rows, :, length - 1] = value
        query_NHRD = query.unflatten(1, (key.shape[1], -1))

        prompt_scores = self._times_own_prompt(query_NHRD, cache.prompt_keys_PHLD.mT, _float32_product)
        own_scores = _float32_product(query_NHRD, cache.keys_NHTD[:rows, :, :length].mT)
        scores = soft_cap(torch.cat([prompt_scores, own_scores], dim=-1) * options.scale, options.softcap)
        if options.window not in self._masks:
            distance = torch.arange(scores.shape[-1] - 1, -1, -1, device=scores.device)
            reach_N = (self._prompt_lengths[self._prompt_of] + length).clamp(max=options.window or len(distance))
            self._masks[options.window] = torch.where(distance < reach_N[:, None, None, None], 0.0, -torch.inf)
        scores += self._masks[options.window]

        weights = scores.softmax(-1).to(value.dtype)
        from_prompt = self._times_own_prompt(weights[..., :-length], cache.prompt_values_PHLD, torch.matmul)
        return (from_prompt + weights[..., -length:] @ cache.values_NHTD[:rows, :, :length]).flatten(1, 2)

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
        self._backbone = policy.causal_lm.base_model
        self._accepted = inspect.signature(self._backbone.forward).parameters
        # The name differs between models and between versions of transformers.
        self._cache_name = next((n for n in ("cache", "cache_params") if n in self._accepted), "past_key_values")
        self._cache: Any = None
        self._position = 0

    def prefill(self) -> Tensor:
        hidden = self._forward(torch.tensor([self._requests[0].prompt.ids], device=self._policy.hardware.device))
        self.keep([0] * len(self._requests))
        return hidden.expand(len(self._requests), -1)

    def keep(self, rows: list[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self._policy.hardware.device))

    def step(self, tokens: Tensor) -> Tensor:
        return self._forward(tokens[:, None])

    def _forward(self, ids: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "use_cache": True, self._cache_name: self._cache}
        if "position_ids" in self._accepted:
            inputs["position_ids"] = self._position + torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        output = self._backbone(**inputs)
        self._position += ids.shape[1]
        self._cache = getattr(output, self._cache_name)
        hidden: Tensor = output.last_hidden_state[:, -1]
        return hidden
