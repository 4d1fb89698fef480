"""Keep credentials out of everything that rlcli prints or writes."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|credential|authorization|(api|access|private)[-_]?key"
    r"|(^|[-_])(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)token$",
    re.IGNORECASE,
)
# These names also serve for ordinary settings, such as `answer_key`, so the value must look like a key too.
_DOUBTFUL_NAME = re.compile(r"key$|auth|bearer|token", re.IGNORECASE)
_KEY_SHAPE = re.compile(r"(Bearer )?(?=.*\d)[\w.+=-]{16,}")
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_URL_TOKEN = re.compile(r"([?&][\w-]*(?:token|sig|signature|key|credential)=)[^&\s`'\"]+", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def hide_in_text(text: str) -> str:
    """Hide passwords and tokens in URLs, and the values of environment variables such as HF_TOKEN."""
    for name, value in os.environ.items():
        if len(value) >= 8 and is_secret_name(name):
            text = text.replace(value, HIDDEN)
    return _URL_TOKEN.sub(rf"\1{HIDDEN}", _URL_PASSWORD.sub(HIDDEN, text))


def hide_in_data(data: Any) -> Any:
    if isinstance(data, dict):
        return {k: HIDDEN if _is_secret(str(k), v) else hide_in_data(v) for k, v in data.items()}
    if isinstance(data, list):
        return [_hide_in_arguments(before, item) for before, item in pairwise([None, *data])]
    return hide_in_text(data) if isinstance(data, str) else data


def _is_secret(name: str, value: Any) -> bool:
    if isinstance(value, str) and re.fullmatch(r"\s*<.*>\s*", value):  # Such as `end_token: </answer>`.
        return False
    looks_like_a_key = isinstance(value, str) and _DOUBTFUL_NAME.search(name) and _KEY_SHAPE.fullmatch(value)
    return bool(value and (is_secret_name(name) or looks_like_a_key))


def hidden_keys(data: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[str | int, ...]]:
    """Where a copy of a config has had its secrets taken out."""
    if isinstance(data, str) and (data == HIDDEN or f"={HIDDEN}" in data or f"{HIDDEN}@" in data):
        yield path
    for key, item in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else []:
        yield from hidden_keys(item, (*path, key))


def _hide_in_arguments(before: Any, item: Any) -> Any:
    """A list may be a command line, with `--hf-token X` or `--hf-token=X`."""
    if isinstance(before, str) and before.startswith("--") and "=" not in before and is_secret_name(before):
        return HIDDEN
    flag, equals, _ = item.partition("=") if isinstance(item, str) else ("", "", "")
    return f"{flag}={HIDDEN}" if equals and flag.startswith("--") and is_secret_name(flag) else hide_in_data(item)
