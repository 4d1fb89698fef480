"""rlcli deletes only what it wrote, and nothing in its folder passes for current once it is stale."""

import json
import os
import shutil
from dataclasses import replace
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import rlcli
from rlcli.cli import app
from rlcli.commands.train import open_trainer
from rlcli.config.resolve import output_spec
from rlcli.storage import checkpoint_folders, run_folder
from rlcli.storage.ownership import RECORD_FILE, Record
from rlcli.storage.run_prompts import PROMPTS_FILE
from tests.support.batches import LORA
from tests.support.runs import Project
from tests.support.vllm import as_flags

RESUME = {"auto_resume_from_checkpoints": True}
OVERWRITE = {"overwrite_output_dir": True}
RUN = LORA | {"save_steps": 1, "val_set_size": 2, "rewards.workers": 0}


def command(name, project, *flags):
    arguments = [name, str(project.config_path), *as_flags(RUN), *map(str, flags)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def names(folder):
    return {path.name for path in folder.iterdir()}


def contents(folder):
    return {file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    project = Project(tmp_path_factory.mktemp("finished"), tiny_model())
    project.train(RUN)
    assert command("merge-lora", project).exit_code == 0
    return project


@pytest.fixture
def project(project, finished):
    """It has a finished and merged run of two steps."""
    shutil.copytree(finished.output, project.output)
    return project


FOLDERS = ["", "checkpoint-1/", "checkpoint-2/", "checkpoint-2/notes/", "checkpoint-7/", "checkpoint-best/", "merged/"]
FOLDERS += [".notes.partial/", "runs/", "wandb/"]
FILES = ["notes.txt", ".draft.partial", "model-best.safetensors", "model.safetensors", "adapter_model.safetensors"]
FILES += ["adapter_model.bak", "pytorch_model.bin", "config.json", "tokenizer.json", "README.md", "state.json"]
FILES += ["eval.jsonl", "metrics.jsonl", "report.html", "config.resolved.yaml", "checkpoint-9"]
user_files = st.dictionaries(st.tuples(st.sampled_from(FOLDERS), st.sampled_from(FILES)), st.booleans(), max_size=12)


@settings(max_examples=60)
@given(user_files, st.sampled_from(["overwrite", "resume", "prune"]), st.booleans())
def test_no_file_of_the_users_is_ever_lost(finished, tmp_path_factory, files, action, has_record):
    root = tmp_path_factory.mktemp("case")
    folder = shutil.copytree(finished.output, root / "out")
    started_at = Record.read(folder).started_at
    if not has_record:
        (folder / RECORD_FILE).unlink()
    theirs = set()
    for number, ((inner, name), is_link) in enumerate(files.items()):
        path, text = folder / inner / name, f"mine {number}".encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if is_link:
            path.symlink_to(root / str(number))
        path.write_bytes(text)
        theirs.add(text)

    output = replace(output_spec(finished.config()), folder=folder)
    if action == "overwrite":
        run_folder.start_run(output, {}, datetime.now(), began_from=None)
        assert not checkpoint_folders.numbered(folder)
        assert not names(folder) & {"adapter_config.json", "config.json", "metrics.jsonl", "report.html"}
    elif action == "resume":
        run_folder.resume_run(output, {"max_steps": 5}, datetime.fromisoformat(started_at), step=1, last_step=5)
    else:
        checkpoint_folders.prune(folder, started_at, keep=1, protected=[])
    assert theirs <= contents(folder)
    shutil.rmtree(root)


def test_overwriting_removes_the_run_and_keeps_copies_and_links(project):
    out, elsewhere = project.output, project.folder / "elsewhere"
    shutil.copytree(out / "checkpoint-1", out / "checkpoint-best")
    shutil.copytree(out / "checkpoint-1", out / "checkpoint-7")
    (out / "checkpoint-2").rename(elsewhere)
    (out / "checkpoint-2").symlink_to(elsewhere)
    whole = contents(elsewhere)
    project.train(OVERWRITE | {"max_steps": 3, "save_strategy": "no"})
    kept = {"checkpoint-best", "superseded-checkpoint-7", "superseded-checkpoint-2", "superseded-merged"}
    assert {path.name for path in out.iterdir() if path.is_dir()} == kept
    assert contents(elsewhere) == whole
    assert not list(out.glob("adapter*"))


def test_a_checkpoint_of_the_users_is_not_resumed_pruned_or_taken_for_the_runs(project, capsys):
    out = project.output
    other = project.train(RUN | {"max_steps": 1, "seed": 1, "output_dir": str(project.folder / "other")})
    shutil.copytree(out / "checkpoint-1", out / "checkpoint-7")
    shutil.rmtree(out / "checkpoint-1")
    shutil.copytree(other / "checkpoint-1", out / "checkpoint-1")
    project.write("out/checkpoint-2/notes.txt", "mine")
    with open_trainer(project.config(RUN | RESUME | {"max_steps": 3, "save_total_limit": 1})) as trainer:
        project.write("out/checkpoint-3/notes.txt", "mine too")
        trainer.run()
    assert "Resuming after step 2" in capsys.readouterr().out
    assert [step for step, _ in checkpoint_folders.numbered(out)] == [1, 3]
    assert (out / "checkpoint-3/state.json").exists()
    assert contents(out / "kept-from-checkpoint-2") | contents(out / "superseded-checkpoint-3") == {
        b"mine",
        b"mine too",
    }


def test_merging_again_keeps_the_users_files_and_never_replaces_the_base(project):
    project.write("out/merged/model.gguf", "mine")
    assert command("merge-lora", project, "--overwrite-output-dir").exit_code == 0
    assert (project.output / "merged/model.gguf").read_text() == "mine"
    assert not list(project.output.rglob("superseded*"))
    again = command("merge-lora", project, "--overwrite-output-dir", "--base-model", "out/merged")
    assert (again.exit_code, "holds `base_model`" in again.stderr) == (2, True)


@pytest.mark.parametrize("is_from_an_older_release", [False, True])
def test_the_old_result_of_an_extended_and_interrupted_run_does_not_pass_for_its_own(project, is_from_an_older_release):
    out = project.output
    old = (out / "adapter_model.safetensors").read_bytes()
    with open_trainer(project.config(RUN | RESUME | {"max_steps": 5})) as trainer:
        trainer.train_step()
        trainer.save()
    assert not names(out) & {"adapter_config.json", "merged", "report.html", "README.md"}
    assert (out / "superseded-model/adapter_model.safetensors").read_bytes() == old
    if is_from_an_older_release:
        shutil.copytree(out / "superseded-model", out, dirs_exist_ok=True)
        (out / RECORD_FILE).unlink()

    scored = command("eval", project, "--json", "--no-base")
    assert json.loads(scored.stdout)["model"]["name"] == str(out / "checkpoint-3")
    assert "has not finished" in scored.stderr
    merged = command("merge-lora", project)
    assert (merged.exit_code, f"--lora-model-dir {out / 'checkpoint-3'}" in merged.stderr) == (2, True)


def test_an_overwritten_run_that_stops_early_shows_nothing_of_the_old_one(project):
    with open_trainer(project.config(RUN | OVERWRITE)):
        assert names(project.output) == {RECORD_FILE, PROMPTS_FILE, "config.resolved.yaml", "superseded-merged"}


def test_resuming_a_finished_run_moves_nothing(project):
    before = names(project.output)
    project.train(RUN | RESUME)
    assert names(project.output) == before


def test_an_input_within_a_checkpoint_is_not_pruned_from_under_the_run(project):
    project.write("out/checkpoint-1/template.jinja", "{{ messages }}")
    with pytest.raises(rlcli.UserError, match="holds `chat_template_jinja`"):
        project.train(OVERWRITE | {"chat_template_jinja": "out/checkpoint-1/template.jinja"})


def test_every_file_has_the_mode_that_the_umask_gives(project):
    shutil.rmtree(project.output)
    before = os.umask(0o027)
    try:
        project.train(RUN)
        command("merge-lora", project)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in project.files()} == {0o640}
