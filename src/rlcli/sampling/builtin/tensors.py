"""Change the sampler's tensors without making the host wait for the device."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """CUDA takes its own copy of unpinned memory before it returns, so the values need not outlive the call."""
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")


def with_rows(values: Tensor, rows: int) -> Tensor:
    """Filled up with zeros."""
    if len(values) == rows:
        return values
    return pad(values, (0, 0) * (values.dim() - 1) + (0, rows - len(values)))


def close_gaps(goes_on: list[bool]) -> list[int]:
    """The rows that go on, with the last ones moved into the gaps so that the others' caches stay put."""
    count = sum(goes_on)
    spare = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(spare) for row in range(count)]


class Moves:
    """Brings the `kept` rows of tensors to their front, in that order and in place."""

    def __init__(self, kept: list[int], device: torch.device) -> None:
        moves = [(new, old) for new, old in enumerate(kept) if new != old]
        self._rows = upload(np.array(list(zip(*moves, strict=True))), device).unbind() if moves else None

    def apply(self, tensors: Iterable[Tensor]) -> None:
        if self._rows:
            new, old = self._rows
            for values in tensors:
                values[new] = values[old]
