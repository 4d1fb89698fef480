"""The tokens that top-k, top-p and min-p left at each place of a completion, read from vLLM's likeliest tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

MINUS_INFINITY = -9999  # As vLLM writes it.
MOST_MISSING = 1e-4  # Of the probability of a list that counts as complete.

_AFTER_THE_FIRST_CUT_TOKEN = re.compile(rb':-9999\.0,"token_id:[^}]*')


def without_cut_tokens(body: bytes) -> bytes:
    """vLLM lists as many tokens as were asked for, likeliest first, so most of a reply is tokens that were cut."""
    return _AFTER_THE_FIRST_CUT_TOKEN.sub(b":-9999.0", body)


@dataclass(frozen=True, eq=False)
class Candidates(Sequence[list[int]]):
    """A list of tokens for each place, held in two arrays. Millions of real lists would be slow to keep and to send."""

    tokens: NDArray[np.int32]
    counts: NDArray[np.int32]

    @classmethod
    def from_reply(cls, places: list[dict[str, float]]) -> "Candidates":
        """A place's list is empty unless it is complete, which shows in probabilities that add up to 1."""
        names = " ".join(chain.from_iterable(places))
        tokens = np.fromstring(names.replace("token_id:", ""), dtype=np.int32, sep=" ")
        logprobs = np.fromiter(chain.from_iterable(map(dict.values, places)), np.float64, count=len(tokens))
        place_of = np.repeat(np.arange(len(places)), list(map(len, places)))
        is_complete = np.bincount(place_of, np.exp(logprobs), len(places)) > 1 - MOST_MISSING
        is_kept = (logprobs > MINUS_INFINITY) & is_complete[place_of]
        return cls(tokens[is_kept], np.bincount(place_of[is_kept], minlength=len(places)).astype(np.int32))

    def __len__(self) -> int:
        return len(self.counts)

    def __iter__(self) -> Iterator[list[int]]:
        tokens = self.tokens.tolist()
        return (tokens[start:end] for start, end in pairwise(accumulate(self.counts.tolist(), initial=0)))

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]
