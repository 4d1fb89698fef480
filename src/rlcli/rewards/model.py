"""A reward model: a sequence classifier with one output, which reads the prompt with its completion, as in TRL."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from rlcli.config.specs import FunctionSpec
from rlcli.system.errors import UserError, first_line


class RewardModel:
    def __init__(self, entry: FunctionSpec, trust_remote_code: bool, with_weights: bool) -> None:
        self._place = f"`{entry.key}`: the reward model `{entry.path}`"
        source, options = entry.search.locate(entry.path), {"trust_remote_code": trust_remote_code}
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(source, **options)
            model_config = AutoConfig.from_pretrained(source, **options)
            if model_config.num_labels != 1:
                raise UserError(f"{self._place} is no classifier with one output. Use a model trained as a reward.")
            if with_weights:
                self._model = self._load(source, options | (entry.kwargs or {}))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(
                f"{self._place} cannot be loaded: {first_line(error)}. Check the folder or Hub id. "
                "A function is written as `module.function` or `file.py:function`."
            ) from None

    def _load(self, source: str, options: dict[str, Any]) -> Any:
        disable_progress_bar()
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        options = {"dtype": torch.float32 if device.type == "cpu" else "auto", "device_map": device} | options
        model, report = AutoModelForSequenceClassification.from_pretrained(source, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{self._place} lacks `{missing[0]}`, so its scores would be random. Use a trained one.")
        if model.config.pad_token_id is None:
            model.config.pad_token_id = -1  # No token, so that the last one is scored, whichever it is.
        return model.eval()

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        """One at a time, so that no score depends on padding."""
        scores = []
        for prompt, completion in zip(prompts, completions, strict=True):
            whole = prompt + completion
            if not isinstance(whole, str):
                if not self._tokenizer.chat_template:
                    raise UserError("the prompts are chats, but this reward model has no chat template. Give it one.")
                whole = self._tokenizer.apply_chat_template(whole, tokenize=False)
            inputs = self._tokenizer(whole, add_special_tokens=False, return_tensors="pt").to(self._model.device)
            scores.append(self._model(**inputs).logits[0, 0].item())
        return scores
