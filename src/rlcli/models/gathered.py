"""The policy seen as one model, however it is sharded. Every process must take part in each method."""

import gc
from collections.abc import Generator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from rlcli.models.policy import Policy
from rlcli.models.rows import Segment, build_row
from rlcli.models.weights import adapter_weights, checkpoint_weights
from rlcli.parallel.sharding import full_tensor


class GatheredPolicy:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def logprobs(self, prompt: Sequence[int], completion: Sequence[int]) -> list[float]:
        row = build_row([Segment(prompt, [completion])], self.policy.hardware.device)
        return self.policy.logprobs(row, temperature=1.0).tolist()

    def next_token_logprobs(self, prompt: Sequence[int], tokens: Sequence[int]) -> list[float]:
        row = build_row([Segment(prompt, [[token] for token in tokens])], self.policy.hardware.device)
        return self.policy.logprobs(row, temperature=1.0).tolist()

    def weights(
        self, dtype: torch.dtype, merged: bool = True, without: str | None = None
    ) -> Generator[tuple[str, Tensor], None, None]:
        yield from checkpoint_weights(self.policy, dtype, merged, without)

    def adapter_weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        return dict(adapter_weights(self.policy, dtype))

    def free_cache(self) -> None:
        """Hand the memory that torch keeps for reuse back to the device, where another process needs it."""
        gc.collect()
        torch.accelerator.empty_cache()
        self.policy.world.gather(None)  # The leader must not go on until every process has done so.

    def save_adapter(self, folder: Path, with_embeddings: bool = False) -> None:
        model, lm = self.policy.model, self.policy.causal_lm
        layers = [lm.get_input_embeddings(), lm.get_output_embeddings()] if with_embeddings else []
        embeddings = {id(parameter) for layer in layers for parameter in layer.parameters()}
        state = {
            name: full_tensor(parameter)
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if parameter.requires_grad or id(parameter) in embeddings
        }
        if self.policy.world.is_leader:
            state = {name: tensor.clone() for name, tensor in state.items()}  # safetensors refuses tied tensors.
            model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=with_embeddings)
