import json
import resource
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import rlcli
from rlcli.commands.train import open_trainer
from rlcli.config.resolve import model_spec
from rlcli.storage.fingerprints import fingerprint_inputs
from rlcli.training.learner import Learner
from tests.support import golden
from tests.support.batches import LORA
from tests.support.runs import ROOT, read_jsonl, saved_weights, without_timings, write_jsonl

RESUME = {"auto_resume_from_checkpoints": True}
TWO_EPOCHS = {"max_steps": None, "num_epochs": 2, "warmup_steps": 2, "trl.beta": 0.1, "trl.num_iterations": 2}
TWO_EPOCHS |= {
    "trl.reward_funcs": ["rewards.letters", "rewards.lottery", "stopper.stop"],
    "trl.reward_weights": [1, 1, 0],
}
TWO_EPOCHS |= {"test_datasets": [{"path": "held_out.jsonl"}], "eval_steps": 2}


@pytest.fixture
def stop_after(project, monkeypatch):
    """Train until a SIGTERM that arrives in the step after the given one."""
    write_jsonl(project.folder / "held_out.jsonl", [{"prompt": "Say it", "answer": "it"}] * 2)
    project.write(
        "stopper.py",
        "import os, signal\n"
        "def stop(completions, trainer_state):\n"
        "    if os.environ.get('STOP_AFTER') == str(trainer_state.global_step):\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "    return [0] * len(completions)\n",
    )

    def stop_after(step, keys):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setenv("STOP_AFTER", str(step))
            project.train(keys)

    return stop_after


def checkpoint_steps(project):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in project.output.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("step", "keys"),
    [
        (3, LORA | {"lora_dropout": 0.1}),
        (4, LORA | {"trl.sync_ref_model": True, "trl.ref_model_sync_steps": 3}),
        (3, {"optimizer": "adafactor"}),
        (4, {"optimizer": "adamw_torch"}),
    ],
)
def test_a_stopped_and_resumed_run_is_bit_identical_to_an_unbroken_one(project, stop_after, step, keys, capsys):
    unbroken = project.train(TWO_EPOCHS | keys | {"output_dir": str(project.folder / "unbroken")})
    stop_after(step, TWO_EPOCHS | keys)
    assert checkpoint_steps(project) == [step]
    project.train(TWO_EPOCHS | keys | RESUME)

    assert torch.equal(saved_weights(project.output), saved_weights(unbroken))
    for log in ("metrics", "rollouts", "eval"):
        assert without_timings(project.read(log)) == without_timings(read_jsonl(unbroken / f"{log}.jsonl"))
    assert [row["step"] for row in project.read("eval")] == [0, 2, 4, 6, 8]
    assert "warning" not in capsys.readouterr().out


def test_a_signal_during_an_update_lets_that_step_finish(project, monkeypatch):
    def interrupted(self, *arguments, backward=Learner._backward):
        signal.raise_signal(signal.SIGINT)
        return backward(self, *arguments)

    monkeypatch.setattr(Learner, "_backward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        project.train({"max_steps": 5, "save_strategy": "no"})
    assert checkpoint_steps(project) == [row["step"] for row in project.read("metrics")] == [1]


def test_by_default_a_checkpoint_is_written_twenty_minutes_after_the_last(project, monkeypatch):
    with open_trainer(project.config({"max_steps": 7, "prompts_per_step": 1, "save_strategy": "steps"})) as trainer:
        started = time.monotonic()
        clock = SimpleNamespace(monotonic=lambda: started + 7 * 60 * trainer.steps_done, perf_counter=time.perf_counter)
        monkeypatch.setattr("rlcli.trainer.time", clock)
        trainer.run()
    assert checkpoint_steps(project) == [3, 6, 7]


def test_a_reward_that_fails_costs_no_finished_step(project):
    project.write(
        "late.py", "def fail(trainer_state, prompts): return [1 / (2 - trainer_state.global_step) for _ in prompts]"
    )
    with pytest.raises(rlcli.RunError, match="ZeroDivisionError"):
        project.train({"max_steps": 5, "trl.reward_funcs": ["late.fail"]})
    assert checkpoint_steps(project) == [2]


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({}, [4, 8, 9]),
        ({"save_steps": 2}, [4, 6, 8, 9]),
        ({"save_steps": 0.5, "save_first_step": True}, [1, 5, 9]),
        ({"saves_per_epoch": 3, "save_total_limit": 2}, [6, 9]),
        ({"save_steps": 1, "save_total_limit": 0}, [1, 2, 3, 4, 5, 6, 7, 8, 9]),
        ({"save_strategy": False, "save_minutes": 1e-9}, []),
        ({"save_minutes": 1e-9}, [6, 7, 8, 9]),
        ({"save_minutes": 0}, [4, 8, 9]),
    ],
)
def test_checkpoints_are_written_and_pruned_as_the_config_says(project, keys, steps):
    project.train({"max_steps": 9, "trl.max_completion_length": 2} | keys)
    assert checkpoint_steps(project) == steps


@pytest.mark.parametrize("damage", ["missing file", "cut short", "flipped bit", "no state"])
def test_resume_takes_the_newest_whole_checkpoint_and_cuts_the_logs_back(project, damage, capsys):
    keys = {"max_steps": 4, "save_steps": 2}
    project.train(keys)
    rollouts = project.read("rollouts")
    [shard] = (project.output / "checkpoint-4").glob("*.distcp")
    data = shard.read_bytes()
    match damage:
        case "missing file":
            shard.unlink()
        case "cut short":
            shard.write_bytes(data[:-1])
        case "flipped bit":
            shard.write_bytes(data[:999] + bytes([data[999] ^ 1]) + data[1000:])
        case "no state":
            shard.with_name("state.json").write_text("{")
    with (project.output / "metrics.jsonl").open("a") as log:
        log.write('{"step": 1')
    project.write("out/.checkpoint-6.partial/half", "")

    project.train(keys | RESUME)
    printed = capsys.readouterr().out
    assert "checkpoint-4 is not a whole rlcli checkpoint" in printed
    assert "Resuming after step 2" in printed
    assert [row["step"] for row in project.read("metrics")] == [1, 2, 3, 4]
    assert project.read("rollouts") == rollouts
    assert (project.output / "superseded-checkpoint-4").exists()
    assert not list(project.output.glob(".*"))


def test_changed_data_and_settings_are_reported_and_the_step_size_is_kept(project, capsys):
    project.train()
    rows = read_jsonl(project.folder / "data.jsonl")
    write_jsonl(project.folder / "data.jsonl", [*rows[:-1], rows[-1] | {"answer": "edited"}])
    project.train(RESUME | {"max_steps": 3, "learning_rate": 0.5, "prompts_per_step": 5, "pack_length": 30})
    printed = capsys.readouterr().out
    assert "The training data has changed" in printed
    assert "Settings have changed since the checkpoint: max_steps 2 -> 3; learning_rate 0.01 -> 0.5." in printed
    assert "`prompts_per_step` stays 2" in printed
    assert len(project.read("rollouts")) == 3 * 2 * 4


def test_replaced_code_and_weights_are_reported_and_copies_are_not(project, tiny_model, capsys):
    project.write("judge.py", "from kit.parts import size\ndef f(completions): return list(map(size, completions))")
    project.write("kit/parts.py", "from .deep import size")
    project.write("kit/deep.py", "size = len")
    base = shutil.copytree(tiny_model(), project.folder / "base")
    first = project.train(LORA | {"base_model": "base", "max_steps": 1, "output_dir": str(project.folder / "first")})
    keys = {"base_model": "base", "adapter": "lora", "lora_model_dir": "first", "max_steps": 1} | RESUME
    keys |= {"trl.reward_funcs": ["judge.f", "rewards.py:letters"]}
    project.train(keys)
    for file in (base / "model.safetensors", project.folder / "judge.py"):
        file.write_bytes(file.read_bytes())
    project.write("unrelated.py", "")
    project.train(keys)
    assert "warning" not in capsys.readouterr().out

    project.write("kit/deep.py", "size = hash")
    project.write("rewards.py", "def letters(completions): return [0] * len(completions)")
    for file in (base / "model.safetensors", first / "adapter_model.safetensors"):
        save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    project.train(keys)
    changed = "the weights of `base_model`, the adapter in `lora_model_dir`, kit/deep.py, rewards.py"
    assert f"Changed since the checkpoint: {changed}." in capsys.readouterr().out


def test_a_new_revision_on_the_hub_counts_as_a_change_only_with_new_weights(project, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(project.folder / "hub"))
    model, found = model_spec(project.config({"base_model": "owner/name"})), []
    for commit, weights in (("a" * 40, "old"), ("b" * 40, "old"), ("c" * 40, "new")):
        project.write("hub/models--owner--name/refs/main", commit)
        project.write(f"hub/models--owner--name/snapshots/{commit}/config.json", "{}")
        project.write(f"hub/models--owner--name/snapshots/{commit}/model.safetensors", weights)
        found.append(fingerprint_inputs(model, []))
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(("first", "second"), [({"save_only_model": True}, {}), ({}, {"optimizer": "adafactor"})])
def test_resuming_without_the_optimisers_state_says_so(project, first, second, capsys):
    project.train(first)
    project.train(RESUME | second | {"max_steps": 3})
    assert "no state for this optimiser" in capsys.readouterr().out


def test_a_checkpoint_that_cannot_be_used_is_refused_and_nothing_is_lost(project):
    project.train(LORA)
    before = project.files()
    with pytest.raises(rlcli.UserError, match=r"lora_A.default.weight` is \(4, 48\) there and \(2, 48\) here"):
        project.train(RESUME | LORA | {"lora_r": 2})
    with pytest.raises(rlcli.UserError, match="beyond this run's 1 steps"):
        project.train(RESUME | LORA | {"max_steps": 1})
    assert project.files() == before

    state = project.output / "checkpoint-2/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 99}))
    with pytest.raises(rlcli.UserError, match=r"format 99.*Upgrade"):
        project.train(RESUME | LORA)
    state.unlink()
    with pytest.raises(rlcli.UserError, match=r"No checkpoint in .* is whole"):
        project.train(RESUME | LORA)
    shutil.rmtree(state.parent)
    with pytest.raises(rlcli.UserError, match="holds an earlier run"):
        project.train(RESUME | LORA)


def test_another_runs_checkpoint_starts_a_new_folder_and_is_left_alone(project):
    project.train({"max_steps": 4, "save_steps": 2})
    before, branch = project.files(), project.folder / "branch"
    project.train({"max_steps": 4, "resume_from_checkpoint": "out/checkpoint-2", "output_dir": str(branch)})
    assert [row["step"] for row in read_jsonl(branch / "metrics.jsonl")] == [3, 4]
    assert torch.equal(saved_weights(branch), saved_weights(project.output))
    assert project.files() == before


def test_a_full_disk_is_explained_and_leaves_the_last_checkpoint_full_tensor(project):
    keys = {"max_steps": 4, "save_steps": 1, "save_total_limit": 1}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_trainer(project.config(keys)) as trainer:
        trainer.train_step()
        trainer.save()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # Writes beyond this fail as on a full disk.
        try:
            with pytest.raises(rlcli.RunError, match=r"Cannot write .*checkpoint-2.*free some space"):
                trainer.run()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in project.output.glob("*checkpoint*")] == ["checkpoint-1"]
    project.train(keys | RESUME)
    assert [row["step"] for row in project.read("metrics")] == [1, 2, 3, 4]


def test_a_stored_run_of_format_1_opens_whole_and_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "copy"))
    assert json.loads((tmp_path / "copy/out/checkpoint-2/state.json").read_text())["format"] == 1
    with open_trainer(rlcli.load_config("config.yaml", RESUME | {"max_steps": 3})) as trainer:
        learner = trainer.learner
        assert (trainer.steps_done, trainer.stream.state(2)["position"]) == (2, 4)
        torch.testing.assert_close(learner.optimizer.parameters, load_file("after-step-2.safetensors"), atol=0, rtol=0)
        torch.testing.assert_close(learner.reference.weights, load_file("model/model.safetensors"), atol=0, rtol=0)
        state = learner.optimizer.state()
        assert all(
            state[name, "step"] == 2 and state[name, "exp_avg_sq"].any() for name in learner.optimizer.parameters
        )
        trainer.run()
    assert [row["step"] for row in read_jsonl("out/metrics.jsonl")] == [1, 2, 3]
    assert "data has changed" not in capsys.readouterr().out


def test_a_template_that_writes_the_date_keeps_the_runs_first_day_after_a_resume(project, capsys):
    # Microseconds stand for the day, so every rendering with the real clock would differ.
    keys = {"chat_template_jinja": "{{ strftime_now('%S%f') }} {{ messages[0].content }}", "rollout.async_steps": 1}
    keys |= {"datasets.0.prompt_field": "prompt", "max_steps": 3, "save_steps": 1}
    project.train(keys)
    unbroken = project.read("rollouts")
    project.train(keys | {"resume_from_checkpoint": "out/checkpoint-1"})
    said = capsys.readouterr().out
    assert "Resuming after step 1" in said and "data has changed" not in said and "sampled anew" not in said
    assert project.read("rollouts") == unbroken
    assert len({tuple(row["prompt_ids"][:9]) for row in unbroken}) == 1


def test_a_stored_run_of_format_2_ends_as_the_unbroken_run_did(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(golden.copy_project(tmp_path / "project"))
    output = shutil.copytree(ROOT / "tests/stored/format-2/tools-ahead", tmp_path / "project/out/tools-ahead")
    assert json.loads((output / "checkpoint-2/state.json").read_text())["format"] == 2
    rlcli.train(rlcli.load_config("tools-ahead.yaml", RESUME))
    said = capsys.readouterr().out
    assert "Resuming after step 2" in said and "data has changed" not in said and "sampled anew" not in said
    assert "Changed since" not in said
    golden.assert_same_log(output, "tools-ahead", "rollouts.jsonl")
    golden.assert_same_figures(output, "tools-ahead")
    golden.assert_same_weights(output, "tools-ahead")
