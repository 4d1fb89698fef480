import re

import pytest

from rlcli import UserError
from rlcli.config.schedule import Layout, make_layout, make_schedule
from tests.support.batches import make_config
from tests.support.runs import write_jsonl


@pytest.mark.parametrize(
    ("keys", "replicas", "shards"),
    [
        ({}, 8, 1),
        ({"context_parallel_size": 2}, 8, 1),
        ({"fsdp_config": {"fsdp_offload_params": False, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}}, 1, 8),
        ({"fsdp_config": {}, "dp_replicate_size": 2}, 2, 4),
        ({"dp_shard_size": 2}, 4, 2),
        ({"dp_shard_size": 2, "context_parallel_size": 2}, 2, 4),
    ],
)
def test_eight_processes_are_arranged_as_in_axolotl(keys, replicas, shards):
    layout = make_layout(make_config(**keys), 8)
    assert (layout.replicas, layout.shards) == (replicas, shards)


@pytest.mark.parametrize(
    ("keys", "processes", "message"),
    [
        (
            {"context_parallel_size": 2},
            1,
            r"`context_parallel_size: 2` does not fit 1 process. Use --num-processes 2, 4",
        ),
        ({"context_parallel_size": 4}, 6, "one of 1, 2, 3, 6"),
        ({"dp_shard_size": 2, "dp_replicate_size": 2}, 8, "Use --num-processes 4, or sizes whose product is 8"),
    ],
)
def test_an_impossible_layout_is_refused_with_those_that_work(keys, processes, message):
    with pytest.raises(UserError, match=message):
        make_layout(make_config(**keys), processes)


@pytest.mark.parametrize(("name", "message"), [("llama", "only 4 attention heads.*1, 2, 4"), ("lfm2", "cannot split")])
def test_a_model_that_cannot_be_split_is_refused_before_its_weights_load(project, tiny_model, name, message):
    assert re.search(message, project.validate({"base_model": tiny_model(name), "context_parallel_size": 8})["errors"])


@pytest.mark.parametrize(
    ("micro", "group", "processes", "context", "prompts"), [(8, 4, 2, 1, 4), (8, 4, 2, 2, 2), (1, 8, 3, 1, 1)]
)
def test_the_default_step_follows_axolotls_arithmetic(micro, group, processes, context, prompts):
    config = make_config(trl={"num_generations": group}, prompts_per_step=None, micro_batch_size=micro)
    assert make_schedule(config, 100, Layout(processes, 1, context).data_parallel_size).prompts_per_step == prompts


def test_identical_prompts_stay_separate_groups(project):
    write_jsonl(project.folder / "data.jsonl", [{"prompt": "same"}] * 2)
    project.write("place.py", "def score(group_id): return [5 * g + i // 2 % 2 for i, g in enumerate(group_id)]")
    project.train({"max_steps": 1, "trl.reward_funcs": ["place.score"], "trl.scale_rewards": False})
    assert [row["advantage"] for row in project.read("rollouts")] == [-0.5, -0.5, 0.5, 0.5] * 2
