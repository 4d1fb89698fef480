"""From a file and overrides to a checked Config, or to one error that lists every problem."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rlcli.config.axolotl.tables import CONVERTED, COUNTERPARTS, LEFTOVERS, REFUSED, RENAMED
from rlcli.config.axolotl.translation import translate
from rlcli.config.in_memory import stands_for_an_object, without_objects
from rlcli.config.keys import FIELDS, with_override, with_settings
from rlcli.config.origin import COMMAND_LINE, Origin, dotted, key_path, section_of, without_indices
from rlcli.config.rules import broken_rules
from rlcli.config.schema import Config
from rlcli.config.yaml_file import KeyPath, read_yaml
from rlcli.system.errors import UserError, did_you_mean

# With these in place of bad values, the checks can go on to find the other problems.
STAND_INS = {"rl": "grpo", "learning_rate": 1e-6}
UNKNOWN_KEY_ERRORS = ("extra_forbidden", "invalid_key")  # As pydantic names them.

EFFECTIVE_KEYS = [*FIELDS, *sorted([*RENAMED, *CONVERTED])]  # Only these are worth suggesting.

NEARLY_EQUAL = 0.92  # `max_completion_len` is within this of its key. `min_completion_length` is not.


@dataclass(frozen=True)
class Reading:
    config: Config | None  # If there are problems, without the keys at fault: fit only for further checks.
    problems: list[str]
    warnings: list[str]

    def checked(self) -> Config:
        if self.problems or self.config is None:
            raise UserError(*self.problems)
        return self.config


def load_config(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a YAML config. `overrides` maps dotted keys such as `trl.beta` to values that win over the file."""
    return read_config(Path(path), overrides or {}).checked()


def parse_config(data: Mapping[str, Any]) -> Config:
    return read_mapping(data).checked()


def read_mapping(data: Mapping[str, Any], strict: bool = False) -> Reading:
    return _read(data, places={}, folder=None, strict=strict)


def read_config(path: Path, overrides: Mapping[str, Any], strict: bool = False) -> Reading:
    document = read_yaml(path)
    if not isinstance(document.value, dict):
        raise UserError(f"{path}: a config is a mapping, with lines such as `base_model: ...`. This is not.")
    data = document.value
    places = {(): str(path)} | {key: f"{path}:{line}" for key, line in document.lines.items()}
    for key, value in overrides.items():
        where = key_path(key)
        data = with_override(data, where, value)
        places = {known: place for known, place in places.items() if known[: len(where)] != where}
        places = dict.fromkeys((where[:length] for length in range(1, len(where) + 1)), COMMAND_LINE) | places
    return _read(data, places, path.resolve().parent, strict)


def _read(data: Mapping[str, Any], places: Mapping[KeyPath, str], folder: Path | None, strict: bool) -> Reading:
    data, objects = without_objects(data)
    data, places = _with_warm_starts_keys(data, places)
    draft = translate(data, places, [Path.cwd(), *([folder] if folder else [])])
    if draft.get("rewards.workers") is None and objects and _has_reward_objects(data):
        draft.offer("rewards.workers", 0, "trl.reward_funcs")  # So that a closure sees and changes its real variables.
    origin = Origin(draft.places, notes=draft.notes, for_transforms=draft.for_transforms, objects=objects)
    written = set(_set_paths(data)) | set(_set_paths(draft.data))
    config, errors = _validate(draft.data)
    problems: dict[KeyPath, str] = {}  # A value that fits no branch of a union is reported once per branch.
    for details in errors:
        path = details["loc"]
        if details["type"] not in UNKNOWN_KEY_ERRORS:
            problems.setdefault(_schema_path(path), _explain(details))
            continue
        message, is_slip = _judge_unknown(path, written)
        if strict or is_slip or origin.place_of(path) == COMMAND_LINE:
            problems[path] = message
        else:
            origin.warnings.append(origin.locate(f"{message} It is ignored."))
    found = [*draft.problems, *problems.values()]
    if config:
        if folder:
            config = with_settings(config, {"search_paths": [str(folder), *config.search_paths]})
        config._origin = origin
        found += broken_rules(config)
    return Reading(config, [origin.locate(problem) for problem in found], origin.warnings)


def _with_warm_starts_keys(
    data: dict[str, Any], places: Mapping[KeyPath, str]
) -> tuple[dict[str, Any], Mapping[KeyPath, str]]:
    """A run without RL may give its data and its learning rate under `warm_start` alone."""
    if data.get("max_steps") != 0 or not isinstance(data.get("warm_start"), dict):
        return data, places
    own = dict(data["warm_start"])
    moved = {key: own.pop(key) for key in ("datasets", "learning_rate") if key in own and data.get(key) is None}
    old_starts = [("warm_start", key) for key in moved]
    moved_places = {path[1:]: place for path, place in places.items() if path[:2] in old_starts}
    return data | moved | {"warm_start": own}, {**places, **moved_places}


def _has_reward_objects(data: Any, is_in_rewards: bool = False) -> bool:
    if isinstance(data, dict):
        return any(_has_reward_objects(value, is_in_rewards or key == "reward_funcs") for key, value in data.items())
    if isinstance(data, list):
        return any(_has_reward_objects(item, is_in_rewards) for item in data)
    return is_in_rewards and isinstance(data, str) and stands_for_an_object(data)


def _set_paths(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    if value is not None:
        yield path
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _set_paths(child, (*path, key))


def _validate(data: dict[Any, Any]) -> tuple[Config | None, list[ErrorDetails]]:
    """The config without its invalid keys, which are removed from `data`, and the schema's errors."""
    try:
        return Config.model_validate(data), []
    except ValidationError as error:
        errors = error.errors()
    for details in errors:
        path = details["loc"]
        if details["type"] not in UNKNOWN_KEY_ERRORS:
            path = _schema_path(path)
            while isinstance(path[-1], int):  # A list is removed whole if one of its entries is invalid.
                path = path[:-1]
        section = section_of(data, path)
        for key in list(section):
            if key == path[-1] or not isinstance(key, str):
                del section[key]
    try:
        return Config.model_validate(STAND_INS | {k: v for k, v in data.items() if v is not None}), errors
    except ValidationError:
        return None, errors


def _schema_path(path: KeyPath) -> KeyPath:
    while without_indices(path) not in FIELDS:  # pydantic appends the name of a union's branch.
        path = path[:-1]
    return path


def _explain(details: ErrorDetails) -> str:
    path, kind, given = _schema_path(details["loc"]), details["type"], details["input"]
    if kind == "missing":
        cause = f"is missing. {FIELDS[without_indices(path)].description or 'Add this section'}"
    elif kind == "value_error":
        cause = str(details["ctx"]["error"])
    elif kind == "model_type":
        cause = f"should be a mapping of keys, not {_shown(given)}"
    else:
        cause = f"{details['msg'].removeprefix('Input ')}, not {_shown(given)}"
        if kind == "string_type" and isinstance(given, int | float):
            cause += ". Put it in quotes"
    return f"`{dotted(path)}` {cause.rstrip('.')}."


def _shown(value: Any) -> str:
    # A misplaced section may hold a secret.
    return f"a {type(value).__name__}" if isinstance(value, dict | list) else f"{value!r:.60}"


def _judge_unknown(path: KeyPath, set_paths: Collection[KeyPath]) -> tuple[str, bool]:
    """The message for an unknown key, and whether it plainly means a real key that the file does not set."""
    name, section = str(path[-1]), without_indices(path[:-1])
    start = f"`{dotted((*path[:-1], name))}` is not a known key."
    if name in COUNTERPARTS and section in ("", "trl"):
        return f"{start} Did you mean `{COUNTERPARTS[name]}`?", False
    siblings = _names_in(section, EFFECTIVE_KEYS)
    # A misspelt key that is refused asks for something that the run would not do, so that is a slip as well.
    if meant := [key for key in (*siblings, *_names_in(section, sorted(REFUSED))) if _is_misspelling(name, key)]:
        is_set = any((*path[:-1], sibling) in set_paths for sibling in meant)
        return f"{start} Did you mean `{meant[0]}`?", not is_set
    if homes := [key for key in FIELDS if f".{key}".endswith(f".{name}")]:
        homes.sort(key=lambda key: key.count("."))  # `warm_start` has namesakes of keys at the top level.
        home = homes[0].rpartition(".")[0]
        # Words such as `name` and `port` are too common to be sure of.
        is_plain = home in ("", "trl") or "_" in name or "." in name
        is_set = any(without_indices(known) == homes[0] and known != path for known in set_paths)
        advice = f"It belongs under `{home}:`." if home else "It belongs at the top level."
        return f"{start} {advice}", is_plain and not is_set and f"{section}.{name}" not in LEFTOVERS
    return start + (did_you_mean(name, siblings) or did_you_mean(name, FIELDS) or " See docs/config.md."), False


def _names_in(section: str, keys: list[str]) -> list[str]:
    return [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == section]


def _is_misspelling(written: str, key: str) -> bool:
    written = written.strip().lower().replace("-", "_").replace(" ", "_")
    start = _shared_start(written, key)
    end = _shared_start(written[start:][::-1], key[start:][::-1])
    wrong, right = written[start : len(written) - end], key[start : len(key) - end]
    if (wrong + right).isdecimal():
        return False  # Another number makes another key.
    is_one_slip = max(len(wrong), len(right)) <= 1 or (len(wrong) == 2 and wrong == right[::-1])
    return (is_one_slip and len(key) > 3) or SequenceMatcher(None, written, key).ratio() >= NEARLY_EQUAL


def _shared_start(first: str, second: str) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
