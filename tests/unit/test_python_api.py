"""rlcli from Python, with objects in place of paths."""

import json
import threading
from functools import partial

import pytest
import torch
from datasets import Dataset, DatasetDict
from typer.testing import CliRunner

import rlcli
from rlcli.cli import app
from tests.support.batches import LORA
from tests.support.rewards import letters
from tests.support.runs import read_jsonl, saved_weights, without_timings


class Scaled:
    def __init__(self, factor=1):
        self._factor = factor

    def __call__(self, completions):
        return [self._factor * score for score in letters(completions)]


@pytest.fixture
def settings(project):
    keys = {"base_model", "rl", "prompts_per_step", "max_steps", "learning_rate"}
    data = Dataset.from_list(read_jsonl(project.folder / "data.jsonl"))
    trl = {"reward_funcs": letters, "num_generations": 4, "max_completion_length": 8}
    return project.config().model_dump(include=keys) | {
        "trl": trl,
        "datasets": data,
        "output_dir": project.folder / "api",
    }


def with_rewards(settings, *rewards):
    return settings | {"trl": settings["trl"] | {"reward_funcs": list(rewards)}}


@pytest.mark.parametrize("workers", [None, 1], ids=["here", "in a worker"])
def test_objects_train_as_the_same_things_in_files_do(project, settings, workers):
    limit, steps = 100, []

    def low_ids(completion_ids):
        return [sum(token < limit for token in ids) / len(ids) for ids in completion_ids]

    config = with_rewards(settings, letters, low_ids) | {"rewards": {"workers": workers}}
    output = rlcli.train(config, on_step=steps.append)
    assert torch.equal(saved_weights(output), saved_weights(project.train()))
    assert steps == read_jsonl(output / "metrics.jsonl")
    assert without_timings(steps) == without_timings(project.read("metrics"))


def test_lambdas_classes_and_instances_are_rewards_and_a_closure_keeps_its_variables(settings):
    seen, lock = [], threading.Lock()

    def watched(completions):
        with lock:  # It could not be copied to another process.
            seen.extend(completions)
        return letters(completions)

    rewards = (
        watched,
        lambda completions: letters(completions),
        Scaled,
        Scaled(2),
        {"path": Scaled, "kwargs": {"factor": 3}},
    )
    rollouts = read_jsonl(rlcli.train(with_rewards(settings, *rewards)) / "rollouts.jsonl")
    assert seen[-16:] == [row["completion"] for row in rollouts]
    best = max(rollouts, key=lambda row: row["rewards"]["watched"])["rewards"]
    assert {name: score / best["watched"] for name, score in best.items()} == {
        "watched": 1,
        "lambda": 1,
        "Scaled": 1,
        "Scaled_2": 2,
        "Scaled_3": 3,
    }
    for elsewhere in ({"rewards": {"workers": 1}}, {}):
        with pytest.raises(rlcli.UserError, match=r"`trl.reward_funcs\[0\]` must be copied to another process.*lock"):
            rlcli.train(
                with_rewards(settings, watched) | elsewhere | {"overwrite_output_dir": True},
                num_processes=2 - len(elsewhere),
            )


def test_datasets_transforms_and_tools_are_objects_wherever_they_stand(settings, tiny_model):
    def add(a: int, b: int) -> int:
        """Add two numbers.

        Args:
            a: The first.
            b: The second.
        """
        return a + b

    splits = DatasetDict(
        {name: Dataset.from_dict({"q": [f"{name} 1", f"{name} 2"], "a": ["x", "y"]}) for name in ("train", "test")}
    )
    entry = {"path": splits, "type": lambda row: {"prompt": row["q"].upper()}}
    own = {"path": settings["datasets"].shuffle(0).select(range(3)), "label": "own", "reward_funcs": [Scaled(2)]}
    keys = {"datasets": [entry, own], "test_datasets": [entry], "rollout": {"tools": [add]}}
    keys |= {
        "warm_start": {"datasets": [entry], "response_field": "a"},
        "base_model": tiny_model(max_position_embeddings=4096),
    }
    report = rlcli.validate(settings | keys, audit=False)
    assert report["problems"] == []
    assert (
        "TRAIN 1" in report["example"]["rendered_prompt"] and "Add two numbers." in report["example"]["rendered_prompt"]
    )
    assert [(one["label"], one["rows"], list(one["rewards"])) for one in report["datasets"]] == [
        ("dataset", 2, ["letters"]),
        ("own", 3, ["Scaled"]),
    ]
    assert (report["warm_start"]["examples"], report["prompts"]["evaluation"]["rows"]) == (2, 2)


def test_each_function_returns_what_its_command_prints(project):
    project.config_path.write_text(project.config_path.read_text() + "val_set_size: 2\nadapter: lora\n")

    def printed(command, *flags):
        return json.loads(CliRunner().invoke(app, [command, str(project.config_path), "--json", *flags]).stdout)

    assert rlcli.validate(project.config_path, audit=False) == printed("validate", "--no-audit")
    assert rlcli.pilot(project.config(), prompts=2) == printed("pilot", "--prompts", "2")
    output = project.train()
    assert rlcli.evaluate(output, samples=2) == printed("eval", "--samples", "2")
    assert rlcli.merge(output) == output / "merged"
    assert (output / "merged/model.safetensors").exists()


def test_a_run_from_objects_is_merged_from_its_folder_and_scored_with_its_objects(settings, capsys):
    config = settings | LORA | {"val_set_size": 2}
    output = rlcli.train(config)
    assert "rlcli eval" not in capsys.readouterr().out
    assert rlcli.merge(output).exists()
    assert (
        rlcli.evaluate(config)["model"]["rewards"]["letters"]["mean"] == read_jsonl(output / "eval.jsonl")[-1]["reward"]
    )
    with pytest.raises(rlcli.UserError, match="`<python letters>` was an object in the Python program"):
        rlcli.evaluate(output)


def test_an_error_in_on_step_stops_the_run_with_a_checkpoint(settings):
    with pytest.raises(ZeroDivisionError):
        rlcli.train(settings | {"max_steps": 9}, on_step=lambda metrics: 1 / (2 - metrics["step"]))
    assert [path.name for path in settings["output_dir"].glob("checkpoint-*")] == ["checkpoint-2"]


def test_mistakes_are_listed_by_validate(settings):
    def problems(config):
        return " ".join(problem["message"] for problem in rlcli.validate(config)["problems"])

    assert "`with_transform`" in problems(settings | {"datasets": settings["datasets"].with_transform(dict)})
    assert "Use a closure" in problems(with_rewards(settings, {"path": Scaled, "kwargs": {"factor": partial(max, 1)}}))
    assert "needs the argument `label`" in problems(with_rewards(settings, lambda completions, label: label))
    assert "`learning_rate`" in problems(settings | {"learning_rate": "fast"})
