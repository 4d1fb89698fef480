"""The model being trained, as a function from a row to the log-probs of its completions."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from rlcli.data.processor import Processor
from rlcli.models.anatomy import decoder_blocks, decoder_of
from rlcli.models.attention import Mixer
from rlcli.models.fusion import Fusion
from rlcli.models.hardware import Hardware
from rlcli.models.head import Head, TokenScores, router_loss
from rlcli.models.recomputing import keeping_recipes
from rlcli.models.rope import frequencies_by_token, longest_short_input
from rlcli.models.row_mixer import Kernels, RowMixer, SlicedMixer
from rlcli.models.rows import Row, Tokens
from rlcli.models.vision import Vision
from rlcli.parallel.context import RowSlice
from rlcli.parallel.sharding import Sharding
from rlcli.parallel.world import World
from rlcli.system.heap import release_freed_memory

# Memory that is given back must be faulted in again, which is worth it only where a row takes much.
BLOCKS_PER_TRIM, SHORTEST_TRIMMED_ROW = 4, 1024


class Policy(nn.Module):
    """With no `kernels` the model keeps its stock attention, and a row must hold a single rollout.

    This is FSDP's root, so that the towers and the head run inside its forward pass.
    """

    def __init__(
        self,
        model: PreTrainedModel | PeftModel,
        hardware: Hardware,
        kernels: Kernels | None,
        world: World | None = None,
        processor: Processor | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.hardware = hardware
        self.kernels = kernels
        self.world = world or World()
        self.sharding = Sharding()
        self.head = Head.of(self.causal_lm)
        self.has_float32_head = False
        self.vision = Vision(self.causal_lm, processor, hardware) if processor else None
        self.longest_short_input = longest_short_input(self.causal_lm.config)
        self.eval()
        self._fusion = Fusion(self.causal_lm, kernels.compiles) if kernels and kernels.fuses else None

    @property
    def has_adapter(self) -> bool:
        return isinstance(self.model, PeftModel)

    @property
    def has_dropout(self) -> bool:
        return any(".lora_dropout." in name and isinstance(m, nn.Dropout) for name, m in self.named_modules())

    @property
    def causal_lm(self) -> Any:
        """In its published class, which may be a multimodal one."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def decoder(self) -> Any:
        return decoder_of(self.causal_lm)

    @property
    def shares_prompts(self) -> bool:
        return self.kernels is not None

    @property
    def is_compiled(self) -> bool:
        return self.kernels is not None and self.kernels.compiles

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def is_long(self, length: int) -> bool:
        """Whether a rollout of this length gets LongRoPE's frequencies for long inputs."""
        return self.longest_short_input is not None and length > self.longest_short_input

    def forward(self, row: Row, temperature: float, with_router_loss: bool = False) -> TokenScores:
        tokens = self.tokens_of(row)
        if self.world.context_group is not None and self.kernels:
            part = RowSlice(self.world.context_group, len(row.ids))
            output = self.run_decoder(
                tokens.map(part.of), SlicedMixer(row, tokens, self.kernels, part), with_router_loss
            )
            scores = self._score_slice(output[0][0], row, part, temperature)
            routed_tokens = row.real_length - part.start
        else:
            output = self.run_row(row, tokens, with_router_loss)
            scores = self._score_needed(output[0][0], row, temperature)
            routed_tokens = row.real_length
        if with_router_loss:
            scores = scores._replace(router_loss=router_loss(self.causal_lm, output.router_logits, routed_tokens))
        if self.vision:
            scores = scores._replace(logprobs=scores.logprobs + self.vision.unused_weights())
        return scores

    def _score(self, hidden: Tensor, row: Row, temperature: float) -> TokenScores:
        # A prompt's last token predicts the first token of each completion. With `hidden[...]`, CPU threads would sum
        # those gradients in any order, and a resumed run would not be bit-identical.
        predicting = hidden.index_select(0, row.predictors)
        hardware = self.hardware
        if self.has_float32_head:
            predicting, hardware = predicting.float(), replace(hardware, dtype=torch.float32)
        with hardware.autocast():
            return self.head.score(predicting, row.targets, temperature, row.candidates, row.likeliest)

    def _score_some(self, hidden: Tensor, row: Row, chosen: Tensor, temperature: float) -> dict[str, Tensor]:
        by_target = {name: getattr(row, name) for name in ("predictors", "targets", "candidates", "likeliest")}
        ours = {name: values[chosen] for name, values in by_target.items() if values is not None}
        scores = self._score(hidden, replace(row, **ours), temperature)
        return {name: values for name, values in scores._asdict().items() if values is not None}

    def _score_needed(self, hidden: Tensor, row: Row, temperature: float) -> TokenScores:
        """A target that needs no score gets zeros."""
        if row.scored is None:
            return self._score(hidden, row, temperature)
        scores = self._score_some(hidden, row, row.scored, temperature)
        for name, values in scores.items():
            scores[name] = values.new_zeros(len(row.targets), *values.shape[1:]).index_copy(0, row.scored, values)
        return TokenScores(**scores)

    def _score_slice(self, hidden: Tensor, row: Row, part: RowSlice, temperature: float) -> TokenScores:
        places = row.predictors - part.start
        is_ours = (places >= 0) & (places < part.size)
        scores = self._score_some(hidden, replace(row, predictors=places), is_ours, temperature)
        return TokenScores(**{name: part.combine(values, is_ours) for name, values in scores.items()})

    @torch.no_grad()
    def scores(self, row: Row, temperature: float) -> TokenScores:
        """A forward pass that no backward pass follows."""
        with self.fused():
            scores: TokenScores = self(row, temperature)
        self.sharding.after_scoring()
        return scores

    def logprobs(self, row: Row, temperature: float) -> Tensor:
        return self.scores(row, temperature).logprobs

    def tokens_of(self, row: Row) -> Tokens:
        is_long = None
        if self.longest_short_input is not None:
            is_long = torch.zeros_like(row.ids, dtype=torch.bool)
            for tree in row.trees:
                is_long[tree.start : tree.end] = self.is_long(tree.longest)
        tokens = Tokens(row.ids, row.positions, is_long)
        if not any(tree.images for tree in row.trees):
            return tokens
        assert self.vision, "without it, the model would read the bare placeholders"
        return self.vision.fill_in(row, tokens)

    def mixer_for(self, row: Row, tokens: Tokens) -> Mixer | None:
        return RowMixer(row, tokens, self.kernels) if self.kernels else None

    def run_row(self, row: Row, tokens: Tokens, with_router_logits: bool = False) -> Any:
        """Only the states of the row's `predicting` places are sure to be right."""
        skipping = {"predicting": row.predicting} if self._fusion else {}
        with self._trimming_heap(row):
            return self.run_decoder(tokens, self.mixer_for(row, tokens), with_router_logits, **skipping)

    @contextmanager
    def _trimming_heap(self, row: Row) -> Iterator[None]:
        """On a CPU, each block leaves holes among the tensors that it keeps, which add half to their memory."""
        with ExitStack() as hooks:
            if row.ids.is_cpu and len(row.ids) >= SHORTEST_TRIMMED_ROW and torch.is_grad_enabled():
                for block in decoder_blocks(self.causal_lm)[BLOCKS_PER_TRIM - 1 :: BLOCKS_PER_TRIM]:
                    hooks.enter_context(block.register_forward_hook(lambda *_: release_freed_memory()))
            yield

    def hidden_states(self, tokens: Tokens, mixer: Mixer | None) -> Tensor:
        hidden: Tensor = self.run_decoder(tokens, mixer)[0][0]
        return hidden

    def run_decoder(self, tokens: Tokens, mixer: Mixer | None, with_router_logits: bool = False, **options: Any) -> Any:
        decoder = self.decoder
        options = {"use_cache": False} | options
        if mixer:
            options |= {"position_ids": tokens.positions[None], "mixer": mixer, "positions": tokens.positions}
        if tokens.axes is not None:
            options["position_ids"] = tokens.axes.T[:, None]
        if with_router_logits:
            options["output_router_logits"] = True
        with ExitStack() as stack:
            if (is_image := tokens.is_image) is not None and tokens.features is not None:
                embeddings, *deeper = tokens.features.unbind(1)

                def put_in_images(layer: nn.Module, inputs: object, of_text: Tensor) -> Tensor:
                    return torch.where(is_image[:, None], embeddings.to(of_text.dtype), of_text)

                stack.enter_context(decoder.get_input_embeddings().register_forward_hook(put_in_images))
                if deeper:
                    options["visual_pos_masks"] = is_image[None]
                    options["deepstack_visual_embeds"] = [features[is_image] for features in deeper]
            stack.enter_context(frequencies_by_token(decoder, tokens.is_long))
            stack.enter_context(self.hardware.autocast())
            if mixer:
                stack.enter_context(keeping_recipes())
            return decoder(input_ids=tokens.ids[None], **options)

    def fused(self) -> AbstractContextManager[None]:
        return self._fusion.applied() if self._fusion else nullcontext()

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Turn on LoRA's dropout and gradient checkpointing. The base model's dropout stays off."""
        for name, module in self.named_modules():
            if ".lora_dropout." in name or isinstance(module, GradientCheckpointingLayer):
                module.training = True
        try:
            with self.fused():
                yield
        finally:
            self.eval()
