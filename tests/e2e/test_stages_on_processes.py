"""The warm start and the teacher on two real processes, started from Python with objects in place of paths."""

import pytest
from datasets import Dataset

from tests.support.batches import LORA
from tests.support.plain import load_plain
from tests.support.stages import (
    ONE_WARM_STEP,
    PLAIN,
    assert_distillation_is_a_plain_one,
    assert_warm_step_is_a_plain_one,
    write_rows,
)
from tests.support.tiny import make_tokenizer

TWO_STAGES = PLAIN | {"warm_start": ONE_WARM_STEP, "val_set_size": 2, "pack_length": 40, "prompts_per_step": 4}


def test_sharded_with_a_teacher_of_another_shape_and_groups_of_equal_rewards(project, tiny_model):
    rows, teacher, steps = write_rows(project), tiny_model("qwen3", hidden_size=48), []
    flat_prompts = {row["prompt"] for row in rows[::2]}

    def some_flat(prompts, completions):
        return [1 if prompt in flat_prompts else len(text) for prompt, text in zip(prompts, completions, strict=True)]

    keys = {"teacher": {"model": teacher, "weight": 0.5}, "fsdp_config": {}, "prompts_per_step": 6}
    keys |= {"trl.reward_funcs": [some_flat], "datasets": [Dataset.from_list(rows)]}
    project.train(TWO_STAGES | LORA | keys, num_processes=2, on_step=steps.append)

    base = project.config().base_model
    assert_warm_step_is_a_plain_one(base, project.output)
    assert_distillation_is_a_plain_one(base, project.output / "warm-start", project.output, load_plain(teacher), 0.5)
    assert 0 < steps[1]["frac_reward_zero_std"] < 1
    assert steps == [project.read("warm-start/metrics")[0] | {"warm_start": True}, *project.read("metrics")]


def test_rows_split_with_all_weights_and_the_model_as_its_own_teacher(project):
    hints = {row["prompt"]: row["hint"] for row in write_rows(project)}
    keys = {"teacher": {"context_field": "hint"}, "trl.reward_funcs": ["rewards.constant"], "context_parallel_size": 2}
    project.train(TWO_STAGES | keys | {"fsdp_config": {}, "rewards.workers": 0}, num_processes=2)

    def prompt_of(rollout):
        return make_tokenizer().encode(f"{hints[rollout['prompt']]}\n\n{rollout['prompt']}")

    base, start = project.config().base_model, project.output / "warm-start"
    assert_warm_step_is_a_plain_one(base, project.output)
    assert_distillation_is_a_plain_one(base, start, project.output, load_plain(start), prompt_of=prompt_of)


def test_an_error_in_on_step_stops_all_processes_with_a_checkpoint(project):
    with pytest.raises(ZeroDivisionError):
        project.train(
            {"max_steps": 9999, "save_strategy": "no", "rewards.workers": 0}, num_processes=2, on_step=lambda _: 1 / 0
        )
    last = project.read("metrics")[-1]["step"]
    assert [path.name for path in project.output.glob("checkpoint-*")] == [f"checkpoint-{last}"]
