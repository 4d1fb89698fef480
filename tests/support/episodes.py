"""Runs with environments and agents, and their update done again in plain transformers and peft."""

from pathlib import Path

import torch

from rlcli.commands.train import open_trainer
from tests.support.plain import plain_logprobs
from tests.support.replay import load_published
from tests.support.stages import PLAIN, assert_moved_by_its_gradient, sampled
from tests.support.tiny import make_tokenizer
from tests.support.tool_use import scripted

PLAYERS = Path(__file__).with_name("players.py")
SEVERAL_TURNS = PLAIN | {"trl.reward_funcs": None, "trl.max_completion_length": 200, "rollout.max_turn_length": 5}
SEVERAL_TURNS |= {"sequence_len": 56}


def player(name, **kwargs):
    return {"path": f"{PLAYERS}:{name}", "kwargs": kwargs}


def environment_and_agent(**kwargs):
    """One run in which half of the groups are an environment's, and half an agent's."""
    entries = [{"label": "game", "environment": player("Letters", **kwargs)}, {"label": "agent"}]
    keys = {"datasets": [{"path": "data.jsonl", "share": 1} | entry for entry in entries]}
    return SEVERAL_TURNS | keys | {"rollout.agent": player("forgetful_agent"), "rollout.max_concurrent_episodes": 6}


def assert_both_were_played(project):
    rows = project.read("rollouts")
    assert {(row["dataset"], len(row["turns"]), len(sequences_of(row))) for row in rows} == {
        ("game", 3, 1),
        ("agent", 4, 2),
    }
    assert {row["dataset"] for row in rows if row["advantage"]} == {"game", "agent"}


def play(project, keys, scripts, tokenizer=None):
    """One group a step, whose episode number n says `scripts[n]`."""
    keys = PLAIN | {"trl.reward_funcs": None, "prompts_per_step": 1, "trl.num_generations": len(scripts)} | keys
    with open_trainer(project.config(keys), wrap_sampler=scripted(scripts, tokenizer)) as trainer:
        trainer.run()
    return project.read("rollouts")


def sequences_of(row):
    return row.get("sequences") or [row]


def text_of(sequence, tokenizer=None):
    return (tokenizer or make_tokenizer()).decode(sequence["prompt_ids"] + sequence["completion_ids"])


def assert_update_is_a_plain_one(project, base=None, by_episode=False, tolerance=1e-4):
    """From the logged ids, masks and advantages alone. `by_episode` is for `loss_type: grpo`."""
    base = base or project.config().base_model
    model, rows = load_published(base), [row for row in project.read("rollouts") if "error" not in row]
    terms = []
    for row in rows:
        logprobs = [
            sampled(plain_logprobs(model, one["prompt_ids"], one["completion_ids"]), one) for one in sequences_of(row)
        ]
        terms.append(row["advantage"] * torch.cat(logprobs))
    objective = torch.stack([term.mean() for term in terms]) if by_episode else torch.cat(terms)
    (-objective.mean()).backward()
    assert_moved_by_its_gradient(model, PLAIN["learning_rate"], base, project.output, tolerance)


def check_episodes_in_bfloat16(project, tiny_model):
    """Against the replay in float32, within the limit that docs/models.md gives for a dense model."""
    base = tiny_model(hidden_size=64, intermediate_size=64, dtype="bfloat16", initializer_range=0.05)
    project.train(environment_and_agent() | {"base_model": base, "bf16": True})
    assert_both_were_played(project)
    assert_update_is_a_plain_one(project, base, tolerance=0.06)
