"""A reward model: a sequence classifier with one output, which reads the prompt with its completion, as in TRL."""

from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers.utils.logging import disable_progress_bar

from rlcli.config.specs import FunctionSpec
from rlcli.data.messages import text_of
from rlcli.system.errors import UserError, first_line
from rlcli.types import Message
from rlcli.workers.importing import with_variables


class RewardModel:
    def __init__(self, entry: FunctionSpec, trust_remote_code: bool, with_weights: bool) -> None:
        self._place = f"`{entry.key}`: the reward model `{entry.path}`"
        source, options = entry.search.locate(entry.path), {"trust_remote_code": trust_remote_code}
        kwargs = with_variables(entry) or {}
        self._model: Any = None
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(source, **options)
            model_config = AutoConfig.from_pretrained(source, **options)
            self._check(model_config, Path(source))
            self.context_length: int | None = getattr(model_config.get_text_config(), "max_position_embeddings", None)
            if with_weights:
                self._model = self._load(source, options | kwargs)
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise UserError(
                f"{self._place} cannot be loaded: {first_line(error)}. Check the folder or Hub id. "
                "A function is written as `module.function` or `file.py:function`."
            ) from None

    def _check(self, model_config: PreTrainedConfig, folder: Path) -> None:
        """What the config tells, and the names of a local model's weights."""
        is_own_code = "AutoModelForSequenceClassification" in getattr(model_config, "auto_map", {})
        can_classify = is_own_code or type(model_config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if model_config.num_labels != 1 or not can_classify:
            raise UserError(f"{self._place} is no classifier with one output. Use a model trained as a reward.")
        names = [name for file in folder.glob("*.safetensors") for name in safe_open(file, "pt").offset_keys()]
        is_language_model = any(name.endswith("ForCausalLM") for name in model_config.architectures or ())
        if is_language_model and names and "score.weight" not in names:
            raise self._untrained("score.weight")

    def _untrained(self, weight: str) -> UserError:
        return UserError(f"{self._place} lacks `{weight}`, so its scores would be random. Use a trained one.")

    def _load(self, source: str, options: dict[str, Any]) -> Any:
        disable_progress_bar()
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        options = {"dtype": torch.float32 if device.type == "cpu" else "auto", "device_map": device} | options
        model, report = AutoModelForSequenceClassification.from_pretrained(source, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise self._untrained(missing[0])
        if model.config.pad_token_id is None:
            model.config.pad_token_id = -1  # No token, so that the last one is scored, whichever it is.
        return model.eval()

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float | None]:
        """One at a time, so that no score depends on padding. Without weights, it checks its inputs and scores none."""
        scores: list[float | None] = []
        for prompt, completion in zip(prompts, completions, strict=True):
            text = prompt + completion if isinstance(prompt, str) else self._rendered(_joined(prompt, completion))
            inputs = self._tokenizer(text, add_special_tokens=False, return_tensors="pt", verbose=False)
            if self._model is None:
                scores.append(None)
            else:
                scores.append(self._model(**inputs.to(self._model.device)).logits[0, 0].item())
        return scores

    def _rendered(self, messages: list[Message]) -> str:
        if not self._tokenizer.chat_template:
            raise UserError("the prompts are chats, but this reward model has no chat template. Give it one.")
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except TemplateError as error:
            raise UserError(
                f"this reward model's chat template refuses the prompts: {first_line(error)}. Change the messages."
            ) from None


def _joined(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """A completion goes on from a prompt's last message if that is the assistant's, so the two are one turn."""
    prompt = [message | {"content": text_of(message)} for message in prompt]  # A reward model sees no images.
    if prompt[-1]["role"] != "assistant":
        return prompt + completion
    content = (prompt[-1].get("content") or "") + (completion[0].get("content") or "")
    return [*prompt[:-1], prompt[-1] | completion[0] | {"content": content}, *completion[1:]]
