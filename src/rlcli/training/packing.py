"""Pack an update's samples into rows, each of which is one forward pass. Nothing is cut or dropped.

Sorted by their tokens, samples are the leaves of a prefix tree from left to right. Any run of them is a row, which
computes each of its prefixes once. So packing is choosing where to cut, and a cut costs the prefix that the two rows
would have shared.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlcli.models.rows import common_length
from rlcli.types import ModelInput, Sample

Piece = list[Sample]  # Samples that may share any start that they have in common.
Pack = list[Piece]  # What goes into one row.
Cuts = list[int]  # Where each row begins among the sorted samples, and where the last one ends.

# Attending to this many keys costs a token about as much as the rest of the model: 6 x a typical hidden size.
KEYS_PER_TOKEN_COST = 12_000
# Attention copies the keys of a shared prefix for each sample, one layer at a time. This bounds those copies.
COPIED_KEYS_PER_TOKEN = 12
# Of the budget. Without this cost, nothing would favour few rows among cuts that repeat the same tokens.
ROW_COST = 0.01
BISECTIONS = 16


def shareable(samples: Iterable[Sample], is_long: Callable[[int], bool]) -> list[Piece]:
    """Sort out the samples in which equal tokens have equal states.

    Images all have the same tokens, so only the same prompt will do. Under LongRoPE, a long rollout has other keys.
    """
    pieces: dict[Hashable, Piece] = defaultdict(list)
    for sample in samples:
        prompt = sample.prompt
        with_images = (prompt.images, tuple(prompt.ids)) if prompt.images else None
        pieces[with_images, is_long(len(prompt.ids) + len(sample.ids))].append(sample)
    return list(pieces.values())


def pack_pieces(pieces: Sequence[Piece], budget: int, ranks: int = 1) -> list[Pack]:
    """The costliest pack comes first. Their number is a multiple of `ranks`, so some may be empty.

    A pack exceeds the budget only if it is a single sample that does.
    """
    leaves = _Leaves(pieces, budget)
    cuts = leaves.cheapest_cuts()
    count = ranks * max(1, math.ceil((len(cuts) - 1) / ranks))
    if ranks > 1 and leaves.samples:  # Repeating a prefix is free on a rank that would otherwise wait.
        cuts = min(cuts, leaves.even_cuts(count), key=lambda cuts: leaves.duration(cuts, ranks))
    packs = [leaves.pack(*run) for run in sorted(pairwise(cuts), key=lambda run: -leaves.cost(*run))]
    return packs + [[] for _ in range(count - len(packs))]


class _Leaves:
    """The sorted samples, with running sums that give the size and the cost of any run of them."""

    def __init__(self, pieces: Sequence[Piece], budget: int) -> None:
        self.samples: list[Sample] = []
        self._piece_of: list[int] = []
        self._row_cost = ROW_COST * budget
        sizes = []
        for number, piece in enumerate(pieces):
            samples = _sorted_by_tokens(piece)
            self.samples += samples
            self._piece_of += [number] * len(samples)
            for sample, common in zip(samples, [0, *map(_shared_length, samples, samples[1:])], strict=True):
                sizes.append((_path_length(sample), common, len(sample.ids) - 1))
        lengths, shared, completed = np.array(sizes, dtype=np.int64).reshape(-1, 3).T

        self._repeated = _path_cost(shared)  # By a row that begins with this sample.
        self._costs = _running_sum(_path_cost(lengths) - self._repeated)
        limits = [
            _reach(_running_sum(lengths - shared), budget - shared),
            _reach(_running_sum(completed), budget),  # Even if completions are alike, each token is scored.
            _reach(_running_sum(shared), COPIED_KEYS_PER_TOKEN * budget + shared),
        ]
        self._reach = np.minimum.reduce(limits)  # The furthest end of a row that begins with this sample.

    def cost(self, start: int, end: int) -> float:
        return float(self._repeated[start] + self._costs[end] - self._costs[start])

    def duration(self, cuts: Cuts, ranks: int) -> float:
        """Ranks take their rows side by side, and wait for the slowest."""
        costs = sorted((self.cost(*run) for run in pairwise(cuts)), reverse=True)
        return sum(costs[::ranks])

    def cheapest_cuts(self) -> Cuts:
        """Those that repeat least, by dynamic programming."""
        count = len(self.samples)
        earliest_starts = np.searchsorted(self._reach, np.arange(count + 1)).tolist()
        price = np.append(self._repeated + self._row_cost, 0)  # Of a cut here, and then of the best before it too.
        starts = [0] * (count + 1)
        for end in range(1, count + 1):
            earliest = earliest_starts[end]
            starts[end] = earliest + int(price[earliest:end].argmin())
            price[end] += price[starts[end]]
        cuts = [count]
        while cuts[-1]:
            cuts.append(starts[cuts[-1]])
        return cuts[::-1]

    def even_cuts(self, count: int) -> Cuts:
        """Into at most so many rows, of which the costliest costs as little as it can."""
        too_low, enough = 0.0, self._repeated.max() + self._costs[-1]
        best = _greedy_cuts(self._reach)
        for _ in range(BISECTIONS + count.bit_length()):
            cap = (too_low + enough) / 2
            cuts = _greedy_cuts(np.minimum(self._reach, _reach(self._costs, cap - self._repeated)))
            if len(cuts) - 1 <= count:
                best, enough = cuts, cap
            else:
                too_low = cap
        return best

    def pack(self, start: int, end: int) -> Pack:
        by_piece = groupby(range(start, end), key=self._piece_of.__getitem__)
        return [[self.samples[place] for place in places] for _, places in by_piece]


def _sorted_by_tokens(samples: Piece) -> Piece:
    """Joining each prompt to its completion takes longest, and matters only if one prompt goes on from another."""
    samples = sorted(samples, key=lambda sample: (sample.prompt.ids, sample.ids))
    prompts = [ids for ids, _ in groupby(sample.prompt.ids for sample in samples)]
    if any(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts)):
        samples.sort(key=lambda sample: sample.prompt.ids + sample.ids)
    return samples


def _shared_length(first: Sample, second: Sample) -> int:
    if first.prompt.ids == second.prompt.ids:
        common = len(first.prompt.ids) + common_length(first.ids, second.ids)
    else:
        common = common_length(first.prompt.ids + first.ids, second.prompt.ids + second.ids)
    return min(common, _path_length(first), _path_length(second))


def _path_length(sample: Sample) -> int:
    """A sample's last token predicts nothing, so it takes no place in the row."""
    return len(sample.prompt.ids) + len(sample.ids) - 1


def _path_cost(lengths: NDArray[Any]) -> NDArray[Any]:
    costs: NDArray[Any] = lengths + lengths**2 / (2 * KEYS_PER_TOKEN_COST)
    return costs


def _running_sum(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([[0], values.cumsum()])


def _reach(running_sum: NDArray[Any], room: NDArray[Any] | int) -> NDArray[Any]:
    """For each start, the furthest end up to which the sum stays within the room. One sample always fits."""
    ends = np.searchsorted(running_sum, running_sum[:-1] + room, side="right") - 1
    furthest: NDArray[Any] = np.maximum(ends, np.arange(1, len(running_sum)))
    return furthest


def _greedy_cuts(reach: NDArray[Any]) -> Cuts:
    cuts = [0]
    while cuts[-1] < len(reach):
        cuts.append(int(reach[cuts[-1]]))
    return cuts


def blank_sample(prompt_length: int, length: int, token: int = 0) -> Sample:
    """One of no weight."""
    zeros, never = np.zeros(length, dtype=np.float32), np.zeros(length, dtype=bool)
    return Sample(ModelInput([0] * prompt_length), [token] * length, 0, never, zeros, zeros, zeros, never)


def fullest_pack(prompt_length: int, groups: int, group_size: int, completion_length: int, budget: int) -> Pack:
    """Made-up samples that fill a row as far as any step can."""
    pack: Pack = []
    room = max(budget, prompt_length + completion_length - 1)
    while room >= prompt_length and len(pack) < groups:
        piece: Piece = []
        pack.append(piece)
        room -= prompt_length
        while not piece or (room and len(piece) < group_size):
            length = min(completion_length, room + 1)
            piece.append(blank_sample(prompt_length, length, token=len(piece) % 2))  # Or they would share it all.
            room -= length - 1
    return pack
