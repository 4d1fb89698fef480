"""Check that vLLM and the trainer compute the same model: both score a fixed text, and must roughly agree.

`proof.py` shows that the server has the right weights. This shows that it does the right thing with them.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlcli.models.gathered import GatheredPolicy
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.proof import Answer, OutOfSync, stale

log = logging.getLogger(__name__)

PROBE_TEXT = "Of 17 apples 9 were sold, so 8 are left.\nWhy is the sky blue? Air scatters light.\ndef f(x): return x"
PROBE_TOKENS = 48

# Mean absolute differences of log-probs.
FLOAT32_START_LIMIT, LOW_PRECISION_START_LIMIT = 0.02, 0.3
NOISE_FACTOR = 5
SMALLEST_LIMIT = 1e-3  # Noise in float32 is too small and too erratic to take a multiple of.


@dataclass(frozen=True)
class Reading:
    answers: list[Answer]  # By replica.
    gap: float  # The mean absolute difference from the trainer's log-probs, on the worst replica.


class SyncProbe:
    def __init__(self, connection: Connection, policy: GatheredPolicy) -> None:
        self._connection = connection
        self._policy = policy
        self._tokens = tokens = connection.use.probe
        # Scoring a prompt beside running LoRA requests kills vLLM's CPU engine, so then we make ordinary requests.
        self._is_beside_rollouts = connection.use.versions_in_flight > 1
        self._prefixes = [tokens[: math.ceil(len(tokens) * quarter / 4)] for quarter in (1, 2, 3, 4)]

    def read(self) -> Reading:
        if not self._is_beside_rollouts:
            ours, answers = self._policy.logprobs(self._tokens[:1], self._tokens[1:]), self.answers()
            return Reading(answers, max(mean_gap(ours, answer) for answer in answers))
        likeliest = self._likeliest(adapter=None)
        ours = []
        for prefix, tokens in zip(self._prefixes, likeliest[0], strict=True):
            ours += self._policy.next_token_logprobs(prefix, list(tokens))
        answers = list(map(_values, likeliest))
        return Reading(answers, mean_gap(ours, answers[0]))  # Another replica may have listed other tokens.

    def answers(self, adapter: str | None = None) -> list[Answer]:
        if self._is_beside_rollouts:
            return list(map(_values, self._likeliest(adapter)))
        first, rest = self._tokens[:1], self._tokens[1:]
        return [self._connection.logprobs(first, rest, replica, adapter) for replica in self._replicas]

    def _likeliest(self, adapter: str | None) -> list[list[dict[int, float]]]:
        count = PROBE_TOKENS // len(self._prefixes)
        ask = self._connection.likeliest_next
        return [[ask(prefix, count, replica, adapter) for prefix in self._prefixes] for replica in self._replicas]

    @property
    def _replicas(self) -> range:
        return range(self._connection.facts.replicas)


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
            log.warning(f"vLLM took the weights of step {version}, but {evidence}. Watch `sampler/logprob_gap`.")


def _values(likeliest: list[dict[int, float]]) -> Answer:
    return [value for tokens in likeliest for value in tokens.values()]


def mean_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return fmean(abs(our - their) for our, their in zip(ours, theirs, strict=True))
