"""Tell a slip, which would quietly lose a setting, from a key that is merely foreign."""

from collections.abc import Collection
from difflib import SequenceMatcher
from typing import NamedTuple

from rlcli.config.axolotl import KNOWN_KEYS
from rlcli.config.keys import all_keys
from rlcli.config.origin import dotted, without_indices
from rlcli.config.yaml_file import KeyPath
from rlcli.system.errors import did_you_mean

NEARLY_EQUAL = 0.92  # `max_completion_len` is within this of its key. `min_completion_length` is not.


class Verdict(NamedTuple):
    message: str
    is_slip: bool  # It plainly means a real key, which the file does not set.


def judge_unknown(path: KeyPath, set_paths: Collection[KeyPath]) -> Verdict:
    name, section = str(path[-1]), without_indices(path[:-1])
    start = f"`{dotted((*path[:-1], name))}` is not a known key."
    ours = [key for key, _ in all_keys()]
    siblings = [key.rpartition(".")[2] for key in (*ours, *sorted(KNOWN_KEYS)) if key.rpartition(".")[0] == section]
    if meant := [sibling for sibling in siblings if _is_misspelling(name, sibling)]:
        is_set = any((*path[:-1], sibling) in set_paths for sibling in meant)
        return Verdict(f"{start} Did you mean `{meant[0]}`?", not is_set)
    if homes := [key for key in ours if f".{key}".endswith(f".{name}")]:
        home = homes[0].rpartition(".")[0]
        # Words such as `name` and `port` are too common to be sure of.
        is_plain = home in ("", "trl") or "_" in name or "." in name
        is_set = any(without_indices(known) == homes[0] and known != path for known in set_paths)
        advice = f"It belongs under `{home}:`." if home else "It belongs at the top level."
        return Verdict(f"{start} {advice}", is_plain and not is_set)
    return Verdict(start + (did_you_mean(name, siblings) or did_you_mean(name, ours) or " See docs/config.md."), False)


def _is_misspelling(written: str, key: str) -> bool:
    written = written.strip().lower().replace("-", "_").replace(" ", "_")
    start = _shared_start(written, key)
    end = _shared_start(written[start:][::-1], key[start:][::-1])
    wrong, right = written[start : len(written) - end], key[start : len(key) - end]
    if (wrong + right).isdecimal():
        return False  # Another number makes another key.
    is_one_slip = max(len(wrong), len(right)) <= 1 or (len(wrong) == 2 and wrong == right[::-1])
    return (is_one_slip and len(key) > 3) or SequenceMatcher(None, written, key).ratio() >= NEARLY_EQUAL


def _shared_start(one: str, other: str) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
