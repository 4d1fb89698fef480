"""The sizes that decide a model's memory, whatever its config calls them."""

import math
from dataclasses import dataclass

from transformers import PreTrainedConfig

# Their configs do not say that they normalise queries and keys.
HEAD_NORMALISING_FAMILIES = ("qwen3", "gemma3", "gemma4", "olmo2", "olmo3")


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int  # Of the experts that one token uses, in a mixture.
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    normalises_heads: bool = False
    experts_per_token: int = 0  # Zero in a dense model.
    state: int = 0  # The numbers that a hybrid's recurrent layers hold for one sequence.

    @classmethod
    def of(cls, model_config: PreTrainedConfig) -> "Shape":
        config = model_config.get_text_config()

        # Gemma 4's layers differ in their heads, and its config refuses to give one size for all.
        layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]

        def size(name: str, default: int) -> int:
            values = [getattr(layer, name, None) or default for layer in layers]
            return int(max(max(value) if isinstance(value, list) else value for value in values))

        hidden, heads = size("hidden_size", 0), size("num_attention_heads", 1)
        intermediate = size("moe_intermediate_size", size("intermediate_size", 4 * hidden))
        experts_per_token = size("num_experts_per_tok", size("top_k_experts", 0))
        state_of_layer = math.prod(
            size(f"linear_{part}", 0) for part in ("num_value_heads", "key_head_dim", "value_head_dim")
        )
        return cls(
            layers=size("num_hidden_layers", 1),
            hidden=hidden,
            intermediate=intermediate * max(experts_per_token, 1),
            heads=heads,
            key_heads=size("num_key_value_heads", heads),
            head_size=size("qk_head_dim", size("head_dim", hidden // heads)),
            vocabulary=size("vocab_size", 1),
            normalises_heads=config.model_type.startswith(HEAD_NORMALISING_FAMILIES),
            experts_per_token=experts_per_token,
            state=list(getattr(config, "layer_types", None) or []).count("linear_attention") * state_of_layer,
        )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def cache_per_token(self) -> int:
        return 2 * self.layers * self.key_width
