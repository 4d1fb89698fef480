"""Decide whether a server has taken the weights that it was sent.

In bfloat16 the trainer and vLLM differ by more than many steps of training do, so comparing their log-probs cannot
show a stale server. Two exact tests can:

- Checksums. Each replica reports what it holds. vLLM rewrites some weights on loading, so not every part of every
  model can match. But a part that has matched once must match at every later sync.
- A challenge, where the checksums prove nothing. If a replica's log-probs of a fixed text are the same bits as before,
  either the step was too small to show, or the replica is stale. Weights that were changed on purpose tell which:
  a replica that answers the same again is stale.

Those show that the server has the right weights. The probe also shows that it computes the right thing with them: the
server and the trainer both score the fixed text, and must roughly agree.
"""

import logging
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from rlcli.models.weights import GatheredPolicy
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.standalone.rlcli_checksums import Checksums
from rlcli.system.errors import RunError
from rlcli.types import ModelInput

log = logging.getLogger(__name__)

# The noise of a challenge, relative to a layer's inputs. It is far above rounding, and too small to overflow anything.
CHALLENGE_SIZE = 0.3

LIKELY_CAUSES = (
    "Likely causes: it acknowledged an update but ignored all or part of it (tied embeddings, or LoRA on a layer that "
    "it does not adapt), another client changed its weights, or it lost them while asleep. Its log may say which."
)

PROBE_TEXT = "Of 17 apples 9 were sold, so 8 are left.\nWhy is the sky blue? Air scatters light.\ndef f(x): return x"
PROBE_TOKENS, LISTED_TOKENS = 48, 12

# Mean absolute differences of log-probs.
FLOAT32_START_LIMIT, LOW_PRECISION_START_LIMIT = 0.02, 0.3
NOISE_FACTOR = 5
SMALLEST_LIMIT = 1e-3  # Noise in float32 is too small and too erratic to take a multiple of.

Answer = list[float]  # One replica's log-probs of the probe.


class OutOfSync(RunError):
    """The server does not compute what the trainer does."""


def _named(version: int) -> str:
    return "the warm start" if version < 0 else f"step {version}"


def stale(version: int, evidence: str) -> OutOfSync:
    return OutOfSync(f"vLLM is not running the weights of {_named(version)}: {evidence}. {LIKELY_CAUSES}")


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


class Reading(NamedTuple):
    """What each replica says of the probe."""

    scored: list[Answer]
    likeliest: list[list[dict[int, float]]]

    @property
    def answers(self) -> list[Answer]:
        return [answer + _values(listed) for answer, listed in zip(self.scored, self.likeliest, strict=True)]


class ProbeScores:
    """The trainer's log-probs of the probe with its present weights, computed once however many servers ask."""

    def __init__(self, policy: GatheredPolicy) -> None:
        self._policy = policy
        self._texts: dict[tuple[int, ...], list[float]] = {}
        self._next_tokens: dict[tuple[int, ...], dict[int, float]] = {}

    def of_text(self, tokens: list[int]) -> list[float]:
        if (key := tuple(tokens)) not in self._texts:
            self._texts[key] = self._policy.logprobs(tokens[:1], tokens[1:])
        return self._texts[key]

    def of_next_tokens(self, prompt: ModelInput, tokens: list[int]) -> list[float]:
        known = self._next_tokens.setdefault(tuple(prompt.ids), {})
        if missing := [token for token in tokens if token not in known]:
            known.update(zip(missing, self._policy.next_token_logprobs(prompt, missing), strict=True))
        return [known[token] for token in tokens]


class SyncProbe:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._tokens = tokens = connection.use.probe
        # Scoring a prompt beside running LoRA requests kills vLLM's CPU engine, so then we make ordinary requests.
        self._is_beside_rollouts = connection.use.versions_in_flight > 1
        # After these, the server lists its likeliest tokens. Text alone would not show a stale vision tower.
        self._prompts = [image_probe] if (image_probe := connection.use.image_probe) else []
        if self._is_beside_rollouts:
            self._prompts += [ModelInput(tokens[: math.ceil(len(tokens) * quarter / 4)]) for quarter in (1, 2, 3, 4)]

    def read(self, adapter: str | None = None) -> Reading:
        return Reading(self._scored(adapter), self._likeliest(adapter))

    def gap(self, reading: Reading, trainer: ProbeScores) -> float:
        """The mean absolute difference from the trainer's log-probs, where it is worst."""
        gaps = []
        if not self._is_beside_rollouts:
            gaps += [mean_gap(trainer.of_text(self._tokens), answer) for answer in reading.scored]
        if self._prompts:
            ours, first = [], reading.likeliest[0]  # Another replica may have listed other tokens.
            for prompt, tokens in zip(self._prompts, first, strict=True):
                ours += trainer.of_next_tokens(prompt, list(tokens))
            gaps.append(mean_gap(ours, _values(first)))
        return max(gaps)

    def _scored(self, adapter: str | None) -> list[Answer]:
        if self._is_beside_rollouts:
            return [[] for _ in self._replicas]
        first, rest = self._tokens[:1], self._tokens[1:]
        return [self._connection.logprobs(first, rest, replica, adapter) for replica in self._replicas]

    def _likeliest(self, adapter: str | None) -> list[list[dict[int, float]]]:
        ask = self._connection.likeliest_next
        return [
            [ask(prompt, LISTED_TOKENS, replica, adapter) for prompt in self._prompts] for replica in self._replicas
        ]

    @property
    def _replicas(self) -> range:
        return range(self._connection.facts.replicas)


def _values(likeliest: list[dict[int, float]]) -> Answer:
    return [value for tokens in likeliest for value in tokens.values()]


def mean_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return fmean(abs(our - their) for our, their in zip(ours, theirs, strict=True))


class GapCheck:
    """The first gap, measured before any update, is this run's noise floor."""

    def __init__(self) -> None:
        self._floor: float | None = None
        self._has_warned = False

    def judge(self, gap: float, version: int, is_float32: bool) -> None:
        if self._floor is None:
            limit = FLOAT32_START_LIMIT if is_float32 else LOW_PRECISION_START_LIMIT
            if not gap <= limit:
                raise OutOfSync(
                    f"Before any training, vLLM's log-probs differ from the trainer's by {gap:.3g} (limit {limit}). "
                    "Likely causes: it serves another revision or a quantised copy, `vllm.extra_args` change the "
                    "model, or vLLM computes this architecture differently. `trl.use_vllm: false` avoids all three."
                )
            self._floor = gap
            return
        if gap <= max(NOISE_FACTOR * self._floor, SMALLEST_LIMIT):
            return
        evidence = f"its log-probs differ from the trainer's by {gap:.3g}, where this run's noise is {self._floor:.3g}"
        if is_float32:
            raise stale(version, evidence)
        # In 16 bits the noise grows as a model becomes surer of itself, so this alone must not end a run.
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"vLLM took the weights of {_named(version)}, but {evidence}. Watch `sampler/logprob_gap`.")
