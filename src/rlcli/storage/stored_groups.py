"""The groups that were made ahead, as a checkpoint's loop.json holds them. docs/checkpoints.md has the format.

Every field is named here on purpose, so that a change to the types cannot change the format.
"""

import hashlib
import json
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from typing import Any

from rlcli.config.specs import AGENT
from rlcli.system.secrets import Secrets
from rlcli.types import Completion, Episode, Group, ModelInput, Task, Turn

Record = dict[str, Any]


def group_record(group: Group) -> Record:
    """Token ids would spell a key that the model has read, so such a group is left to be sampled again."""
    episodes, secrets = group.episodes, Secrets.known()
    if secrets.has_key(
        [group.task.prompt, *([episode.text, episode.messages, episode.prompt] for episode in episodes)]
    ):
        episodes = []
    return {
        "row": _row_digest(group.task),
        "number": group.number,
        "steps_done": group.steps_done,
        "observations": secrets.without_keys(group.observations) if episodes and group.is_scored else {},
        "episodes": [_episode_record(episode, group.is_scored, secrets) for episode in episodes],
    }


def _row_digest(task: Task) -> str | None:
    """For a task whose stored prompt cannot be compared with the data, as an environment or an agent wrote it."""
    if not task.player:
        return None
    row = json.dumps(
        [task.player, task.prompt, task.columns], skipkeys=True, default=lambda value: type(value).__name__
    )
    return hashlib.sha256(row.encode()).hexdigest()


def _episode_record(episode: Episode, is_scored: bool, secrets: Secrets) -> Record:
    """A group that is only partly scored is stored as unscored."""
    turns = [
        {
            "context": turn.context.ids,
            "ids": turn.completion.ids,
            "logprobs": turn.completion.logprobs and list(turn.completion.logprobs),
            "stop_reason": turn.completion.stop_reason,
            "policy_version": turn.completion.policy_version,
            "candidates": turn.completion.candidates and list(turn.completion.candidates),
            "likeliest": turn.completion.likeliest,
            "rewards": turn.rewards,
        }
        for turn in episode.turns
    ]
    return {
        "turns": turns,
        "stop_reason": episode.stop_reason,
        "text": episode.text,
        "messages": episode.messages,
        "observations": episode.observations,
        "prompt": episode.prompt,
        "last_observation": episode.last_observation,
        "own_rewards": episode.own_rewards,
        "error": episode.error,
        "rewards": episode.rewards if is_scored else {},
        "extra": secrets.without_any(episode.extra) if is_scored else {},
    }


def restore_group(group: Group, record: Record) -> Group:
    """`group` has what follows from its place in the stream: the task and the seed."""

    def turn(stored: Record) -> Turn:
        values = {key: stored[key] for key in ("ids", "logprobs", "stop_reason", "policy_version", "candidates")}
        completion = Completion(**values, likeliest=stored.get("likeliest"))
        return Turn(ModelInput(stored["context"], images), completion, stored.get("rewards", {}))

    if record.get("row") != _row_digest(group.task):
        record = record | {"episodes": [], "observations": {}}
    images = () if group.task.player == AGENT else group.task.images
    named = ["stop_reason", "text", "messages", "observations", "rewards", "extra"]
    named += ["prompt", "last_observation", "own_rewards", "error"]
    episodes = [
        Episode(list(map(turn, stored["turns"])), **{key: stored[key] for key in named if key in stored})
        for stored in record["episodes"]
    ]
    return replace(
        group,
        episodes=episodes,
        number=record["number"],
        steps_done=record["steps_done"],
        observations=record["observations"],
        is_scored=any(episode.rewards for episode in episodes),
    )


def from_format_1(loader: Record, step: int) -> Record:
    """Format 1 stored jobs of several groups, and each episode as one flat list of tokens with a mask."""
    records = []
    for job in loader["jobs"]:
        observations = {name: [value] for name, value in job["metrics"].items() if not name.startswith("time/")}
        for number, place in enumerate(range(*job["places"])):
            record = {"number": number, "steps_done": step, "observations": {}, "episodes": []}
            if job["groups"]:
                group = job["groups"][number]
                episodes = [_episode_from_format_1(group["prompt_ids"], rollout) for rollout in group["rollouts"]]
                record |= {
                    "steps_done": job["started_at"],
                    "observations": deepcopy(observations),
                    "episodes": episodes,
                }
            if place >= loader["position"]:
                records.append(record)
    return {"position": loader["position"], "groups": records}


def _episode_from_format_1(prompt: list[int], rollout: Record) -> Record:
    ids, logprobs, candidates = rollout["ids"], rollout["sampler_logprobs"], rollout["candidates"]
    turns, start = [], 0
    for is_sampled, run in groupby(rollout["loss_mask"] or [1] * len(ids)):
        end = start + len(list(run))
        if is_sampled:
            turn = {"context": prompt + ids[:start], "ids": ids[start:end], "stop_reason": "stop"}
            turn |= {"logprobs": logprobs and logprobs[start:end], "candidates": candidates and candidates[start:end]}
            turns.append(turn | {"policy_version": rollout["policy_version"]})
        start = end
    stop_reason = turns[-1]["stop_reason"] = rollout["finish_reason"]
    if stop_reason == "stop" and rollout["messages"] and rollout["messages"][-1].get("tool_calls"):
        stop_reason = "max_tool_calls"
    kept = {key: rollout[key] for key in ("text", "messages", "rewards", "extra")}
    return kept | {"turns": turns, "stop_reason": stop_reason, "observations": {}}
