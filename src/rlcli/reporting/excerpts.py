"""The rollouts that a report has room for, as transcripts."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlcli.reporting.logs import Row, is_number
from rlcli.reporting.thumbnails import thumbnail_url
from rlcli.system.text import content_as_text, counted, shortened

SPREAD_STEPS = 200
LONGEST_TEXT = 12_000
_PLACE = re.compile(rb'{"step": (\d+), "group": (\d+)')

Place = tuple[int, int]  # A step, and a group within it.


def read_excerpts(log: Path, budget: int) -> dict[str, Any]:
    """Whole groups, of up to `budget` bytes on the page."""
    groups, total_rollouts, position = [], 0, 0
    starts: dict[Place, int] = {}
    ends: dict[Place, int] = {}
    with suppress(FileNotFoundError), log.open("rb") as file:
        for line in file:
            if line.endswith(b"\n") and (found := _PLACE.match(line)):
                place = int(found[1]), int(found[2])
                starts.setdefault(place, position)
                ends[place] = position + len(line)
                total_rollouts += 1
            position += len(line)
        for place in _by_priority(list(starts)):
            file.seek(starts[place])
            if group := _group(file.read(ends[place] - starts[place]), log.parent):
                budget -= len(as_script_data(group))
                if budget < 0:
                    break
                groups.append(group)
    groups.sort(key=lambda group: (group["step"], group["group"]))
    return {"groups": groups, "total_rollouts": total_rollouts}


def _by_priority(places: list[Place]) -> list[Place]:
    """Spreads the excerpts over the run. Of each SPREAD_STEPS steps, all first groups come before any second one."""
    steps = sorted({step for step, _ in places})
    # After the last step, bit-reversed order gives the start, the middle, the quarters and so on.
    indices = sorted(range(len(steps) - 1), key=lambda index: f"{index:032b}"[::-1])
    rank = {step: number for number, step in enumerate([*steps[-1:], *(steps[index] for index in indices)])}
    return sorted(places, key=lambda place: (rank[place[0]] // SPREAD_STEPS, place[1], rank[place[0]]))


def _group(lines: bytes, folder: Path) -> dict[str, Any] | None:
    try:
        rows = [json.loads(line) for line in lines.splitlines()]
        prompt = next((row for row in rows if not row.get("error")), rows[0])["prompt"]
        return {
            "step": rows[0]["step"],
            "group": rows[0]["group"],
            "prompt": _prompt(prompt),
            "images": [url for image in rows[0].get("images", []) if (url := thumbnail_url(image, folder))],
            "rollouts": [_rollout(row, prompt) for row in rows],
        }
    except (ValueError, LookupError, TypeError, AttributeError):  # A damaged line costs only its group.
        return None


def _prompt(prompt: Any) -> list[list[str]]:
    return list(_turns(prompt if isinstance(prompt, list) else [{"role": "prompt", "content": prompt}]))


def _rollout(row: Row, groups_prompt: Any) -> dict[str, Any]:
    own_prompt = _prompt(row["prompt"]) if row["prompt"] and row["prompt"] != groups_prompt else []
    sequences = row.get("sequences", [row])
    return {
        "turns": [*own_prompt, *_transcript(row)],
        "rewards": [[name, value if is_number(value) else None] for name, value in row["rewards"].items()],
        "advantage": row["advantage"] if is_number(row["advantage"]) else None,
        "tokens": sum(len(sequence["completion_ids"]) for sequence in sequences),
        "sampled": sum(sum(sequence["loss_mask"]) for sequence in sequences) if "turns" in row else None,
        "cut": row["finish_reason"] == "length",
        "stop_reason": str(row["stop_reason"]) if "turns" in row else None,
        "has_failed": "error" in row,
        "extra": [[name, _shortened(str(value))] for name, value in row.get("extra", {}).items()],
    }


def _transcript(row: Row) -> Iterator[list[str]]:
    """A role and a text, and for each of the model's turns also a note on what became of it."""
    turns, sequence = iter(row.get("turns", [])), 0
    for message in row.get("messages", [{"role": "assistant", "content": row["completion"]}]):
        entries = list(_turns([message]))
        if message["role"] == "assistant" and (turn := next(turns, None)):
            if turn["sequence"] != sequence:
                sequence = turn["sequence"]
                yield ["rewrite", f"The history was rewritten here, so sequence {sequence + 1} begins."]
            entries[-1].append(_note_on(turn, is_trained="error" not in row))
        yield from entries
    for role, key in (("at the end", "last_observation"), ("error", "error")):
        if row.get(key):
            yield [role, _shortened(str(row[key]))]


def _note_on(turn: Row, is_trained: bool) -> str:
    tokens = counted(turn["tokens"], "token")
    parts = [tokens if is_trained else f"{tokens}, not trained"]
    if turn["stop_reason"] == "length":
        parts.append("cut off")
    parts += [f"{name} {value:.3g}" for name, value in turn["rewards"].items() if is_number(value)]
    return " · ".join(parts)


def _turns(messages: list[dict[str, Any]]) -> Iterator[list[str]]:
    """Pairs of a role and a text."""
    for message in messages:
        parts = filter(None, map(message.get, ("reasoning_content", "content")))
        text = "\n".join(map(content_as_text, parts))
        calls = message.get("tool_calls") or []
        if "<tool_call>" in text:  # The text shows the call already.
            calls = []
        if text or not calls:
            yield [str(message["role"]), _shortened(text)]
        for call in calls:
            yield ["call", _shortened(json.dumps(call.get("function", call), ensure_ascii=False))]


def _shortened(text: str) -> str:
    return shortened(text, LONGEST_TEXT, f"\n[{len(text) - LONGEST_TEXT:,} characters are only in rollouts.jsonl]\n")


def as_script_data(value: Any) -> bytes:
    """JSON in which no text can close the script element that holds it."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c").encode(errors="replace")
