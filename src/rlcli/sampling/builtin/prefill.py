"""Run prompts through the model as one prefix tree, and keep what each layer needs to go on from their ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rlcli.models.attention import Convolve, Scan
from rlcli.models.kernels import LayerOptions
from rlcli.models.policy import Policy
from rlcli.models.recurrence import scan_with_path_states
from rlcli.models.row_mixer import RowMixer
from rlcli.models.rows import Row, Segment, Tokens, build_row
from rlcli.sampling.builtin.cache import Cache
from rlcli.sampling.builtin.tensors import upload
from rlcli.types import ModelInput


@dataclass(eq=False)
class Prefilled:
    """What a completion starts from, besides its prompt's keys and values."""

    length: int
    next_position: int  # The rotary one. An image may take up fewer positions than tokens.
    has_axes: bool
    hidden: Tensor
    states: list[Tensor]


def prefill(policy: Policy, prompts: Sequence[ModelInput], cache: Cache, first_place: int) -> list[Prefilled]:
    """Their keys and values go into the cache's prompts, from `first_place` on."""
    row = prompts_row(policy, prompts)
    tokens = policy.tokens_of(row)
    # A prefix in the cache is not computed again, unless a recurrent layer needs its state after it.
    known = cache.capacity.prefix_length if cache.layers and not cache.states else 0
    mixer = _PrefillMixer(policy, row, tokens, cache, first_place, known)
    hidden = policy.hidden_states(tokens.map(lambda values: values[known:]), mixer)

    last_places = upload(np.array([path[-1] for path in row.paths]), row.ids.device)
    last_hidden = hidden.index_select(0, last_places - known)
    lengths = next_positions = [len(prompt.ids) for prompt in prompts]
    if tokens.axes is not None:
        next_positions = (1 + tokens.axes[last_places].amax(-1)).tolist()
    return [
        Prefilled(length, position, tokens.axes is not None, last_hidden[n], [state[n] for state in mixer.states])
        for n, (length, position) in enumerate(zip(lengths, next_positions, strict=True))
    ]


def prompts_row(policy: Policy, prompts: Sequence[ModelInput]) -> Row:
    def may_share(before: ModelInput, prompt: ModelInput) -> bool:
        if before.images or prompt.images:
            return before == prompt
        return policy.is_long(len(before.ids) + 1) == policy.is_long(len(prompt.ids) + 1)

    joins = [False, *(may_share(*pair) for pair in pairwise(prompts))]
    segments = [Segment(prompt.ids, [], prompt.images, shares) for prompt, shares in zip(prompts, joins, strict=True)]
    return build_row(segments, policy.hardware.device)


class _PrefillMixer(RowMixer):
    """The pass leaves out the row's first `known` tokens, whose keys and values are the cache's prefix."""

    def __init__(self, policy: Policy, row: Row, tokens: Tokens, cache: Cache, first_place: int, known: int) -> None:
        assert policy.kernels
        super().__init__(row, tokens, policy.kernels)
        self._cache = cache
        self._known = known
        self._places = slice(first_place, first_place + len(row.paths))
        rests = [path[cache.capacity.prefix_length :] for path in row.paths]
        longest = max(map(len, rests))
        self._rests = upload(np.stack([np.pad(rest, (0, longest - len(rest))) for rest in rests]), row.ids.device)
        self.states: list[Tensor] = []  # Of a hybrid's convolutions and scans, in the order of their calls.

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        if layer not in self._cache.layers:
            self._cache.add_layer(layer, key, value)
        cache = self._cache.layers[layer]
        if self._known:
            query = pad(query, (0, 0, 0, 0, self._known, 0))
            key = torch.cat([cache.prefix.keys[0].transpose(0, 1), key])
            value = torch.cat([cache.prefix.values[0].transpose(0, 1), value])
        for kept, states in zip(cache.prompts, (key, value), strict=True):
            kept[self._places, :, : self._rests.shape[1]] = states[self._rests].transpose(1, 2)
        return super().attend(layer, query, key, value, options)[self._known :]

    def convolve(self, convolve: Convolve, inputs: Tensor, reach: int) -> Tensor:
        # Before a prompt's start are zeros, for which the place after the row's end stands.
        recent = [np.pad(path, (reach, 0), constant_values=len(inputs))[-reach:] for path in self._row.paths]
        self.states.append(pad(inputs, (0, 0, 0, 1))[upload(np.stack(recent), inputs.device)])
        return super().convolve(convolve, inputs, reach)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        output, states = scan_with_path_states(scan, inputs, self._row)
        self.states.append(states)
        return output
