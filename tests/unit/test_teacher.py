"""On-policy distillation: its update against a plain replay, and the teachers that are refused."""

import json
import shutil

import pytest
import torch

import rlcli
from rlcli.commands.train import open_trainer
from tests.support.batches import LORA
from tests.support.plain import load_plain, plain_logprobs
from tests.support.replay import Replay, load_published, write_pictures
from tests.support.runs import saved_weights
from tests.support.stages import ONE_WARM_STEP, PLAIN, assert_distillation_is_a_plain_one, write_rows
from tests.support.tiny import make_tokenizer
from tests.support.tool_use import TOOLS, call, scripted

NO_REWARDS = {"trl.reward_funcs": None, "rewards": None}


@pytest.fixture(autouse=True)
def rows(project):
    return write_rows(project)


@pytest.fixture
def teacher(tiny_model):
    return tiny_model("qwen3", hidden_size=48, num_hidden_layers=3)


def with_hint(rows):
    hints = {row["prompt"]: row["hint"] for row in rows}
    return lambda rollout: make_tokenizer().encode(f"{hints[rollout['prompt']]}\n\n{rollout['prompt']}")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        NO_REWARDS | {"trl.num_generations": 1, "prompts_per_step": 5},
        {"trl.reward_funcs": ["rewards.constant"], "rollout.active_sampling": True, "rl": "gdpo"},
    ],
    ids=["beside rewards", "alone, in groups of one", "with equal rewards"],
)
def test_the_update_equals_a_plain_replay(project, teacher, keys):
    project.train(
        PLAIN | keys | {"teacher": {"model": teacher, "weight": 0.7}, "trl.temperature": 0.8, "pack_length": 30}
    )
    assert_distillation_is_a_plain_one(project.config().base_model, None, project.output, load_plain(teacher), 0.7, 0.8)
    assert any(row["advantage"] for row in project.read("rollouts")) == (not keys)


@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_the_model_teaches_itself_from_a_column_as_it_was_after_its_warm_start(project, rows, tuning):
    project.train(PLAIN | tuning | NO_REWARDS | {"teacher": {"context_field": "hint"}, "warm_start": ONE_WARM_STEP})
    base, start = project.config().base_model, project.output / "warm-start"
    assert_distillation_is_a_plain_one(
        base, start, project.output, load_published(base, start), prompt_of=with_hint(rows)
    )


def test_its_own_teacher_stays_as_rl_began_through_a_resume(project, rows):
    keys = NO_REWARDS | {
        "teacher": {"context_field": "hint"},
        "warm_start": ONE_WARM_STEP,
        "max_steps": 3,
        "save_steps": 1,
    }
    project.train(keys | {"trl.beta": 0.1, "trl.sync_ref_model": True, "trl.ref_model_sync_steps": 1})
    first = load_plain(project.output / "warm-start")
    shutil.rmtree(project.output / "warm-start")
    again = {
        "resume_from_checkpoint": str(project.output / "checkpoint-2"),
        "output_dir": str(project.folder / "again"),
    }
    with open_trainer(project.config(keys | again)) as trainer:
        batch = trainer.stream.next_batch(2)
        trainer.teacher.score(batch)
    for group in batch.groups:
        prompt = with_hint(rows)({"prompt": group.task.prompt})
        for episode in group.episodes:
            expected = plain_logprobs(first, prompt, episode.sequences[0].ids)
            assert episode.teacher_logprobs[0] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_teacher_that_is_an_adapter_is_loaded_on_its_base(project, teacher):
    adapter = project.train(
        LORA | {"base_model": teacher, "learning_rate": 0.05, "output_dir": str(project.folder / "a")}
    )
    project.train(PLAIN | {"teacher": {"model": str(adapter)}})
    assert_distillation_is_a_plain_one(
        project.config().base_model, None, project.output, load_published(teacher, adapter)
    )


def test_what_a_tool_wrote_is_not_distilled(project, tiny_model):
    project.write("kit.py", TOOLS)
    base, teacher = tiny_model(max_position_embeddings=4096), tiny_model("qwen3", max_position_embeddings=4096)
    keys = {"base_model": base, "teacher": {"model": teacher}, "rollout.tools": ["kit.add"], "prompts_per_step": 1}
    config = project.config(PLAIN | keys | {"trl.num_generations": 2, "trl.max_completion_length": 300})
    with open_trainer(config, wrap_sampler=scripted([[call("add", '{"a": 2, "b": 3}'), "5"], ["No."]])) as trainer:
        trainer.run()
    assert 0 in project.read("rollouts")[0]["loss_mask"]
    assert_distillation_is_a_plain_one(base, None, project.output, load_plain(teacher))


def test_a_teacher_sees_the_images(project, published_model):
    write_pictures(project.folder)
    base, teacher = published_model("qwen3_vl"), published_model("qwen3_vl", intermediate_size=40)
    project.train({"base_model": base, "teacher": {"model": teacher}, "max_steps": 1, "prompts_per_step": 3})
    replay, models = Replay(base, project.folder), (load_published(base), load_published(teacher))
    gaps = [replay.logprobs(models[0], row) - replay.logprobs(models[1], row) for row in project.read("rollouts")]
    assert project.read("metrics")[0]["teacher/kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)


def test_without_rewards_the_held_out_kl_falls_and_every_command_reports_it(project, teacher, capsys):
    write_rows(project, 24)
    keys = (
        NO_REWARDS | LORA | {"teacher": {"model": teacher}, "val_set_size": 8, "max_steps": 15, "prompts_per_step": 8}
    )
    keys |= {"lora_dropout": 0.1, "lora_target_modules": ["lm_head"], "learning_rate": 0.03}
    piloted = project.pilot(keys, "--json")
    assert (piloted["verdict"], piloted["teacher_kl"] > 0.5) == ("learnable", True)
    assert "KL from the teacher" in project.pilot(keys)

    project.train(keys)
    before, after = (row["teacher/kl"] for row in project.read("eval"))
    assert after < 0.8 * before
    said = capsys.readouterr().out
    assert "teacher KL" in said and "No sign of trouble" in said and "warning" not in said and "signal" not in said
    results = rlcli.evaluate(project.output)
    assert [results[role]["teacher_kl"] for role in ("base", "model")] == pytest.approx([before, after], abs=1e-4)


def test_the_pilot_sees_that_a_copy_of_the_model_teaches_nothing(project):
    keys = NO_REWARDS | {"teacher": {"model": project.config().base_model}}
    assert project.pilot(keys, "--json")["verdict"] == "no_signal"


def changed_copy(project, teacher, change):
    """Without its weights, which a check must not need."""
    folder = shutil.copytree(teacher, project.folder / "teacher", ignore=shutil.ignore_patterns("*.safetensors"))
    for name, edit in change.items():
        settings = json.loads((folder / name).read_text())
        edit(settings)
        (folder / name).write_text(json.dumps(settings))
    return str(folder)


def swap_two_tokens(settings):
    vocabulary = settings["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"tokenizer.json": swap_two_tokens}, "has another tokenizer: id 66 is `a` to the policy, and `b` to"),
        ({"tokenizer_config.json": lambda c: c.update(eos_token="<s>")}, "ends a turn with `<s>`, but the policy's"),
        (
            {"generation_config.json": lambda c: c.update(eos_token_id=[0, 5])},
            "ends a turn with `<s>`, but the policy's",
        ),
        ({"config.json": lambda c: c.update(max_position_embeddings=16)}, "`teacher` reads at most 16 tokens"),
        ({"config.json": lambda c: c.update(model_type="unknown")}, "`teacher.model`: cannot load"),
    ],
    ids=["same size, other tokens", "end token", "end token in generation", "context", "no model"],
)
def test_a_teacher_that_does_not_fit_is_refused_before_any_weights_load(project, teacher, change, expected):
    with pytest.raises(rlcli.UserError) as error:
        project.train({"teacher": {"model": changed_copy(project, teacher, change)}})
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"teacher.context_field": "hints"}, "has no column `hints`, only ['answer', 'hint']. Did you mean `hint`?"),
        ({"teacher": {}} | NO_REWARDS, "`teacher` is the model itself"),
        ({"teacher.server": "localhost"}, "should be `host:port`"),
        ({"teacher.server": "http://localhost:1/v1", "trl.temperature": 0.7}, "only at temperature 1"),
        ({"trl.num_generations": 1}, "must be at least 2"),
    ],
)
def test_a_mistake_is_named(project, keys, expected):
    assert expected in project.validate(keys)["errors"]


def test_validate_shows_the_teachers_prompt_and_plans_for_its_weights(project, teacher):
    keys = {"teacher": {"model": teacher, "context_field": "hint"}, "datasets.0.prompt_field": "prompt"}
    report = project.validate(keys, "--gpus", "1xH100")
    assert report["teacher"]["rendered_prompt"] == "<s>[user]Psst, 0.\n\nSay 0</s>[assistant]"
    assert report["plan"]["memory_bytes"]["teacher"] == 2 * len(saved_weights(teacher))
