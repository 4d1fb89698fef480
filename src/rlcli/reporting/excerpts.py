"""Choose as many of a run's groups as a page has room for, without parsing the whole log."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlcli.reporting.logs import is_number
from rlcli.system.text import shortened

SPREAD_STEPS = 200
LONGEST_TEXT = 12_000
_PLACE = re.compile(rb'{"step": (\d+), "group": (\d+)')

Place = tuple[int, int]  # A step, and a group within it.


@dataclass
class Excerpts:
    groups: list[dict[str, Any]] = field(default_factory=list)
    total_rollouts: int = 0


def read_excerpts(log: Path, budget: int) -> Excerpts:
    """Whole groups, of up to `budget` bytes on the page."""
    excerpts = Excerpts()
    spans: dict[Place, list[int]] = {}
    with suppress(FileNotFoundError), log.open("rb") as file:
        position = 0
        for line in file:
            if line.endswith(b"\n") and (found := _PLACE.match(line)):
                spans.setdefault((int(found[1]), int(found[2])), [position, 0])[1] = position + len(line)
                excerpts.total_rollouts += 1
            position += len(line)
        for start, end in map(spans.__getitem__, _by_priority(list(spans))):
            file.seek(start)
            if group := _group(file.read(end - start)):
                budget -= len(as_script_data(group))
                if budget < 0:
                    break
                excerpts.groups.append(group)
    excerpts.groups.sort(key=lambda group: (group["step"], group["group"]))
    return excerpts


def as_script_data(value: Any) -> bytes:
    """JSON in which no text can close the script element that holds it."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c").encode(errors="replace")


def _by_priority(places: list[Place]) -> list[Place]:
    """Each step's first group before any second one, for steps that halve the run ever more finely."""
    steps = sorted({step for step, _ in places})
    indices = sorted(range(len(steps) - 1), key=lambda index: f"{index:032b}"[::-1])
    rank = {step: number for number, step in enumerate([*steps[-1:], *(steps[index] for index in indices)])}
    return sorted(places, key=lambda place: (rank[place[0]] // SPREAD_STEPS, place[1], rank[place[0]]))


def _group(lines: bytes) -> dict[str, Any] | None:
    try:
        rows = [json.loads(line) for line in lines.splitlines()]
        prompt = rows[0]["prompt"]
        return {
            "step": rows[0]["step"],
            "group": rows[0]["group"],
            "prompt": list(_turns(prompt if isinstance(prompt, list) else [{"role": "prompt", "content": prompt}])),
            "rollouts": list(map(_rollout, rows)),
        }
    except (ValueError, LookupError, TypeError, AttributeError):  # A damaged line costs only its group.
        return None


def _rollout(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "turns": list(_turns(row.get("messages") or [{"role": "assistant", "content": row["completion"]}])),
        "rewards": [[name, value if is_number(value) else None] for name, value in row["rewards"].items()],
        "advantage": row["advantage"] if is_number(row["advantage"]) else None,
        "tokens": len(row["completion_ids"]),
        "cut": row["finish_reason"] == "length",
        "extra": [[name, _shortened(str(value))] for name, value in row.get("extra", {}).items()],
    }


def _turns(messages: list[dict[str, Any]]) -> Iterator[list[str]]:
    """Pairs of a role and a text."""
    for message in messages:
        text = "\n".join(str(part) for key in ("reasoning_content", "content") if (part := message.get(key)))
        calls = [] if "<tool_call>" in text else message.get("tool_calls") or []
        if text or not calls:
            yield [str(message["role"]), _shortened(text)]
        for call in calls:
            yield ["call", _shortened(json.dumps(call.get("function", call), ensure_ascii=False))]


def _shortened(text: str) -> str:
    return shortened(text, LONGEST_TEXT, f"\n[{len(text) - LONGEST_TEXT:,} characters are only in rollouts.jsonl]\n")
