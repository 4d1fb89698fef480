"""Keep credentials out of everything that rlcli prints or writes.

A secret is known by its name, in the environment or the config. Most are *keys*, which no text holds by chance, so
they are taken out of everything. A weak password such as `postgres` is also a word, and text for or by the model keeps
it: hiding it there would change what is learned, and the gaps would give it away.

A variable that a `kwargs` refers to as `${NAME}` is a secret under any name. The reference itself is none.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

HIDDEN = "<hidden>"
SHORTEST_SECRET = 8  # A shorter value would also match ordinary text.
REFERENCE = re.compile(r"\$(?P<escape>\$?)\{(?P<name>[A-Z_][A-Z0-9_]*)\}")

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
_SELDOM_CREDENTIAL = re.compile(r"key$|auth|bearer|token(?!i[sz])", re.IGNORECASE)
_KEY = re.compile(r"(Bearer )?(?=.*\d)[\w.+=-]{16,}")
# Providers' keys are known by their form, under any name.
_ISSUED_KEY = re.compile(
    r"\b(?:(?:sk-|xai-|gsk_|xox[abps]-|glpat-|github_pat_)(?=[\w-]*\d)(?=[\w-]*[A-Z]|[\w-]*[0-9a-f]{16})[\w-]{16,}"
    r"|sk-(?:proj|ant)-[\w-]{16,}|(?:hf|gh[opsu])_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16}|AIza[\w-]{35})"
)
_KEY_VARIABLE = re.compile(r"(key|auth)$", re.IGNORECASE)

_MARKER = re.compile(r"\s*[<\[].*[>\]]\s*")  # Such as `</answer>` or `[PAD]`.
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_URL_PARAMETER = re.compile(r"([?&])([\w-]*(?:token|sig|signature|key|credential))=([^&\s`'\"]+)", re.IGNORECASE)
_SIGNING_PARAMETER = re.compile(r"key|sig|.*signature", re.IGNORECASE)
_ONLY_REFERENCES = re.compile(r"((?i:Bearer|Basic|Token) )?(\$\{[A-Z_][A-Z0-9_]*\}:?)+")


# Global, as the environment is.
_keys_in_settings: set[str] = set()
_referenced_variables: set[str] = set()


def remember_keys(settings: Any) -> None:
    """From now on, hide the keys in these settings wherever else they turn up."""
    _keys_in_settings.update(filter(_is_key, secret_values(settings)))
    for path, text in _strings(settings):
        if "kwargs" in path:
            _referenced_variables.update(_variables_in(text))


def remember_variable(name: str) -> None:
    """From now on, hide this environment variable's value."""
    _referenced_variables.add(name)


def _variables_in(text: str) -> list[str]:
    return [reference["name"] for reference in REFERENCE.finditer(text) if not reference["escape"]]


def _values_of(variables: Iterable[str]) -> Iterator[str]:
    """A path that exists is no secret, and hiding it would take the run's own folders out of its settings."""
    for name in variables:
        value = os.environ.get(name, "").strip()
        if value and not _is_path(value):
            yield value.removeprefix("Bearer ")


def _is_path(value: str) -> bool:
    return value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (Path raises if it is too long)


def _is_reference(value: str) -> bool:
    return bool(_ONLY_REFERENCES.fullmatch(value))


@dataclass(frozen=True)
class Secrets:
    """The values that are known to be secret. Making this reads the environment, so keep it for a batch of rows."""

    values: tuple[str, ...]  # Longest first, as one may hold another.

    @classmethod
    def known(cls) -> "Secrets":
        return cls.in_environment_and(_keys_in_settings)

    @classmethod
    def in_environment_and(cls, others: Iterable[str]) -> "Secrets":
        values = {*others, *(secret for variable in os.environ.items() for secret in _in_variable(*variable))}
        values.update(_values_of(tuple(_referenced_variables)))  # A copy, as another thread may add to it.
        values = {value for value in values if len(value) >= SHORTEST_SECRET}
        values |= {json.dumps(value)[1:-1] for value in values}  # As JSON, and mostly Python, would quote them.
        return cls(tuple(sorted(values, key=len, reverse=True)))

    @cached_property
    def keys(self) -> list[str]:
        return list(filter(_is_key, self.values))

    def has_key(self, data: Any) -> bool:
        return bool(self.keys) and self.has_key_in_json(json.dumps(data, default=str, skipkeys=True))

    def has_key_in_json(self, text: str) -> bool:
        return any(key in text for key in self.keys)

    def without_keys(self, data: Any) -> Any:
        return _with_each_text(data, lambda text: _replaced(text, self.keys))

    def without_any(self, data: Any) -> Any:
        """Also hides weak passwords and whatever looks like a credential, so it is not for what a model reads."""
        return _with_each_text(data, self._without_any)

    def _without_any(self, text: str) -> str:
        text = _ISSUED_KEY.sub(HIDDEN, _replaced(text, self.values))
        return _URL_PARAMETER.sub(_without_credential, _URL_PASSWORD.sub(_without_login, text))


def _without_login(login: re.Match[str]) -> str:
    _, _, password = login[0].partition(":")
    return login[0] if _is_reference(password or login[0]) else HIDDEN


def _without_credential(parameter: re.Match[str]) -> str:
    return f"{parameter[1]}{parameter[2]}={HIDDEN}" if _is_credential(parameter) else parameter[0]


def _is_credential(parameter: re.Match[str]) -> bool:
    """As against `page_token=2` or `sort_key=price`."""
    _, name, value = parameter.groups()
    if _is_reference(value):
        return False
    return bool(_SIGNING_PARAMETER.fullmatch(name)) or _is_secret(name, value)


@lru_cache(maxsize=4096)
def _in_variable(name: str, value: str) -> tuple[str, ...]:
    found = [*_within(value)]
    is_setting = _MARKER.fullmatch(value) and "{" not in value  # JSON, on the other hand, may hold credentials.
    is_named_so = _may_be_credential(name) or (_KEY_VARIABLE.search(name) and _KEY.fullmatch(value))
    if is_named_so and not is_setting and not _is_path(value):
        found.append(value.strip().removeprefix("Bearer "))
    return tuple(found)


def _within(text: str) -> Iterator[str]:
    yield from _ISSUED_KEY.findall(text)
    passwords = (login.partition(":")[2] for login in _URL_PASSWORD.findall(text))
    yield from (password for password in passwords if not _is_reference(password))
    yield from (parameter[3] for parameter in _URL_PARAMETER.finditer(text) if _is_credential(parameter))


def _is_key(value: str) -> bool:
    return len(value) >= 2 * SHORTEST_SECRET or bool(_LONG_WORD.fullmatch(value))


def _replaced(text: str, values: Iterable[str]) -> str:
    for value in values:
        text = text.replace(value, HIDDEN)
    return text


def _with_each_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {_with_each_text(name, change): _with_each_text(value, change) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [_with_each_text(item, change) for item in data]
    return change(data) if isinstance(data, str) else data


def hide_in_text(text: str) -> str:
    """For messages and settings."""
    return str(Secrets.known().without_any(text))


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
        yield from _within(value)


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
    if not value or _MARKER.fullmatch(value) or _is_reference(value):
        return False
    if _CREDENTIAL.search(name):
        return True
    if _MAYBE_CREDENTIAL.search(name):
        return bool(_LONG_WORD.fullmatch(value))
    return bool(_SELDOM_CREDENTIAL.search(name) and _KEY.fullmatch(value))


def _hide_in_arguments(before: Any, item: Any) -> Any:
    """A list may be a command line, with `--hf-token X` or `--hf-token=X`."""
    if isinstance(item, str) and _is_reference(item):
        return item
    if isinstance(before, str) and before.startswith("--") and "=" not in before and _may_be_credential(before):
        return HIDDEN
    if isinstance(item, str) and item.startswith("--"):
        flag, equals, value = item.partition("=")
        if equals and _may_be_credential(flag) and not _is_reference(value):
            return f"{flag}={HIDDEN}"
    return hide_in_data(item)
