"""Supervised steps before RL: their update, their folder, and the way on from them."""

import json

import pytest
import torch
from datasets import Dataset

import rlcli
from rlcli import UserError
from tests.support.batches import LORA
from tests.support.plain import load_plain, plain_logprobs
from tests.support.replay import ROWS, Replay, load_published, write_pictures
from tests.support.runs import read_jsonl, saved_weights, without_timings, write_jsonl
from tests.support.stages import (
    ONE_WARM_STEP,
    PLAIN,
    WARM_RATE,
    assert_moved_by_its_gradient,
    assert_warm_step_is_a_plain_one,
    write_rows,
)
from tests.support.tiny import EOS, make_tokenizer

WARM = {"warm_start": {"response_field": "answer", "max_steps": 4, "examples_per_step": 3}}
SFT = WARM | {"max_steps": 0, "trl": None, "rl": None, "rewards": None, "prompts_per_step": None}
RESUME = {"auto_resume_from_checkpoints": True}


@pytest.fixture(autouse=True)
def rows(project):
    return write_rows(project)


def chat(*texts):
    return [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(texts)]


@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_the_update_is_the_mean_loss_of_the_responses_whatever_rl_is_set_to(project, rows, tuning):
    of_rl = {"trl.temperature": 0.5, "trl.beta": 0.2, "trl.loss_type": "grpo", "trl.num_iterations": 2}
    project.train(PLAIN | tuning | of_rl | {"warm_start": ONE_WARM_STEP, "pack_length": 40, "objective.discount": 0.5})
    assert_warm_step_is_a_plain_one(project.config().base_model, project.output)

    answers, tokenizer = {row["prompt"]: row["answer"] for row in rows}, make_tokenizer()
    for example in project.read("warm-start/rollouts"):
        assert example["prompt_ids"] == tokenizer.encode(example["prompt"])
        assert example["completion_ids"] == [
            *tokenizer.encode(answers[example["prompt"]], add_special_tokens=False),
            EOS,
        ]


def test_a_chat_trains_on_the_assistants_turns_and_rl_gets_it_without_its_last_answer(project):
    write_jsonl(project.folder / "data.jsonl", [{"messages": chat(f"Q{n}", "A", "More?", f"B{n}")} for n in range(5)])
    keys = {"warm_start": ONE_WARM_STEP | {"response_field": None}, "datasets.0.system_prompt": "Hi"}
    project.train(PLAIN | keys)
    assert_warm_step_is_a_plain_one(project.config().base_model, project.output)

    decode, examples = make_tokenizer().decode, project.read("warm-start/rollouts")
    trained = {decode([i for i, m in zip(e["completion_ids"], e["loss_mask"], strict=True) if m]) for e in examples}
    assert trained == {f"A</s>B{n}</s>" for n in range(5)}
    for rollout in project.read("rollouts"):
        asked = rollout["prompt_ids"]
        assert decode(asked).endswith("[user]More?</s>[assistant]")
        assert any((example["prompt_ids"] + example["completion_ids"])[: len(asked)] == asked for example in examples)


def test_examples_with_images_equal_a_replay_through_the_models_processor(project, published_model):
    base = published_model("qwen3_vl")
    write_pictures(project.folder, [row | {"answer": "Yes"} for row in ROWS])
    project.train(PLAIN | SFT | {"base_model": base, "warm_start": ONE_WARM_STEP, "freeze_mm_modules": False})
    model, examples, replay = load_published(base), project.read("warm-start/rollouts"), Replay(base, project.folder)
    (-torch.cat([replay.logprobs(model, example) for example in examples]).mean()).backward()
    assert_moved_by_its_gradient(model, WARM_RATE, base, project.output)


def test_rl_goes_on_as_a_new_run_from_the_warm_started_model_would(project):
    keys = {"trl.beta": 0.1, "val_set_size": 2, "max_steps": 3}
    project.train(keys | WARM)
    apart = project.train(
        keys | {"base_model": str(project.output / "warm-start"), "output_dir": str(project.folder / "apart")}
    )
    assert torch.equal(saved_weights(project.output), saved_weights(apart))
    assert project.read("metrics")[0]["kl"] == 0 < project.read("metrics")[-1]["kl"]
    assert without_timings(project.read("eval")) == without_timings(read_jsonl(apart / "eval.jsonl"))
    assert [row["step"] for row in project.read("warm-start/eval")] == [0, 4]


def test_plain_sft_needs_no_rewards_and_measures_the_held_out_loss(project, rows, capsys):
    write_jsonl(project.folder / "test.jsonl", held_out := [{"prompt": "Say 9", "answer": " it is 9"}])
    keys = SFT | {"test_datasets": [{"path": "test.jsonl"}], "warm_start.max_steps": None, "save_strategy": "no"}
    output = project.train(keys)
    said = capsys.readouterr().out
    assert "warning" not in said and "No effect" not in said
    assert [row["step"] for row in project.read("warm-start/metrics")] == [1, 2, 3]  # One pass over 8 rows.
    assert torch.equal(saved_weights(output), saved_weights(output / "warm-start"))

    tokenizer = make_tokenizer()
    ids = (
        tokenizer.encode(held_out[0]["prompt"]),
        [*tokenizer.encode(held_out[0]["answer"], add_special_tokens=False), EOS],
    )
    expected = [
        -plain_logprobs(load_plain(model), *ids).mean().item() for model in (project.config().base_model, output)
    ]
    assert [row["loss"] for row in project.read("warm-start/eval")] == pytest.approx(expected, rel=1e-5)
    results = rlcli.evaluate(output)
    assert [results["base"]["loss"], results["model"]["loss"]] == pytest.approx(expected, rel=1e-5)
    assert "trained with SFT" in (output / "README.md").read_text()


def test_without_a_warm_start_no_steps_still_means_unset(project):
    assert project.config({"max_steps": 0}).max_steps is None
    assert rlcli.load_config(project.train(SFT) / "config.resolved.yaml").max_steps == 0


def test_its_own_datasets_are_mixed_and_lose_the_held_out_prompts(project, rows):
    write_jsonl(project.folder / "other.jsonl", [{"prompt": f"Other {n}", "answer": {"n": n}} for n in range(30)])
    sources = [{"path": "data.jsonl", "share": 2}, {"path": "other.jsonl", "share": 1}]
    project.train(WARM | {"warm_start.datasets": sources, "warm_start.max_steps": 8, "val_set_size": 3, "max_steps": 0})
    examples = project.read("warm-start/rollouts")
    own = {example["prompt"] for example in examples if example["dataset"] == "data"}
    assert (len(own), sum(example["dataset"] == "other" for example in examples)) == (5, 8)
    assert all(json.loads(example["completion"]) for example in examples if example["dataset"] == "other")


def test_its_own_data_in_another_form_loses_the_held_out_questions_and_draws_a_warning(project, rows):
    system = {"role": "system", "content": "Other."}
    chats = [{"messages": [system, *chat(row["prompt"], "A", "More?", "B")]} for row in rows]
    write_jsonl(project.folder / "chats.jsonl", chats)
    report = project.validate({"warm_start": {"datasets": [{"path": "chats.jsonl"}]}, "val_set_size": 2})
    assert report["warm_start"]["examples"] == 6
    assert "is a chat with the system prompt 'Other.', but RL's first prompt is plain text" in report["warnings"][0]


def test_plain_sft_may_give_its_data_and_rate_under_warm_start_alone(project):
    own = {"datasets": [{"path": "data.jsonl", "field_output": "answer"}], "learning_rate": 0.5}
    config = project.config(SFT | {"datasets": None, "learning_rate": None, "warm_start": WARM["warm_start"] | own})
    assert (config.datasets[0].path, config.learning_rate) == ("data.jsonl", 0.5)


def test_nulls_that_may_be_padding_are_pointed_out(project):
    data = Dataset.from_dict({"prompt": ["a", "b"], "answer": [{"a": 1}, {"b": 2}]})
    [warning] = rlcli.validate(project.config(SFT | {"datasets": data}))["warnings"]
    assert "has a null in `answer`" in warning


def stop_at(step, is_warm_start):
    def on_step(metrics):
        if (metrics["step"], "warm_start" in metrics) == (step, is_warm_start):
            raise KeyboardInterrupt

    return on_step


def test_a_run_that_is_stopped_in_each_stage_ends_as_an_unbroken_one(project, capsys):
    keys = WARM | LORA | RESUME | {"lora_dropout": 0.1, "trl.beta": 0.1, "val_set_size": 2, "max_steps": 3}
    unbroken = project.train(keys | {"output_dir": str(project.folder / "unbroken")})
    for place in ((2, True), (4, True), (1, False)):
        with pytest.raises(KeyboardInterrupt):
            project.train(keys, on_step=stop_at(*place))
    project.train(keys)
    assert torch.equal(saved_weights(project.output), saved_weights(unbroken))
    for log in ("metrics", "eval", "warm-start/metrics", "warm-start/rollouts", "warm-start/eval"):
        assert without_timings(project.read(log)) == without_timings(read_jsonl(unbroken / f"{log}.jsonl"))
    assert "changed" not in capsys.readouterr().out
    assert not list(project.output.rglob("superseded*"))


def test_rl_can_follow_a_finished_sft_run_in_its_folder_or_in_another(project):
    keys = WARM | {"trl.beta": 0.1, "save_strategy": "no"}
    unbroken = project.train(keys | {"output_dir": str(project.folder / "unbroken")})
    project.train(keys | {"max_steps": 0})
    assert project.pilot(keys, "--prompts", 2).count("the warm-started model") == 1
    last = str(project.output / "warm-start/checkpoint-4")
    other = project.train(keys | {"resume_from_checkpoint": last, "output_dir": str(project.folder / "other")})
    project.train(keys | RESUME)
    assert torch.equal(saved_weights(other), saved_weights(unbroken))
    assert torch.equal(saved_weights(project.output), saved_weights(unbroken))
    with pytest.raises(UserError, match="is from a warm start, but this config has no `warm_start`"):
        project.train({"resume_from_checkpoint": last, "output_dir": str(project.folder / "third")})


def test_rl_that_follows_plain_sft_has_the_batch_size_of_its_own_config(project, capsys):
    project.train(SFT)
    project.train(WARM | RESUME | {"prompts_per_step": 3, "trl.num_generations": 2, "max_steps": 1})
    assert len(project.read("rollouts")) == 3 * 2
    assert "1 step of 3 prompts x 2 completions" in capsys.readouterr().out


def test_a_warm_starts_rate_counts_as_changed_only_if_it_has_another_value(project, capsys):
    project.train(SFT | {"learning_rate": 0.01})
    project.train(WARM | RESUME | {"warm_start.learning_rate": 0.01})
    assert "learning_rate" not in capsys.readouterr().out

    project.train(SFT | {"learning_rate": 0.01, "overwrite_output_dir": True})
    project.train(WARM | RESUME | {"warm_start.learning_rate": 0.02})
    assert "learning_rate 0.01 -> 0.02" in " ".join(capsys.readouterr().out.split())


def test_a_checkpoint_of_rl_does_not_resume_as_plain_sft(project):
    project.train(WARM)
    assert "is from RL" in project.validate(WARM | RESUME | {"max_steps": 0})["errors"]


def test_a_reference_that_is_turned_on_at_a_resume_is_the_warm_started_model(project):
    keys = WARM | {"learning_rate": 0, "warm_start.learning_rate": 0.01}
    project.train(keys)
    project.train(keys | RESUME | {"max_steps": 3, "trl.beta": 0.1})
    assert project.read("metrics")[-1]["kl"] == 0


def test_an_earlier_warm_start_is_neither_overwritten_unasked_nor_taken_for_a_later_runs(project):
    with pytest.raises(KeyboardInterrupt):
        project.train(WARM, on_step=stop_at(2, True))
    with pytest.raises(UserError, match="warm-start holds an earlier run"):
        project.train(WARM)
    project.train()
    assert [path.name for path in project.output.glob("*warm-start")] == ["superseded-warm-start"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            {"warm_start.response_field": "answers"},
            "has no column `answers`, only ['answer', 'hint']. Did you mean `answer`?",
        ),
        ({"warm_start.response_field": None}, "no row has a message of the assistant's to imitate"),
        (
            {"warm_start.datasets": [{"path": "absent.jsonl"}]},
            "`warm_start.datasets[0].path`: there is no `absent.jsonl`",
        ),
        ({"trl.reward_funcs": None}, "For supervised steps alone, set `max_steps: 0`"),
    ],
)
def test_a_mistake_is_found_before_the_weights_load(project, keys, expected):
    assert expected in project.validate(WARM | keys)["errors"]


def test_validate_shows_what_is_trained_and_names_the_rows_that_are_left_out(project, rows):
    rows[0]["answer"], rows[2]["answer"] = "", "x" * 300
    write_jsonl(project.folder / "data.jsonl", rows)
    report = project.validate(WARM)
    assert report["warm_start"]["trained_turns"] == [" it is 1 it is 1</s>"]
    assert (report["warm_start"]["examples"], report["warm_start"]["steps"]) == (6, 4)
    assert "1 of 8 rows that have no response. The first is data.jsonl:1" in " ".join(report["notes"])
    warnings = " ".join(report["warnings"])
    assert "1 of 8 rows that have over 256 tokens. The first is data.jsonl:3" in warnings
    assert "6 of the warm start's 6 responses have more than 8 tokens" in warnings


def test_the_plan_has_room_for_the_longest_example(project, tiny_model):
    write_jsonl(project.folder / "data.jsonl", [{"prompt": "Say", "answer": "x" * 3000}] * 2)
    keys = WARM | {"base_model": tiny_model(max_position_embeddings=4096)}
    plain, warm = (project.validate(keys | more, "--gpus", "1xH100")["plan"] for more in ({"warm_start": None}, {}))
    assert warm["memory_bytes"]["activations"] > 20 * plain["memory_bytes"]["activations"]
    assert warm["pack_length"] > 3000
