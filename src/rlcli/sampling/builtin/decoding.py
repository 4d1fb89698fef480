"""The loop that turns drafts into completions, and how it is paced on each kind of device.

The device runs a stretch of tokens on its own. The host then reads them all at once, ends each completion at its end
token, stop string or limit, drops what was drawn after that, and gives the free slots to waiting requests.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlcli.data.renderer import CompletionDecoder
from rlcli.models.head import Head
from rlcli.sampling.builtin.drawing import TokenDrawer
from rlcli.sampling.builtin.graphs import CudaRecorder, Graphs, Recorder
from rlcli.sampling.builtin.runners import Draft, ModelRunner
from rlcli.sampling.builtin.sizes import completions_bucket
from rlcli.sampling.builtin.tensors import close_gaps, upload, with_rows
from rlcli.system.errors import RunError


@dataclass(frozen=True)
class Pace:
    """It changes the tokens only by rounding."""

    tokens_per_read: int
    has_fixed_shapes: bool = False  # Sizes are rounded up to a few buckets.
    recorder: Callable[[], Recorder] | None = None  # Graphs need fixed shapes.


# A GPU idles while the host reads or launches, and padding costs it little. On a CPU it is the other way round.
GPU_PACE = Pace(tokens_per_read=16, has_fixed_shapes=True, recorder=CudaRecorder)
CPU_PACE = Pace(tokens_per_read=1)


class Decoding:
    """Of one wave."""

    def __init__(
        self, runner: ModelRunner, drawer: TokenDrawer, head: Head, ends: CompletionDecoder, pace: Pace, graphs: Graphs
    ) -> None:
        self._runner = runner
        self._drawer = drawer
        self._head = head
        self._ends = ends
        self._pace = pace
        self._graphs = graphs
        self._running: list[Draft] = []

    def run(self) -> None:
        """Complete all of the runner's drafts."""
        hidden: list[Tensor] = []
        while hidden := hidden + self._admit():
            drawn, ids = self._stretch(torch.cat(hidden))
            by_draft = zip(self._running, drawn.tolist(), strict=True)  # The only wait for the device.
            kept = close_gaps([self._goes_on(draft, steps) for draft, steps in by_draft])
            if len(kept) < len(self._running):
                self._running = [self._running[slot] for slot in kept]
                self._runner.keep(kept)
                self._drawer.keep(kept)
                ids = upload(np.array([draft.ids[-1] for draft in self._running]), ids.device)
            hidden = [self._runner.step(ids)] if kept else []

    def _admit(self) -> list[Tensor]:
        """The hidden states of the drafts that join."""
        joined = self._runner.admit()
        for draft, _ in joined:
            self._running.append(draft)
            self._drawer.add(draft.request)
        return [hidden[None] for _, hidden in joined]

    def _stretch(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What each draft draws until the next read, as (drafts, steps, tokens, 2), and the last ids."""
        steps = min(self._pace.tokens_per_read, max(draft.limit - len(draft.ids) for draft in self._running))
        drawn = []
        for uniforms in self._drawer.uniforms(steps):
            drawn.append(self._draw(hidden, uniforms))
            ids = drawn[-1][:, 0, 0].long()
            self._drawer.remember(ids)
            if len(drawn) < steps:
                hidden = self._runner.step(ids)
        return torch.stack(drawn, dim=1), ids

    def _draw(self, hidden: Tensor, uniforms: Tensor) -> Tensor:
        def draw(hidden: Tensor, uniforms: Tensor) -> Tensor:
            return self._drawer.draw(self._head.logits(hidden), uniforms)

        rows = len(hidden)
        if self._pace.has_fixed_shapes:
            rows = completions_bucket(rows, self._runner.slots)
        return self._graphs.run(("draw", rows), draw, with_rows(hidden, rows), with_rows(uniforms, rows))[: len(hidden)]

    def _goes_on(self, draft: Draft, steps: list[list[list[float]]]) -> bool:
        """Add the steps to the draft, up to its end."""
        for (token, logprob), *likeliest in steps:
            if math.isnan(logprob):
                raise RunError("The model's logits are not finite. If it has diverged, lower `learning_rate`.")
            draft.ids.append(int(token))
            draft.logprobs.append(logprob)
            if likeliest:
                draft.likeliest.append([(int(other), value) for other, value in likeliest])
            if len(draft.ids) == draft.limit or self._ends.has_ended(draft.ids):
                return False
        return True
