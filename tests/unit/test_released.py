"""What the released version did still holds. Only the public API and the output files are used, as a user would."""

import json
import shutil
from contextlib import chdir
from functools import cache
from operator import attrgetter

import pytest
from typer.testing import CliRunner

import rlcli
from rlcli.cli import app
from tests.support import surface
from tests.support.golden import GOLDEN, assert_same_figures, assert_same_log, assert_same_weights, copy_project
from tests.support.surface import REQUIRED

RUNS = ["synchronous", "ahead", "tools", "tools-ahead", "active-ahead", "controls"]
RELEASED = json.loads((GOLDEN / "surface.json").read_text())


def run_command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_project(tmp_path_factory.mktemp("golden") / "project")


@pytest.fixture(scope="module")
def trained(folder):
    """The output folder of the named run, which is made once."""

    @cache
    def train(name):
        with chdir(folder):
            return rlcli.train(rlcli.load_config(f"{name}.yaml")).resolve()

    return train


@pytest.mark.parametrize("name", RUNS)
def test_a_config_gives_the_released_rollouts(trained, name):
    assert_same_log(trained(name), name, "rollouts.jsonl")


@pytest.mark.parametrize("name", RUNS)
def test_a_config_gives_the_released_metrics_and_evaluations(trained, name):
    assert_same_figures(trained(name), name)


@pytest.mark.parametrize("name", RUNS)
def test_a_config_gives_the_released_weights(trained, name):
    assert_same_weights(trained(name), name)


@pytest.mark.parametrize("name", ["ahead", "tools-ahead", "active-ahead"])
def test_a_released_checkpoint_with_rollouts_made_ahead_ends_as_the_unbroken_run_did(tmp_path, monkeypatch, name):
    monkeypatch.chdir(copy_project(tmp_path / "project"))
    output = shutil.copytree(GOLDEN / "halfway" / name, tmp_path / "project/out" / name)
    jobs = json.loads((output / "checkpoint-2/loop.json").read_text())["loader"]["jobs"]
    assert jobs and all(job["groups"] for job in jobs)

    said = run_command("train", f"{name}.yaml", "--resume").output
    assert "Resuming after step 2" in said  # A run from the start would end the same way.
    assert "training data has changed" not in said
    assert "sampled anew" not in said
    assert_same_log(output, name, "rollouts.jsonl")
    assert_same_figures(output, name)
    assert_same_weights(output, name)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_line_is_still_accepted(name):
    before, now = RELEASED["commands"][name], surface.commands()[name]
    assert now["takes_config_keys"] or not before["takes_config_keys"]
    for flag, parameter in before["flags"].items():
        assert now["flags"][flag]["takes_value"] == parameter["takes_value"], flag
    assert len(now["arguments"]) >= len(before["arguments"])
    assert required(now["flags"]) <= required(before["flags"])
    assert required(dict(enumerate(now["arguments"]))) <= required(dict(enumerate(before["arguments"])))


def required(parameters):
    return {name for name, parameter in parameters.items() if parameter["default"] == REQUIRED}


def test_every_released_config_key_still_exists_and_no_further_one_is_required():
    before, now = RELEASED["config_keys"], surface.config_keys()
    assert not before.keys() - now.keys()
    for key, default in now.items():
        section = key.rpartition(".")[0]
        if default == REQUIRED and (not section or section in before):
            assert before.get(key) == REQUIRED, key


def defaults(commands, config_keys):
    flags = {f"{name} {flag}": p["default"] for name, one in commands.items() for flag, p in one["flags"].items()}
    return flags | config_keys


# These had a fixed default in the release. Now the plan for the GPUs chooses them.
PLANNED = [
    "train --num-processes",
    "gradient_checkpointing",
    "fsdp_config.reshard_after_forward",
    "trl.vllm_enable_sleep_mode",
    "vllm.tensor_parallel_size",
    "vllm.data_parallel_size",
]


def changed_defaults():
    before = defaults(RELEASED["commands"], RELEASED["config_keys"])
    now = defaults(surface.commands(), surface.config_keys())
    return {key: (default, now[key]) for key, default in before.items() if default not in (REQUIRED, now[key])}


def test_flags_and_config_keys_keep_their_released_defaults():
    assert not {key: change for key, change in changed_defaults().items() if key not in PLANNED}


@pytest.mark.parametrize("key", PLANNED[1:])
def test_a_setting_that_is_now_planned_still_takes_its_released_default(key):
    released, now = changed_defaults()[key]
    assert now is None
    assert attrgetter(key)(rlcli.load_config(GOLDEN / "ahead.yaml", {key: released})) == released


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_released_name_is_still_exported_and_takes_the_same_calls(name):
    assert_compatible(surface.names()[name], RELEASED["names"][name])


@pytest.mark.parametrize("name", RELEASED["config_members"])
def test_a_config_keeps_its_released_properties_and_methods(name):
    assert_compatible(surface.config_members()[name], RELEASED["config_members"][name])
    getattr(rlcli.load_config(GOLDEN / "ahead.yaml"), name)


def assert_compatible(now, before):
    assert now["kind"] == before["kind"]
    old, new = ({p["name"]: p for p in one.get("parameters", [])} for one in (before, now))
    assert required(new) <= required(old)
    for position, (name, parameter) in enumerate(old.items()):
        assert new[name]["kind"] in (parameter["kind"], "POSITIONAL_OR_KEYWORD"), name
        assert parameter["default"] in (REQUIRED, new[name]["default"]), name
        assert parameter["kind"] == "KEYWORD_ONLY" or list(new)[position] == name


@pytest.mark.parametrize("command", RELEASED["json_output"])
def test_json_output_keeps_its_released_keys(trained, folder, monkeypatch, command):
    trained("ahead")  # `eval` compares this result with the base model.
    monkeypatch.chdir(folder)
    printed = json.loads(run_command(command, "ahead.yaml", "--json").stdout)
    assert not sorted(set(RELEASED["json_output"][command]) - surface.key_paths(printed))
