"""Prompts with images go to vLLM's token route, since /v1/completions takes none. This translates between the two."""

import hashlib
from typing import Any

from rlcli.data.processor import Processor
from rlcli.system.errors import UserError
from rlcli.types import ModelInput

ROUTE = "/inference/v1/generate"
OUTER_FIELDS = ("model", "cache_salt")
IMPLIED_FIELDS = ("return_tokens_as_token_ids", "return_token_ids")


def request_body(prompt: ModelInput, settings: dict[str, Any], processor: Processor) -> dict[str, Any]:
    """vLLM expands every placeholder that it finds, so it must get the prompt with one for each image."""
    parts = []
    for url in map(processor.data_url, prompt.images):
        # vLLM keeps an image's features under this id. With the salt, new weights encode it anew.
        identity = hashlib.sha256(f"{settings.get('cache_salt')} {url}".encode()).hexdigest()
        parts.append({"type": "image_url", "url": url, "uuid": identity})
    sampling = {key: value for key, value in settings.items() if key not in OUTER_FIELDS + IMPLIED_FIELDS}
    body = {"token_ids": prompt.unexpanded_ids, "content_parts": parts, "sampling_params": sampling}
    return body | {key: settings[key] for key in OUTER_FIELDS if key in settings} | {"return_token_ids": True}


def as_completion(reply: dict[str, Any], prompt: ModelInput) -> dict[str, Any]:
    """vLLM has a processor of its own, and would sample for another prompt than is trained without a word."""
    if (theirs := reply["prompt_token_ids"]) != prompt.ids:
        raise UserError(
            f"vLLM turns a prompt with images into other tokens than the trainer does ({len(theirs):,} against "
            f"{len(prompt.ids):,}). Start the server with this config's `processor_kwargs`, set `image_size`, or set "
            "`trl.use_vllm: false`."
        )
    return {"choices": [choice | {"logprobs": _logprobs(choice.get("logprobs"))} for choice in reply["choices"]]}


def _logprobs(reported: dict[str, Any] | None) -> dict[str, Any]:
    tokens = reported["content"] if reported else []
    return {
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": [
            {str(other["token_id"]): other["logprob"] for other in (token, *token["top_logprobs"])} for token in tokens
        ],
    }
