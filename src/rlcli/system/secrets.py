"""Keep credentials out of everything that rlcli prints or writes."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

HIDDEN = "<hidden>"
SHORTEST_SECRET = 8  # A shorter value would also match ordinary text.

# These names mean a credential, whatever the value.
_CREDENTIAL = re.compile(
    r"(secret|passw(or)?d|credentials?|authorization)$|(api|access|private|secret)[-_]?key"
    r"|(^|(hf|hub|api|auth|access|bearer|refresh|session)[-_]?)token$",
    re.IGNORECASE,
)
# These also serve for settings such as `secret_word` and `answer_token`, so the value must be too long for a word.
_MAYBE_CREDENTIAL = re.compile(r"secret|passw(or)?d|credential|authorization|(^|[-_])token$", re.IGNORECASE)
_LONG_WORD = re.compile(r"(Bearer )?\S{16,}|(?=.*\d)(?=.*[a-zA-Z])\S{8,}")
# These are mostly settings, such as `answer_key`, so the value must look like a key.
_SELDOM_CREDENTIAL = re.compile(r"key$|auth|bearer|token", re.IGNORECASE)
_KEY = re.compile(r"(Bearer )?(?=.*\d)[\w.+=-]{16,}")

_MARKER = re.compile(r"\s*[<\[].*[>\]]\s*")  # Such as `</answer>` or `[PAD]`.
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_URL_TOKEN = re.compile(r"([?&][\w-]*(?:token|sig|signature|key|credential)=)[^&\s`'\"]+", re.IGNORECASE)


def hide_known_values(text: str, others: Iterable[str] = ()) -> str:
    """Hide the values of environment variables such as HF_TOKEN, and any others that are known to be secret."""
    in_environment = [value for name, value in os.environ.items() if _may_be_credential(name)]
    for value in (*in_environment, *others):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, HIDDEN)
    return text


def hide_in_text(text: str) -> str:
    """Also hides whatever looks like a password or a token in a URL, so it is not for text that a model reads."""
    text = _URL_PASSWORD.sub(HIDDEN, hide_known_values(text))
    return _URL_TOKEN.sub(rf"\1{HIDDEN}", text)


def hide_in_data(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: HIDDEN if _is_secret(str(key), value) else hide_in_data(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_hide_in_arguments(before, item) for before, item in pairwise([None, *data])]
    return hide_in_text(data) if isinstance(data, str) else data


def secret_values(data: Any) -> Iterator[str]:
    """The secrets in some settings."""
    for path, value in _strings(data):
        if _is_secret(str(path[-1]), value):
            yield value.removeprefix("Bearer ")
        yield from (login.partition(":")[2] for login in _URL_PASSWORD.findall(value))
        yield from (found[0].removeprefix(found[1]) for found in _URL_TOKEN.finditer(value))


def hidden_keys(data: Any) -> Iterator[tuple[str | int, ...]]:
    """Where a copy of a config has had its secrets taken out."""
    for path, value in _strings(data):
        if value == HIDDEN or f"={HIDDEN}" in value or f"{HIDDEN}@" in value:
            yield path


def _strings(data: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if isinstance(data, str):
        yield path, data
    elif isinstance(data, dict | list):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _strings(item, (*path, key))


def _may_be_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name) or _MAYBE_CREDENTIAL.search(name))


def _is_secret(name: str, value: Any) -> bool:
    if not isinstance(value, str):
        return bool(value and _CREDENTIAL.search(name))
    if not value or _MARKER.fullmatch(value):
        return False
    if _CREDENTIAL.search(name):
        return True
    if _MAYBE_CREDENTIAL.search(name):
        return bool(_LONG_WORD.fullmatch(value))
    return bool(_SELDOM_CREDENTIAL.search(name) and _KEY.fullmatch(value))


def _hide_in_arguments(before: Any, item: Any) -> Any:
    """A list may be a command line, with `--hf-token X` or `--hf-token=X`."""
    if isinstance(before, str) and before.startswith("--") and "=" not in before and _may_be_credential(before):
        return HIDDEN
    if isinstance(item, str) and item.startswith("--"):
        flag, equals, _ = item.partition("=")
        if equals and _may_be_credential(flag):
            return f"{flag}={HIDDEN}"
    return hide_in_data(item)
