"""The learner's metrics, as means over tokens."""

from collections import defaultdict

import torch
from torch import Tensor

from rlcli.parallel.world import World
from rlcli.training.micro_batch import MicroBatch
from rlcli.types import Metrics


class TokenTally:
    """Means over the sampled tokens of a step, on all processes."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._recent: dict[str, Tensor] = {}  # A sum and a count each, on the device until they are needed.
        self._totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def add(self, name: str, values: Tensor, batch: MicroBatch) -> None:
        """NaN values are left out."""
        values = values.detach().float()
        counts = batch.is_sampled & ~values.isnan()
        self._recent[name] = self._recent.get(name, 0) + torch.stack([values.where(counts, 0.0).sum(), counts.sum()])

    def end_update(self) -> Metrics:
        """The means of what all processes have added since the last update."""
        recent: dict[str, Tensor] = {}
        for theirs in self._world.gather({name: pair.cpu().double() for name, pair in self._recent.items()}):
            for name, pair in theirs.items():
                recent[name] = recent.get(name, 0) + pair
                self._totals[name] += pair
        self._recent = {}
        return _means(recent)

    def end_step(self) -> Metrics:
        means = _means(self._totals)
        self._totals.clear()
        return means


def _means(pairs: dict[str, Tensor]) -> Metrics:
    return {name: (total / count).item() for name, (total, count) in pairs.items() if count}
