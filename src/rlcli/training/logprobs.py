"""The log-probs of given tokens under a model that may be sharded: the policy's, or a teacher's."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlcli.models.hardware import naming_lack_of_memory
from rlcli.models.onednn import fast_products
from rlcli.models.policy import Policy
from rlcli.models.shape import Shape
from rlcli.training.micro_batch import make_micro_batch
from rlcli.training.packing import blank_sample, fullest_pack, pack_pieces, shareable
from rlcli.training.reference import Reference
from rlcli.types import Continuation

LESS_MEMORY = "Lower `pack_length`, or put a teacher on other GPUs with `teacher.server`"


class TokenScorer:
    def __init__(self, model: Policy, pack_length: int, weights: Reference | None = None) -> None:
        """With `weights`, those stand in for the model's trained ones."""
        self._model = model
        self._pack_length = pack_length if model.shares_prompts else 0
        self._weights = weights
        self._shape = Shape.of(model.causal_lm.config)

    def logprobs(self, continuations: list[Continuation], temperature: float) -> list[NDArray[Any]]:
        """Every process takes part. What continuations have in common is computed once."""
        model, world = self._model, self._model.world
        scores = [np.full(len(ids), np.nan, dtype=np.float32) for _, ids in continuations]
        known = [continuation.known_part(self._shape.vocabulary) for continuation in continuations]
        # A sample's `group` says which continuation it is, since packing changes their order.
        samples = [
            replace(blank_sample(0, len(ids)), prompt=continuations[number].prompt, ids=ids, group=number)
            for number, ids in enumerate(known)
            if ids
        ]
        ranks, ours = world.layout.data_parallel_size, {}
        packs = pack_pieces(shareable(samples, model.is_long), self._pack_length, ranks)
        with (
            naming_lack_of_memory("scoring tokens", LESS_MEMORY),
            fast_products(model.hardware, self._shape.hidden),
            self._weights.in_place_of_policy() if self._weights else nullcontext(),
        ):
            for pack in packs[world.data_parallel_rank :: ranks]:
                values = model.logprobs(make_micro_batch(pack, model.hardware.device).row, temperature).cpu().numpy()
                for sample in (sample for piece in pack for sample in piece):
                    ours[sample.group], values = np.split(values, [len(sample.ids)])
        for theirs in world.gather(ours):
            for number, values in theirs.items():
                scores[number][: len(values)] = values
        return scores

    def rehearse(self, longest_prompt: int, groups: int, group_size: int, completion_length: int) -> None:
        """Run the largest row that a step can have, now and not after a warm start."""
        pack = fullest_pack(longest_prompt, groups, group_size, completion_length, self._pack_length)
        with naming_lack_of_memory("trying the teacher on the largest possible row", LESS_MEMORY):
            self._model.logprobs(make_micro_batch(pack, self._model.hardware.device).row, temperature=1.0)
