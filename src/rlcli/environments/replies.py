"""Read what an environment or an agent has returned, in each of the forms that libraries use."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rlcli.rewards.function import LARGEST_VALUE
from rlcli.system.errors import UserError
from rlcli.types import Message, Rewards, StopReason

ROLES = ("system", "user", "assistant", "tool")


class Outcome(NamedTuple):
    """Of one step."""

    observation: list[Message]
    rewards: Rewards
    ending: StopReason | None


def read_opening(result: Any) -> list[Message]:
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None):
        result = result[0]  # Gymnasium's observation and info.
    return _as_messages(result, "reset")


def read_outcome(result: Any) -> Outcome:
    if not isinstance(result, tuple | list) or len(result) not in (3, 5):
        raise UserError(
            f"`step` returned {result!r:.80}. Return `(observation, reward, done)`, or Gymnasium's "
            "`(observation, reward, terminated, truncated, info)`."
        )
    observation, reward, *flags = result[:4]
    flags = [_plain(flag) for flag in flags]
    if not all(isinstance(flag, int) and flag in (0, 1) for flag in flags):
        raise UserError(f"`step` returned {flags!r:.80} after its reward. Say whether it is done with True or False.")
    ending: StopReason | None = None
    if any(flags):
        ending = "done" if flags[0] else "truncated"
    return Outcome(_as_messages(observation, "step"), read_rewards(reward, "environment", "step"), ending)


def read_rewards(result: Any, usual_name: str, source: str) -> Rewards:
    if result is None:
        return {}
    rewards: Rewards = {}
    for name, given in (result if isinstance(result, Mapping) else {usual_name: result}).items():
        value = _plain(given)
        if value is not None and (not isinstance(value, int | float) or abs(value) > LARGEST_VALUE):
            raise UserError(
                f"`{source}` gave {given!r:.80} as the reward `{name}`. Give a finite number, a mapping from names "
                "to such numbers, or None."
            )
        rewards[str(name)] = None if value is None or math.isnan(value) else float(value)
    return rewards


def as_text(content: Any, source: str) -> str:
    content = _plain(content)
    if isinstance(content, list) and content and all(isinstance(one, dict) and "type" in one for one in content):
        if any(block["type"] != "text" for block in content):
            raise UserError(f"`{source}` returned an image, but only a row's prompt can have images. Return text.")
        return "".join(str(block["text"]) for block in content)
    return "" if content is None else str(content)


def _as_messages(observation: Any, source: str) -> list[Message]:
    if _is_message(observation):
        observation = [observation]
    if isinstance(observation, list) and all(map(_is_message, observation)):
        # Not every template shows a `tool` that no call came before. Only `reset` may write for the model.
        kept = ("system", "assistant") if source == "reset" else ("system",)
        return [
            {"role": one["role"] if one["role"] in kept else "user", "content": as_text(one["content"], source)}
            for one in observation
        ]
    if isinstance(observation, Mapping):
        observation = json.dumps(dict(observation), default=_plain_or_text, ensure_ascii=False, skipkeys=True)
    return [] if observation is None else [{"role": "user", "content": as_text(observation, source)}]


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "content" in value and value.get("role") in ROLES


def _plain(value: Any) -> Any:
    """Without NumPy's and torch's types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _plain_or_text(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
