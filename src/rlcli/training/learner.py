"""Turn a scored batch into new weights. Every process runs this, on its share of the rows."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from rlcli.algorithm.controls import adapted_beta
from rlcli.config.schema import Config
from rlcli.models.hardware import naming_lack_of_memory
from rlcli.models.onednn import fast_products
from rlcli.models.policy import Policy
from rlcli.models.router import router_coefficient
from rlcli.models.shape import Shape
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.training.objective import Measure, Objective
from rlcli.training.optimizer import Optimizer
from rlcli.training.packing import fullest_pack, pack_groups
from rlcli.training.passes import Pass, make_pass
from rlcli.training.reference import Reference
from rlcli.training.tally import TokenTally
from rlcli.types import Batch, Group, Metrics

log = logging.getLogger(__name__)

LESS_MEMORY = (
    "Lower `pack_length`, or set `gradient_checkpointing: true`. If one rollout is too long, lower `sequence_len` or "
    "`trl.max_completion_length`, or raise `context_parallel_size`"
)


@dataclass
class _Minibatch:
    passes: list[Pass]  # This process's.
    completions: int
    trained_tokens: int
    is_lagging: bool


class Learner:
    def __init__(self, policy: Policy, optimizer: Optimizer, config: Config, pack_length: int) -> None:
        self.policy = policy
        self.optimizer = optimizer
        self.reference = Reference(policy) if config.trl.beta else None
        self.objective = Objective(config)
        self._world = policy.world
        self._config = config
        self._pack_length = pack_length if policy.shares_prompts else 0
        self._router_coefficient = router_coefficient(policy.causal_lm, config.trl.router_aux_loss_coef)
        self._has_dropout = policy.has_dropout
        self._tally = TokenTally(self._world)

    def update(self, batch: Batch, step: int) -> Metrics:
        settings, world = self._config.trl, self._world
        torch.manual_seed(derive_seed(self._config.seed, Purpose.DROPOUT, step) + world.rank)
        self.optimizer.set_rate_for(step)
        self._tally = TokenTally(world)
        products = fast_products(self.policy.hardware, Shape.of(self.policy.causal_lm.config).hidden)
        with naming_lack_of_memory("updating the weights", LESS_MEMORY), products:
            numbers = sorted({rollout.minibatch for rollout in batch.rollouts if rollout.token_weight}) or [0]
            minibatches = [self._prepare(batch, number, step, is_first=number == numbers[0]) for number in numbers]
            with self.policy.learning():
                updates = [self._update_on(one, step) for _ in range(settings.num_iterations) for one in minibatches]
        if self.reference and settings.sync_ref_model and step % settings.ref_model_sync_steps == 0:
            self.reference.move_towards_policy(settings.ref_model_mixup_alpha)

        norms = [norm for _, norm in updates if norm is not None]
        metrics: Metrics = {
            # Ranks that share a row share its loss.
            "loss": sum(world.gather(fmean(loss for loss, _ in updates))) / world.layout.context,
            "grad_norm": fmean(norms) if norms else None,
            "learning_rate": self.optimizer.learning_rate,
            "beta": self.objective.beta,
            "skipped_updates": len(updates) - len(norms),
        }
        return metrics | dict.fromkeys(["kl", "entropy"]) | self._tally.means

    def set_beta(self, beta: float) -> None:
        self.objective.beta = beta

    def rehearse(self, longest_prompt: int, prompts_per_step: int) -> None:
        """Run the largest row that a step can have, now and not hours into the run. No weight changes."""
        pack = fullest_pack(longest_prompt, prompts_per_step, self._config.trl, self._pack_length)
        row = make_pass(pack, self.policy.hardware.device, multiple_of=self._config.pad_to_multiple_of).row
        with naming_lack_of_memory(f"trying the largest possible row, of {len(row.ids):,} tokens", LESS_MEMORY):
            with self.optimizer.memory_reserved(), self.policy.learning():
                for _ in range(2):  # The second runs with the first one's gradients held, as in a step.
                    self.policy(row, self._config.trl.temperature).logprobs.sum().backward()
            self.policy.zero_grad()

    def _groups_to_run(self, batch: Batch, minibatch: int) -> list[Group]:
        """Leave out what has no gradient. It is still counted in the other tokens' weights."""
        controls = self._config.objective
        other_terms = self.reference, self._config.trl.entropy_coef, self._router_coefficient, controls.adv_norm
        judges_all_tokens = controls.early_stop_kl or controls.early_stop_imp_ratio
        needs_all = any(other_terms) or judges_all_tokens
        groups = [
            replace(group, rollouts=[r for r in group.rollouts if r.token_weight and r.minibatch == minibatch])
            for group in batch.groups
            if group.has_signal or needs_all
        ]
        # With nothing to learn from, one rollout still gives the step its entropy and sampler gap.
        first = batch.sampled[0]
        idle = replace(first, rollouts=[replace(first.rollouts[0], token_weight=0)])
        return [group for group in groups if group.rollouts] or [idle]

    def _prepare(self, batch: Batch, number: int, step: int, is_first: bool) -> _Minibatch:
        """The passes, with all that must be measured before the weights change."""
        policy, temperature, ranks = self.policy, self._config.trl.temperature, self._world.layout.data_parallel_size
        packs = pack_groups(self._groups_to_run(batch, number), self._pack_length, ranks)[
            self._world.data_parallel_rank :: ranks
        ]
        passes = [make_pass(pack, policy.hardware.device, step - 1, self._config.pad_to_multiple_of) for pack in packs]
        members = [rollout for rollout in batch.rollouts if rollout.minibatch == number]
        tokens = sum(rollout.sampled_length for rollout in members if rollout.token_weight)
        is_lagging = any(rollout.policy_version < step - 1 for rollout in batch.rollouts)
        if self.reference:
            with self.reference.in_place_of_policy():
                for one in passes:
                    one.reference_logprobs = policy.logprobs(replace(one.row, candidates=None), temperature)
        if not is_first or self._has_dropout:
            # Dropout's noise is no sampler mismatch, so that takes a pass without. For the metric, one row will do.
            for one in passes if not is_first or self.objective.corrects(is_lagging) else passes[:1]:
                scores = policy.scores(one.row, temperature)
                self.objective.compare_with_sampler(one, scores, is_lagging, self._measure(one))
                one.old_logprobs = None if is_first else scores.logprobs
        return _Minibatch(passes, len(members) if tokens else 0, max(tokens, 1), is_lagging)

    def _update_on(self, minibatch: _Minibatch, step: int) -> tuple[float, float | None]:
        """The loss, and the gradient's norm unless the update was skipped."""
        loss = torch.stack([self._backward(one, minibatch) for one in minibatch.passes]).sum().item()
        means, controls = self._tally.collect(), self._config.objective
        limits = {"early_stop_imp_ratio": "policy/ratio", "early_stop_kl": "policy/approx_kl"}
        for key, name in limits.items():
            if (limit := getattr(controls, key)) and (value := means.get(name) or 0) > limit:
                log.warning(
                    f"Step {step}: an update is skipped, as {name} is {value:.3g} (`objective.{key}`: {limit})."
                )
                self.policy.zero_grad()
                return loss, None
        norm = self.optimizer.apply_gradients()
        adaptive, kl = controls.adaptive_kl, means.get("policy/reference_kl")
        if adaptive and norm is not None and kl is not None:
            beta = self.objective.beta
            self.set_beta(adapted_beta(beta, kl, minibatch.completions, adaptive.target, adaptive.horizon))
        return loss, norm

    def _backward(self, one: Pass, minibatch: _Minibatch) -> Tensor:
        scores = self.policy(one.row, self._config.trl.temperature, bool(self._router_coefficient))
        measure = self._measure(one)
        if one.old_logprobs is None:
            one.old_logprobs = scores.logprobs.detach()
            if not self._has_dropout:
                self.objective.compare_with_sampler(one, scores, minibatch.is_lagging, measure)
        loss, balance = self.objective.loss(one, scores, minibatch.trained_tokens, measure), torch.zeros(())
        if scores.router_loss is not None:
            measure("aux_loss", scores.router_loss.expand_as(one.weights))
            balance = self._router_coefficient * scores.router_loss * (one.weights > 0).sum() / minibatch.trained_tokens
        (loss + balance / self._world.layout.context).backward()  # Each rank balances its own slice of a row.
        return (loss + balance).detach()

    def _measure(self, one: Pass) -> Measure:
        return partial(self._tally.add, one.is_sampled)
