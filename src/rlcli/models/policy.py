"""The model being trained, as a function from a row to the log-probs of its completions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from rlcli.models.attention import Attend, Kernel, LayerOptions
from rlcli.models.hardware import Hardware
from rlcli.models.head import Head, TokenScores, router_loss
from rlcli.models.rows import Row
from rlcli.parallel.context import RowSlice
from rlcli.parallel.sharding import reshard
from rlcli.parallel.world import World


class Policy(nn.Module):
    """With no `kernel` the model keeps its stock attention, and a row must hold a single rollout.

    This is FSDP's root, so that the head runs inside its forward pass.
    """

    def __init__(
        self, model: PreTrainedModel | PeftModel, hardware: Hardware, kernel: Kernel | None, world: World | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.hardware = hardware
        self.kernel = kernel
        self.world = world or World()
        self.head = Head.of(self.causal_lm)
        self.eval()

    @property
    def has_adapter(self) -> bool:
        return isinstance(self.model, PeftModel)

    @property
    def has_dropout(self) -> bool:
        return any(".lora_dropout." in name and isinstance(m, nn.Dropout) for name, m in self.named_modules())

    @property
    def causal_lm(self) -> Any:
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def shares_prompts(self) -> bool:
        return self.kernel is not None

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def forward(self, row: Row, temperature: float, with_router_loss: bool = False) -> TokenScores:
        attend = partial(row.for_one_pass().attend, self.kernel) if self.kernel else None
        if self.world.context_group is not None and attend:
            part = RowSlice(self.world.context_group, len(row.ids))
            return self._forward_slice(row, part, attend, temperature, with_router_loss)
        hidden, balance = self._run(row.ids, row.positions, attend, row.real_length if with_router_loss else None)
        # A prompt's last token predicts the first token of each completion. With `hidden[...]`, CPU threads would sum
        # those gradients in any order, and a resumed run would not be bit-identical.
        predicting = hidden.index_select(0, row.predictors)
        with self.hardware.autocast():
            scores = self.head.score(predicting, row.targets, temperature, row.candidates)
        return scores._replace(router_loss=balance)

    def _forward_slice(
        self, row: Row, part: RowSlice, attend: Attend, temperature: float, with_router_loss: bool
    ) -> TokenScores:
        def attend_across(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
            return part.attend(lambda q, k, v: attend(layer, q, k, v, options), query, key, value)

        routed = row.real_length - part.start if with_router_loss else None
        hidden, balance = self._run(part.of(row.ids), part.of(row.positions), attend_across, routed)
        places = row.predictors - part.start
        is_ours = (places >= 0) & (places < part.size)
        candidates = None if row.candidates is None else row.candidates[is_ours]
        predicting = hidden.index_select(0, places[is_ours])
        with self.hardware.autocast():
            scores = self.head.score(predicting, row.targets[is_ours], temperature, candidates)
        logprobs, entropy, candidate_logprobs = (part.combine(values, is_ours) for values in scores[:3])
        return TokenScores(logprobs, entropy, candidate_logprobs, balance)

    @torch.no_grad()
    def scores(self, row: Row, temperature: float) -> TokenScores:
        """A forward pass that no backward pass follows."""
        scores: TokenScores = self(row, temperature)
        reshard(self)
        return scores

    def logprobs(self, row: Row, temperature: float) -> Tensor:
        return self.scores(row, temperature).logprobs

    def hidden_states(self, ids: Tensor, positions: Tensor, attend: Attend | None) -> Tensor:
        return self._run(ids, positions, attend, routed_tokens=None)[0]

    def _run(
        self, ids: Tensor, positions: Tensor, attend: Attend | None, routed_tokens: int | None
    ) -> tuple[Tensor, Tensor | None]:
        """The last hidden states, and if asked for, the router's loss over the first so many tokens."""
        options: dict[str, Any] = {"position_ids": positions[None], "attend": attend} if attend else {}
        if routed_tokens is not None:
            options["output_router_logits"] = True
        with self.hardware.autocast():
            output = self.causal_lm.base_model(input_ids=ids[None], use_cache=False, **options)
        balance = None if routed_tokens is None else router_loss(self.causal_lm, output.router_logits, routed_tokens)
        return output[0].squeeze(0), balance

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Turn on LoRA's dropout and gradient checkpointing. The base model's dropout stays off."""
        for name, module in self.named_modules():
            if ".lora_dropout." in name or isinstance(module, GradientCheckpointingLayer):
                module.training = True
        try:
            yield
        finally:
            self.eval()
