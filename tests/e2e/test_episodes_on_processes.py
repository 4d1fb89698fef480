"""Episodes of several turns on two real processes, with the built-in sampler."""

from types import SimpleNamespace

import rlcli
from tests.support.episodes import assert_both_were_played, assert_update_is_a_plain_one, environment_and_agent
from tests.support.golden import copy_project
from tests.support.runs import read_jsonl
from tests.support.stages import PLAIN


def test_an_environment_and_an_agent_that_rewrites_its_history_give_a_plain_update(project):
    project.train(environment_and_agent() | {"fsdp_config": {}, "pack_length": 128}, num_processes=2)
    assert_both_were_played(project)
    assert_update_is_a_plain_one(project)


def test_tools_give_a_plain_update(tmp_path):
    """The stored project's model has learned to call its calculator."""
    folder, output = copy_project(tmp_path / "project"), tmp_path / "out"
    keys = PLAIN | {"output_dir": str(output), "adapter": None, "trl.beta": 0, "trl.temperature": 1}
    rlcli.train(rlcli.load_config(folder / "tools.yaml", keys), num_processes=2)
    rows = read_jsonl(output / "rollouts.jsonl")
    assert any(row["advantage"] and 0 in row["loss_mask"] for row in rows)
    assert_update_is_a_plain_one(SimpleNamespace(output=output, read=lambda _: rows), str(folder / "model"))
