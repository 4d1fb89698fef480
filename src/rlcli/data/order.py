"""Which task stands at each place of a run's endless stream. It follows from the place alone, so it needs no state."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from rlcli.data.task_set import TaskSet
from rlcli.system.seeds import Purpose, derive_seed


class Order:
    """Without shares, all rows form one dataset. With them, each dataset goes through epochs of its own."""

    def __init__(self, tasks: TaskSet, seed: int, shuffles: bool) -> None:
        self._datasets = [_Epochs(np.arange(len(tasks)), seed, shuffles)]
        self._shares = [1.0]
        if tasks.shares:
            numbers = np.unique(tasks.dataset_numbers).tolist()
            self._shares = [tasks.shares[tasks.labels[number]] for number in numbers]
            self._datasets = [
                _Epochs(np.flatnonzero(tasks.dataset_numbers == n), derive_seed(seed, Purpose.MIX, n), shuffles)
                for n in numbers
            ]

    def index_at(self, place: int) -> int:
        dataset, earlier = turn_at(place, self._shares)
        return self._datasets[dataset].index_at(earlier)


def turn_at(place: int, shares: Sequence[float]) -> tuple[int, int]:
    """The dataset whose turn it is, and how many turns it has had before.

    A dataset's turn number k is due at the time (k + 1/2) / share, and turns are taken in order of time. This is
    Sainte-Lague's way to share out seats, which keeps every count about as near to its share as whole numbers allow.
    """
    exact = [Fraction(str(share)) for share in shares]
    exact = [share / sum(exact) for share in exact]
    # By the time t, between t - n/2 and t + n/2 turns have been taken, so few are left to go through one by one.
    time = max(0, place - len(shares))
    counts = [math.floor(time * share + Fraction(1, 2)) for share in exact]
    while True:
        dataset = min(range(len(shares)), key=lambda number: (counts[number] + Fraction(1, 2)) / exact[number])
        if sum(counts) == place:
            return dataset, counts[dataset]
        counts[dataset] += 1


class _Epochs:
    def __init__(self, indices: NDArray[np.int64], seed: int, shuffles: bool) -> None:
        self._indices = self._in_order = indices
        self._seed = seed
        self._shuffles = shuffles
        self._epoch: int | None = None

    def index_at(self, place: int) -> int:
        epoch, within = divmod(place, len(self._indices))
        if self._shuffles and epoch != self._epoch:
            generator = np.random.default_rng(derive_seed(self._seed, Purpose.ORDER, epoch))
            self._epoch, self._in_order = epoch, self._indices[generator.permutation(len(self._indices))]
        return int(self._in_order[within])
