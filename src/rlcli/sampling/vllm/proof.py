"""Decide whether a server has taken the weights that it was sent. Nothing here rests on a tolerance.

In bfloat16 the trainer and vLLM differ by more than many steps of training do, so comparing their log-probs cannot
show a stale server. Two exact tests can:

- Checksums. Each replica reports what it holds. vLLM rewrites some weights on loading, so not every part of every
  model can match. But a part that has matched once must match at every later sync.
- A challenge, where the checksums prove nothing. If a replica's log-probs of a fixed text are the same bits as before,
  either the step was too small to show, or the replica is stale. Weights that were changed on purpose tell which:
  a replica that answers the same again is stale.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlcli.sampling.vllm.standalone.rlcli_checksums import Checksums
from rlcli.system.errors import RunError

# Against the size of a layer's inputs: far above rounding, and too small to overflow anything.
CHALLENGE_SIZE = 0.3

LIKELY_CAUSES = (
    "Likely causes: it acknowledged an update but ignored all or part of it (tied embeddings, or LoRA on a layer that "
    "it does not adapt), another client changed its weights, or it lost them while asleep. Its log may say which."
)

Answer = list[float]  # One replica's log-probs of the probe.


class OutOfSync(RunError):
    """The server does not compute what the trainer does."""


def stale(version: int, evidence: str) -> OutOfSync:
    return OutOfSync(f"vLLM is not running the weights of step {version}: {evidence}. {LIKELY_CAUSES}")


class ChecksumProof:
    """For one kind of weights, the base model's or the adapter's, over a whole run."""

    def __init__(self) -> None:
        self._comparable: set[str] = set()
        self._sent: Checksums | None = None
        self.has_changed = True  # The latest weights differ from those before them, as the server stores them.

    def judge(self, sent: Checksums, replicas: Sequence[Checksums], version: int) -> bool:
        """Whether the checksums prove the sync. Raises if they disprove it. With no replicas they cannot."""
        matching = [{part for part in sent if held.get(part) == sent[part]} for held in replicas]
        for number, parts in enumerate(matching):
            if wrong := sorted(self._comparable.union(*matching) - parts - _zeros(sent)):
                who = f"replica {number}" if len(replicas) > 1 else "it"
                raise stale(
                    version, f"{who} holds other values in {len(wrong)} of {len(sent)} parts, such as {wrong[0]}"
                )
        matched = set.intersection(*matching) if matching else set()
        self._comparable |= matched - _zeros(sent)

        before, self._sent = self._sent, sent
        changed = {part for part in sent if before is None or before[part] != sent[part]}
        self.has_changed = bool(changed)
        if before is None:  # A part that matches may have come from the model's files.
            return len(matched) == len(sent)
        return not changed or bool(changed & matched)


def _zeros(checksums: Checksums) -> set[str]:
    """Zeros match whatever vLLM does to them, which says nothing about other values."""
    return {part for part, value in checksums.items() if value == 0}


def check_adapter_is_applied(sent: Checksums, replicas: Sequence[Checksums], version: int) -> None:
    """vLLM loads an adapter whose names fit none of its layers without a word."""
    for held in replicas:
        if empty := sorted(_zeros(held) & (sent.keys() - _zeros(sent))):
            raise stale(version, f"it applies no adapter in {len(empty)} of {len(sent)} parts, such as {empty[0]}")


def repeating(before: Sequence[Answer], after: Sequence[Answer]) -> list[int]:
    """The replicas that gave the same bits twice."""
    return [number for number, (old, new) in enumerate(zip(before, after, strict=True)) if old == new]


def challenge(tensor: Tensor) -> Tensor:
    """A matrix with noise added. The run's own random numbers are left alone."""
    if tensor.dim() != 2 or not tensor.is_floating_point():
        return tensor
    generator = torch.Generator(tensor.device).manual_seed(tensor.numel())
    noise = torch.empty_like(tensor).normal_(0, CHALLENGE_SIZE / math.sqrt(tensor.shape[1]), generator=generator)
    return noise.add_(tensor)
