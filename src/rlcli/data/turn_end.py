"""The token with which the chat template ends the assistant's turn. A base model's own files do not name it."""

import json
import logging
from collections.abc import Sequence

from rlcli.data.renderer import TAG, Renderer

log = logging.getLogger(__name__)

MARK = "rlclimark"


def with_end_of_template(end_ids: list[int], renderer: Renderer, stops: Sequence[str]) -> list[int]:
    """`end_ids`, and the template's end of turn if none of them is part of it."""
    closing, tokenizer = after_answer(renderer), renderer.tokenizer
    found = TAG.search(closing)
    if not found or set(end_ids) & set(tokenizer.encode(closing, add_special_tokens=False)):
        return end_ids
    marker = found[0]
    special = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    if marker in special:
        log.info(f"`{marker}` ends a completion too, because the chat template ends each turn with it.")
        return sorted([*end_ids, special[marker]])
    if not any(stop in closing for stop in stops):
        log.warning(
            f"The chat template ends each turn with `{marker}`, which is no special token of this tokenizer, so a "
            f"completion would run on past it. Set `rollout.stop: [{json.dumps(marker, ensure_ascii=False)}]`, or "
            "make it the `eos_token` under `special_tokens`."
        )
    return end_ids


def after_answer(renderer: Renderer) -> str:
    """All that the template writes after the assistant's text."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
    try:
        return renderer.apply_template(chat, {}).partition(MARK)[2]
    except Exception:  # A template may need more than this chat has. The real prompts have passed through it.
        return ""
