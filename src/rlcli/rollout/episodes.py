"""Sample completions for prompts, and score them."""

import math
import time
from collections.abc import Sequence

import torch

from rlcli.algorithm.advantages import weighted_total
from rlcli.data.renderer import CompletionDecoder
from rlcli.rewards.scoring import Scorer
from rlcli.rollout.credit import reward_table
from rlcli.rollout.turns import ToolTurns
from rlcli.sampling.protocol import Request, Sample, Sampler
from rlcli.types import Batch, Group, Prompt


class Episodes:
    def __init__(
        self,
        sampler: Sampler,
        text: CompletionDecoder,
        turns: ToolTurns | None,
        scorer: Scorer,
        weights: Sequence[float],
    ) -> None:
        self.sampler = sampler
        self.scorer = scorer
        self._text = text
        self._turns = turns
        self._weights_K = torch.tensor(weights, dtype=torch.float64)

    def run(self, prompts: Sequence[Prompt], seeds: Sequence[int], count: int, steps_done: int) -> Batch:
        batch = self.generate(prompts, seeds, count, self.sampler.sample)
        self.score(batch, steps_done)
        return batch

    def generate(self, prompts: Sequence[Prompt], seeds: Sequence[int], count: int, sample: Sample) -> Batch:
        started = time.perf_counter()
        requests = [Request(prompt.ids, count, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        batch = Batch([Group(*parts) for parts in zip(prompts, sample(requests), seeds, strict=True)])
        for rollout in batch.rollouts:
            rollout.text = self._text.text(rollout.ids)
        if self._turns:
            batch.metrics |= self._turns.play_out(batch.groups, sample)
        batch.metrics["time/sampling"] = time.perf_counter() - started
        return batch

    def score(self, batch: Batch, steps_done: int) -> None:
        started = time.perf_counter()
        batch.metrics = self.scorer.score(batch.groups, steps_done) | batch.metrics
        totals = weighted_total(reward_table(batch.groups), self._weights_K).flatten().tolist()
        for rollout, total in zip(batch.rollouts, totals, strict=True):
            rollout.total_reward = None if math.isnan(total) else total
        batch.metrics["time/rewards"] = time.perf_counter() - started
