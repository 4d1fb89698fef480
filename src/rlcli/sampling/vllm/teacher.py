"""A teacher on a running vLLM server. It is only read, so any `vllm serve` will do, and other runs may share it."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rlcli.sampling.vllm.client import RequestRefused, ServerDown, VllmClient
from rlcli.system.errors import RunError, UserError
from rlcli.types import Continuation

log = logging.getLogger(__name__)

# vLLM holds the logits of all that it scores at once, so a whole step's requests could exhaust its memory.
REQUESTS_AT_ONCE = 32
IDS_PER_CHECK = 8192
STRONGEST_BIAS = 100
MOST_NOISE = 0.2  # Nats per token. In bfloat16, a batch's other requests change the scores by less.


class ServedTeacher:
    def __init__(self, client: VllmClient, names: list[str], tokenizer: PreTrainedTokenizerBase) -> None:
        """`names` are the ways to write the model's name. With none, it is the server's base model."""
        self._client = client
        self._tokenizer = tokenizer
        self._last: tuple[Continuation, NDArray[Any]] | None = None
        self._slots = asyncio.Semaphore(REQUESTS_AT_ONCE)
        try:
            cards = {card["id"]: card for card in client.get("/v1/models")["data"]}
            base = next(card for card in cards.values() if not card.get("parent"))
            self.context_length: int = base["max_model_len"]
        except ServerDown:
            raise UserError(f"`teacher.server`: nothing answers at {client.url}. Start it with `vllm serve`.") from None
        except (RequestRefused, LookupError, TypeError, StopIteration):
            raise UserError(f"`teacher.server`: {client.url} is no vLLM server. Check the port.") from None
        matching = [name for name, card in cards.items() if name in names or card.get("root") in names]
        if names and not matching:
            served = ", ".join(f"`{served}`" for served in cards)
            raise UserError(f"`teacher.model`: {client.url} serves {served}, not `{names[0]}`. Name one of those.")
        self.name: str = matching[0] if names else base["id"]

    def has_other_weights(self) -> bool:
        """A server from `rlcli vllm-serve` knows whether a run has changed them, and refuses while one is using it."""
        with closing(self._client):
            return bool(self._client.take_lease())

    def first_other_token(self) -> int | None:
        """The first id that the server reads as another text than the policy's tokenizer does."""
        size = len(self._tokenizer)
        for start in range(0, size, IDS_PER_CHECK):
            ids = list(range(start, min(start + IDS_PER_CHECK, size)))
            if not self._reads_alike(ids):
                while len(ids) > 1:
                    front, back = ids[: len(ids) // 2], ids[len(ids) // 2 :]
                    ids = back if self._reads_alike(front) else front
                return ids[0]
        return None

    def _reads_alike(self, ids: list[int]) -> bool:
        with suppress(RequestRefused):  # It lacks one of the ids.
            theirs = self._client.post("/detokenize", {"model": self.name, "tokens": ids})["prompt"]
            return bool(theirs == self._tokenizer.decode(ids))
        return False

    def ends_at_any(self, ids: Collection[int]) -> bool:
        """Made to write one of these tokens, does it stop there?"""
        for token in ids:
            body = {"model": self.name, "prompt": [token], "max_tokens": 2, "temperature": 0}
            [choice] = self._client.post("/v1/completions", body | {"logit_bias": {token: STRONGEST_BIAS}})["choices"]
            if choice["finish_reason"] == "stop":
                return True
        return False

    def logprobs(self, continuations: list[Continuation], temperature: float) -> list[NDArray[Any]]:
        assert temperature == 1, "vLLM scores a prompt before any sampling setting"

        async def score_all() -> list[NDArray[Any]]:
            return await asyncio.gather(*map(self._score, continuations))

        try:
            scores = self._client.loop.wait_for(score_all())
            self._watch_for_a_change(continuations[0], scores[0])
        except (ServerDown, RequestRefused) as error:
            raise RunError(f"`teacher.server`: {error}. Start it again, and go on with --resume.") from None
        return scores

    def _watch_for_a_change(self, continuation: Continuation, scores: NDArray[Any]) -> None:
        """Score the last call's first text again. Another run may have sent the server its own weights meanwhile."""
        if self._last:
            text, before = self._last
            gap = np.nanmean(np.abs(self._client.loop.wait_for(self._score(text)) - before))
            if gap > MOST_NOISE:
                log.warning(
                    f"`teacher.server` has changed: it scores a text {gap:.2f} nats per token otherwise than a step "
                    "ago. Has it been restarted with another model, or is another run using it as its sampler?"
                )
        self._last = continuation, scores

    async def _score(self, continuation: Continuation) -> NDArray[Any]:
        prompt, scores = continuation.prompt.ids, np.full(len(continuation.ids), np.nan, dtype=np.float32)
        tokens = prompt + continuation.known_part(len(self._tokenizer))
        body = {"model": self.name, "prompt": tokens, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        async with self._slots:
            [choice] = (await self._client.complete(body))["choices"]
        scored = list(zip(tokens, choice["prompt_logprobs"], strict=True))[len(prompt) :]
        scores[: len(scored)] = [entry[str(token)]["logprob"] for token, entry in scored]
        return scores
