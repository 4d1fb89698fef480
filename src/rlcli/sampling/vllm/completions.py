"""Ask vLLM for completions, and read its log-probs so that they can be compared with the trainer's.

Raw log-probs ignore every sampling setting, so they serve at temperature 1. Processed ones are normalised over the
tokens that top-k, top-p and min-p leave. Then the trainer needs those candidates, to normalise its own over the same.
"""

import math
import re
from array import array
from typing import Any

import numpy as np
from pydantic_core import from_json

from rlcli.config.specs import SamplingSpec
from rlcli.data.renderer import CompletionDecoder
from rlcli.sampling.protocol import Request
from rlcli.sampling.vllm.candidates import Candidates, without_cut_tokens
from rlcli.sampling.vllm.client import RequestRefused, ServerDown
from rlcli.sampling.vllm.command import MAX_CANDIDATES
from rlcli.sampling.vllm.connection import ServerFacts, ServerUse, by_token_id
from rlcli.types import Completion, Likeliest

MAX_STOP_STRINGS = 4  # vLLM refuses more. We cut at the others afterwards.
STRONGEST_BIAS = -100

# Two thirds of a reply are lists that we do not read and that no request can turn off. Cutting them out of its bytes
# is much quicker than parsing them. No completion's text can match, as a quote within a JSON string is escaped.
_NEVER_READ = re.compile(rb',"(?:tokens|prompt_token_ids)":\[[^\]]*\]')
_NOT_READ_WITHOUT_LISTS = re.compile(rb',"(?:tokens|prompt_token_ids|top_logprobs)":\[[^\]]*\]')


class CompletionFormat:
    def __init__(self, spec: SamplingSpec, decoder: CompletionDecoder, facts: ServerFacts, use: ServerUse) -> None:
        self._spec = spec
        self._decoder = decoder
        self._corrects = use.corrects
        self._biases = dict.fromkeys(use.banned_ids, STRONGEST_BIAS)
        self._top_k = spec.top_k if spec.top_k > 0 else math.inf
        self._candidates_asked = 0
        self.has_logprobs = facts.logprobs_mode == "raw_logprobs" and spec.temperature == 1
        if facts.logprobs_mode == "processed_logprobs" and spec.repetition_penalty == 1:
            is_cut = spec.top_k > 0 or spec.top_p < 1 or spec.min_p > 0
            if is_cut and use.corrects:
                self._candidates_asked = int(min(self._top_k, MAX_CANDIDATES, facts.max_logprobs))
            self.has_logprobs = not is_cut or self._candidates_asked > 0
        is_whole_vocabulary = self.has_logprobs and not self._candidates_asked
        self._likeliest_asked = int(min(spec.likeliest, facts.max_logprobs)) if is_whole_vocabulary else 0

    @property
    def note(self) -> str | None:
        if self._corrects and not self.has_logprobs:
            return (
                "With these sampling settings vLLM reports log-probs of another distribution than the trainer's, so "
                "the loss has no correction for sampler mismatch or lag. Every weight sync is still checked."
            )
        if self._spec.likeliest and not self._likeliest_asked:
            return "With these sampling settings vLLM reports cut log-probs, so `score_centering` subtracts nothing."
        if 0 < self._candidates_asked < self._top_k:
            return (
                f"A token that was drawn from over {self._candidates_asked} candidates gets no correction for sampler "
                f"mismatch or lag. With `trl.top_k: {self._candidates_asked}` or at temperature 1, all get it."
            )
        return None

    def settings(self, request: Request) -> dict[str, Any]:
        spec = self._spec
        return {
            "n": request.shared_by,
            "seed": request.seed + request.number,  # vLLM too counts up from the seed for the `n` completions.
            "max_tokens": request.max_tokens or spec.max_completion_length,
            "temperature": spec.temperature,
            "top_p": spec.top_p,
            "top_k": max(spec.top_k, 0),
            "min_p": spec.min_p,
            "repetition_penalty": spec.repetition_penalty,
            "ignore_eos": True,  # Our own list decides, as it does for the built-in sampler.
            "stop_token_ids": sorted(self._decoder.end_ids),
            "stop": self._decoder.stops[:MAX_STOP_STRINGS],
            "logit_bias": self._biases or None,
            "skip_special_tokens": False,
            "logprobs": (self._candidates_asked or self._likeliest_asked) if self.has_logprobs else None,
            "return_tokens_as_token_ids": True,
            "return_token_ids": True,
        }

    def parse(self, body: bytes) -> Any:
        """What `read` needs of a reply from /v1/completions."""
        if self._candidates_asked:
            body = without_cut_tokens(body)
        unread = _NEVER_READ if self._candidates_asked or self._likeliest_asked else _NOT_READ_WITHOUT_LISTS
        return from_json(unread.sub(b"", body), cache_strings=False)

    def read(self, request: Request, reply: Any, version: int) -> list[Completion]:
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        if len(choices) != request.shared_by:
            raise RequestRefused("vLLM returned fewer completions than were asked for")
        return [self._completion(choice, version) for choice in choices]

    def _completion(self, choice: dict[str, Any], version: int) -> Completion:
        ids, reason = choice["token_ids"], choice["finish_reason"]
        if not ids or reason not in ("stop", "length"):
            raise ServerDown(f"vLLM broke off a completion ({reason})")
        if len(self._decoder.stops) > MAX_STOP_STRINGS:
            ids = self._decoder.up_to_end(ids)
        if self._decoder.has_ended(ids):
            reason = "stop"
        logprobs = candidates = likeliest = None
        if self.has_logprobs:
            # A step has millions. An array needs a quarter of a list's memory, and the garbage collector skips it.
            logprobs = array("d", choice["logprobs"]["token_logprobs"][: len(ids)])
            if self._candidates_asked:
                candidates = Candidates.from_reply(choice["logprobs"]["top_logprobs"][: len(ids)])
                np.frombuffer(logprobs)[candidates.counts == 0] = math.nan
        if self._likeliest_asked:
            likeliest = list(map(self._likeliest, choice["logprobs"]["top_logprobs"][: len(ids)]))
        return Completion(ids, logprobs, reason, version, candidates, likeliest)

    def _likeliest(self, reported: dict[str, float]) -> Likeliest:
        """vLLM adds the sampled token to them, with which the expectation would depend on the draw."""
        return sorted(by_token_id(reported).items(), key=lambda pair: -pair[1])[: self._likeliest_asked]
