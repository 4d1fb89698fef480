"""Turn samples into new weights. Every process runs this, on its share of the rows.

An update accumulates gradients over micro-batches. Each token's weight was fixed for the whole update, so the gradients
of micro-batches and of processes simply add up, and no way of cutting the update changes the result.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from rlcli.algorithm.controllers import adapted_beta
from rlcli.config.specs import LearnerSpec
from rlcli.models.hardware import naming_lack_of_memory
from rlcli.models.head import router_coefficient
from rlcli.models.onednn import fast_products
from rlcli.models.policy import Policy
from rlcli.models.shape import Shape
from rlcli.parallel.world import leader_keeps_first_argument
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.training.micro_batch import MicroBatch, make_micro_batch
from rlcli.training.objective import Objective, TokenCounts
from rlcli.training.optimizer import Optimizer
from rlcli.training.packing import Pack, Piece, fullest_pack, pack_pieces, shareable
from rlcli.training.reference import Reference
from rlcli.types import Controls, Metrics, Minibatch, Sample

log = logging.getLogger(__name__)

LESS_MEMORY = (
    "Lower `pack_length`, or set `gradient_checkpointing: true`. If one rollout is too long, lower `sequence_len` or "
    "`trl.max_completion_length`, or raise `context_parallel_size`"
)


@dataclass(frozen=True)
class _Share:
    """One process's part of an update. The other fields are those of the whole update."""

    packs: list[Pack]
    episodes: int
    trained_tokens: int
    needs_correction: bool


@dataclass(frozen=True)
class _Update:
    micro_batches: list[MicroBatch]  # Those of this process.
    episodes: int
    trained_tokens: int
    needs_correction: bool


class Learner:
    def __init__(self, policy: Policy, optimizer: Optimizer, spec: LearnerSpec) -> None:
        self.policy = policy
        self.optimizer = optimizer
        self.reference = Reference(policy) if spec.loss.beta else None
        self.first_weights = Reference(policy) if spec.is_own_teacher else None
        router_weight = router_coefficient(policy.causal_lm, spec.loss.router_aux_loss_coef)
        self.objective = Objective(spec.loss, router_weight, policy.world)
        self._world = policy.world
        self._spec = spec
        self._temperature = spec.loss.temperature
        self._pack_length = spec.pack_length if policy.shares_prompts else 0
        self._has_dropout = policy.has_dropout

    @leader_keeps_first_argument
    def update(self, minibatches: list[Minibatch], step: int) -> Metrics:
        spec, world = self._spec, self._world
        torch.manual_seed(derive_seed(spec.seed, Purpose.DROPOUT, step) + world.rank)
        self.optimizer.set_rate_for(step)
        losses, norms = [], []
        products = fast_products(self.policy.hardware, Shape.of(self.policy.causal_lm.config).hidden)
        with naming_lack_of_memory("updating the weights", LESS_MEMORY), products, self.policy.sharding.updating():
            updates = self._prepare(minibatches)
            for update in updates * spec.num_iterations:
                counts = TokenCounts(update.trained_tokens, self._mark_high_entropy(update))
                with self.policy.learning():
                    parts = [self._backward(batch, update, counts) for batch in update.micro_batches]
                losses.append(torch.stack(parts).sum().item())
                if (norm := self._apply_gradients(update, step)) is not None:
                    norms.append(norm)
        if self.reference and spec.ref_model_sync_steps and step % spec.ref_model_sync_steps == 0:
            self.reference.move_towards_policy(spec.ref_model_mixup_alpha)

        metrics: Metrics = {
            "loss": sum(world.gather(fmean(losses))) / world.layout.context,  # Ranks that share a row share its loss.
            "grad_norm": fmean(norms) if norms else None,
            "learning_rate": self.optimizer.learning_rate,
            "beta": self.objective.beta,
            "skipped_updates": len(losses) - len(norms),
            "kl": None,
            "entropy": None,
        }
        if spec.loss.adaptive_entropy:
            metrics["entropy_coef"] = self.objective.entropy.coefficient
        return metrics | self.objective.tally.end_step()

    def _backward(self, batch: MicroBatch, update: _Update, counts: TokenCounts) -> Tensor:
        scores = self.policy(batch.row, self._temperature, bool(self.objective.router_coefficient))
        if batch.old_logprobs is None:  # The weights have not changed yet in this step.
            batch.old_logprobs = scores.logprobs.detach()
            if not self._has_dropout:
                self.objective.take_first_scores(batch, scores, update.needs_correction)
        self.objective.measure_drift(batch, scores)
        loss = self.objective.loss(batch, scores, counts)
        self.policy.sharding.before_backward(is_last_row=batch is update.micro_batches[-1])
        loss.backward()
        return loss.detach()

    def _mark_high_entropy(self, update: _Update) -> int:
        """Returns how many tokens are kept. The quantile is that of the whole update, so it takes a pass of its own."""
        share = self._spec.loss.top_entropy_quantile
        if share == 1:
            return update.trained_tokens
        entropies = [self.policy.scores(batch.row, self._temperature).entropy for batch in update.micro_batches]
        ours = torch.cat([e[batch.weights > 0] for e, batch in zip(entropies, update.micro_batches, strict=True)])
        everyones = np.concatenate(self._world.gather(ours.cpu().numpy())[:: self._world.layout.context])
        if not len(everyones):
            return 1
        least = np.quantile(everyones, 1 - share, method="higher")
        for batch, entropy in zip(update.micro_batches, entropies, strict=True):
            batch.has_high_entropy = entropy >= float(least)
        return int((everyones >= least).sum())

    def _apply_gradients(self, update: _Update, step: int) -> float | None:
        """Returns the gradient's norm, unless the update is skipped."""
        spec, means = self._spec, self.objective.tally.end_update()
        for key, name in (("early_stop_imp_ratio", "policy/ratio"), ("early_stop_kl", "policy/approx_kl")):
            limit, value = getattr(spec, key), means.get(name) or 0
            if limit and value > limit:
                log.warning(
                    f"Step {step}: an update is skipped, as {name} is {value:.3g} (`objective.{key}`: {limit})."
                )
                self.policy.zero_grad()
                return None
        norm, kl = self.optimizer.apply_gradients(), means.get("policy/reference_kl")
        if spec.adaptive_kl and norm is not None and kl is not None:
            self.objective.beta = adapted_beta(self.objective.beta, kl, update.episodes, *spec.adaptive_kl)
        if norm is not None and (entropy := means.get("policy/bonus_entropy")) is not None:
            self.objective.entropy.observe(entropy)
        return norm

    def _prepare(self, minibatches: list[Minibatch]) -> list[_Update]:
        """Make this process's rows, and measure all that must be known before the weights change."""
        device = self.policy.hardware.device
        updates: list[_Update] = []
        for share in self._world.scatter(partial(self._deal, minibatches)):
            batches = [make_micro_batch(pack, device, self._spec.pad_to_multiple_of) for pack in share.packs]
            self._measure_reference(batches)
            self._measure_policy(batches, share.needs_correction, is_first_update=not updates)
            updates.append(_Update(batches, share.episodes, share.trained_tokens, share.needs_correction))
        return updates

    def _deal(self, minibatches: list[Minibatch]) -> list[list[_Share]]:
        """Pack the samples into rows. For each process, its share of each update."""
        samples = [sample for minibatch in minibatches for sample in minibatch.samples]
        needs_correction = any(sample.needs_correction.any() for sample in samples)
        # With nothing to learn from, one sample still gives the step its entropy and its sampler gap.
        idle = replace(samples[0], weights=0 * samples[0].weights)
        layout, ranks = self._world.layout, self._world.layout.data_parallel_size

        shares: list[list[_Share]] = [[] for _ in range(layout.processes)]
        for minibatch in [minibatch for minibatch in minibatches if _trained_tokens(minibatch)] or minibatches[:1]:
            packs = pack_pieces(self._worth_running(minibatch.samples) or [[idle]], self._pack_length, ranks)
            tokens = _trained_tokens(minibatch)
            episodes = minibatch.episodes if tokens else 0
            for process, own in enumerate(shares):
                own.append(
                    _Share(packs[process // layout.context :: ranks], episodes, max(tokens, 1), needs_correction)
                )
        return shares

    def _worth_running(self, samples: list[Sample]) -> list[Piece]:
        """Leaves out the groups that have no gradient. They still count in the others' weights."""
        spec = self._spec
        judges_every_token = spec.early_stop_kl or spec.early_stop_imp_ratio or spec.loss.top_entropy_quantile < 1
        samples = [sample for sample in samples if sample.weights.any()]
        if not (self.objective.other_terms or spec.loss.teacher_weight or judges_every_token):
            with_signal = {sample.group for sample in samples if sample.advantages.any()}
            samples = [sample for sample in samples if sample.group in with_signal]
        return shareable(samples, self.policy.is_long)

    def _measure_reference(self, batches: list[MicroBatch]) -> None:
        if self.reference:
            with self.reference.in_place_of_policy():
                for batch in batches:
                    row = replace(batch.row, candidates=None, likeliest=None)
                    batch.reference_logprobs = self.policy.logprobs(row, self._temperature)

    def _measure_policy(self, batches: list[MicroBatch], needs_correction: bool, is_first_update: bool) -> None:
        """A forward pass with the step's starting weights, for the old log-probs and the sampler's correction."""
        if is_first_update and not self._has_dropout:  # Its own forward pass gives both, in `_backward`.
            return
        if self._spec.loss.loss_type == "supervised":  # It has no use for either.
            return
        # Dropout's noise is no sampler mismatch, so that is measured without. For the metric alone, one row will do.
        if is_first_update and not (needs_correction or self._spec.loss.compares_with_others):
            batches = batches[:1]
        for batch in batches:
            scores = self.policy.scores(batch.row, self._temperature)
            self.objective.take_first_scores(batch, scores, needs_correction)
            if not is_first_update:
                batch.old_logprobs = scores.logprobs

    @property
    def snapshots(self) -> dict[str, Reference]:
        """The copies of the trained weights, by their names in a checkpoint."""
        copies = {"reference": self.reference, "teacher": self.first_weights}
        return {name: copy for name, copy in copies.items() if copy}

    def begin_from_current_weights(self) -> None:
        """After a warm start, its result is the reference."""
        for snapshot in self.snapshots.values():
            snapshot.copy_policy()

    def release(self) -> None:
        """Give up the optimiser's memory, once this learner has made its last update."""
        self.optimizer.forget_state()

    @property
    def controls(self) -> Controls:
        entropy = self.objective.entropy
        return Controls(self.objective.beta, entropy.coefficient if entropy.spec else None, entropy.is_low)

    def resume_with(self, controls: Controls) -> None:
        """A checkpoint's weight of a term counts only if it is steered. Otherwise the config's does."""
        if self._spec.adaptive_kl and controls.beta:
            self.objective.beta = controls.beta
        if self._spec.loss.adaptive_entropy and controls.entropy_coef is not None:
            self.objective.entropy.coefficient = controls.entropy_coef
            self.objective.entropy.is_low = controls.is_entropy_low

    def rehearse(self, longest_prompt: int, groups: int, group_size: int, completion_length: int) -> None:
        """Run the largest row that a step can have, now and not hours into the run. No weight changes."""
        pack = fullest_pack(longest_prompt, groups, group_size, completion_length, self._pack_length)
        row = make_micro_batch(pack, self.policy.hardware.device, self._spec.pad_to_multiple_of).row
        with naming_lack_of_memory(f"trying the largest possible row, of {len(row.ids):,} tokens", LESS_MEMORY):
            with self.optimizer.memory_reserved(), self.policy.learning(), self.policy.sharding.updating():
                for is_last_row in (False, True):  # The second runs with the first one's gradients held, as in a step.
                    self.policy.sharding.before_backward(is_last_row)
                    self.policy(row, self._temperature).logprobs.sum().backward()
            self.policy.zero_grad()
            if self.policy.is_compiled:  # A kernel is tuned for the first size that it meets, which must not vary.
                self.policy.scores(row, self._temperature)


def _trained_tokens(minibatch: Minibatch) -> int:
    return sum(int((sample.weights > 0).sum()) for sample in minibatch.samples)
