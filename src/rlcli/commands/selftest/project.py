"""A random model, a few prompts and a reward that the model can learn. Nothing is downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rlcli.config.loading import load_config
from rlcli.config.schema import Config

END_ID, VOCABULARY = 0, 128
PROMPT_LENGTH = 12
# The smallest that every kernel accepts.
TINY = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
LORA = {"adapter": "lora", "lora_r": 8, "lora_target_linear": True, "learning_rate": 0.003}


class CheckFailed(Exception):
    """The message gives the figures."""


def require(holds: bool, finding: str) -> str:
    """The finding is the check's detail, whether it passes or fails."""
    if not holds:
        raise CheckFailed(finding)
    return finding


def low_ids(completion_ids: list[list[int]]) -> list[float]:
    """The reward: the share of a completion's tokens that are in the lower half of the vocabulary."""
    return [sum(token < VOCABULARY // 2 for token in ids) / len(ids) for ids in completion_ids]


@dataclass(frozen=True)
class Project:
    folder: Path
    vllm: str | None = None  # The `vllm` command.

    def create(self, **shape: int) -> None:
        """Write the model, the prompts and the config."""
        sizes = {"vocab_size": VOCABULARY, "num_key_value_heads": 2} | TINY | shape
        settings = AutoConfig.for_model(
            "llama", initializer_range=0.05, bos_token_id=None, eos_token_id=END_ID, **sizes
        )
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).save_pretrained(self.folder / "model")
        characters = {"<end>": END_ID} | {chr(code): code for code in range(1, VOCABULARY)}
        tokenizer = Tokenizer(models.BPE(characters, merges=[]))
        tokenizer.decoder = decoders.Fuse()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(self.folder / "model")

        prompts = [{"prompt": f"Say {number}".ljust(PROMPT_LENGTH, "!")} for number in range(16)]
        (self.folder / "prompts.json").write_text(json.dumps(prompts))
        trl = {"reward_funcs": [f"{__name__}.low_ids"], "num_generations": 16, "max_completion_length": 8}
        config = {
            "base_model": str(self.folder / "model"),
            "datasets": [{"path": str(self.folder / "prompts.json")}],
            "output_dir": str(self.folder / "run"),
            "overwrite_output_dir": True,
            "rl": "grpo",
            "trl": trl | {"use_vllm": False},
            "rewards": {"workers": 0},
            "bf16": True,
            "val_set_size": 4,
            "prompts_per_step": 2,
            "max_steps": 20,
            "learning_rate": 0.0003,
            "lr_scheduler": "constant",
            "save_strategy": "no",
        }
        (self.folder / "config.yaml").write_text(json.dumps(config))

    def config(self, overrides: dict[str, Any] | None = None) -> Config:
        return load_config(self.folder / "config.yaml", overrides)

    def logged(self, file: str, key: str) -> list[float]:
        """A column of the latest run's `metrics` or `eval`."""
        lines = (self.folder / "run" / f"{file}.jsonl").read_text().splitlines()
        return [json.loads(line)[key] for line in lines]
