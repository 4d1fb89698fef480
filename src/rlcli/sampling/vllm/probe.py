"""Have the server and the trainer score the same fixed text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlcli.models.gathered import GatheredPolicy
from rlcli.sampling.vllm.check import PROBE_TOKENS
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.proof import Answer


@dataclass(frozen=True)
class Reading:
    answers: list[Answer]  # By replica.
    gap: float  # The mean absolute difference from the trainer's log-probs, on the worst replica.


class Probe:
    def __init__(self, connection: Connection, whole: GatheredPolicy) -> None:
        self._connection = connection
        self._whole = whole
        self._tokens = tokens = connection.link.probe
        # Scoring a prompt beside running LoRA requests kills vLLM's CPU engine, so then we make ordinary requests.
        self._is_beside_rollouts = connection.link.versions_in_flight > 1
        self._prefixes = [tokens[: math.ceil(len(tokens) * quarter / 4)] for quarter in (1, 2, 3, 4)]

    def read(self) -> Reading:
        if not self._is_beside_rollouts:
            ours, answers = self._whole.logprobs(self._tokens[:1], self._tokens[1:]), self.answers()
            return Reading(answers, max(mean_gap(ours, answer) for answer in answers))
        likeliest = self._likeliest(adapter=None)
        ours = []
        for prefix, tokens in zip(self._prefixes, likeliest[0], strict=True):
            ours += self._whole.next_token_logprobs(prefix, list(tokens))
        answers = list(map(_values, likeliest))
        return Reading(answers, mean_gap(ours, answers[0]))  # Another replica may have listed other tokens.

    def answers(self, adapter: str | None = None) -> list[Answer]:
        if self._is_beside_rollouts:
            return list(map(_values, self._likeliest(adapter)))
        first, rest = self._tokens[:1], self._tokens[1:]
        return [self._connection.logprobs(first, rest, replica, adapter) for replica in self._replicas]

    def _likeliest(self, adapter: str | None) -> list[list[dict[int, float]]]:
        count = PROBE_TOKENS // len(self._prefixes)
        return [self._connection.likeliest_next(self._prefixes, count, replica, adapter) for replica in self._replicas]

    @property
    def _replicas(self) -> range:
        return range(self._connection.facts.replicas)


def _values(likeliest: list[dict[int, float]]) -> Answer:
    return [value for tokens in likeliest for value in tokens.values()]


def mean_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return fmean(abs(our - their) for our, their in zip(ours, theirs, strict=True))
