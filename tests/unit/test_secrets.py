"""Keys reach no file, and ordinary text stays as it is."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlcli.reporting.logs import HIDDEN_ID, append_rows
from rlcli.system.secrets import HIDDEN, Secrets, hide_in_data
from tests.support.runs import read_jsonl, write_jsonl

IN_ENVIRONMENT, IN_CONFIG = "e7Kq2mX9vB4nT8wZ", "sk-proj-c5Rj1pL6yH3dG0sA"
LEAKY = """
import os
def f(completions, log_extra, log_metric, openai, answer_token):
    for key in (os.environ["JUDGE_KEY"], openai):
        log_extra(f"header {key}", [{"sent": f"Bearer {key}"}] * len(completions))
        log_metric(f"calls/{key}", 1)
    return list(map(len, completions))
"""


@pytest.fixture
def leaky(project, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", IN_ENVIRONMENT)
    project.write("leaky.py", LEAKY)
    reward = {"path": "leaky.f", "kwargs": {"openai": IN_CONFIG, "answer_token": "####"}}
    return {"trl.reward_funcs": [reward], "max_steps": 3, "save_steps": 1, "rollout.async_steps": 1}


def files_with_keys(project):
    keys = IN_ENVIRONMENT.encode(), IN_CONFIG.encode()
    return [file for file, content in project.files().items() if any(key in content for key in keys)]


def test_keys_that_a_reward_logs_reach_no_file_and_the_run_resumes_exactly(project, leaky, capsys):
    project.train(leaky | {"use_tensorboard": True, "val_set_size": 2})
    unbroken = project.read("rollouts")
    assert files_with_keys(project) == []
    assert unbroken[0]["extra"] == {f"header {HIDDEN}": {"sent": f"Bearer {HIDDEN}"}}
    assert "answer_token: '####'" in (project.output / "config.resolved.yaml").read_text()

    project.train(leaky | {"val_set_size": 2, "resume_from_checkpoint": "out/checkpoint-1"})
    assert project.read("rollouts") == unbroken
    assert "Settings have changed" not in capsys.readouterr().out


def test_a_key_in_a_prompt_is_in_neither_text_nor_token_ids(project, leaky):
    write_jsonl(project.folder / "data.jsonl", [{"prompt": f"Use {IN_ENVIRONMENT}"}, {"prompt": "Plain"}])
    project.train(leaky)
    assert files_with_keys(project) == []
    ids = {row["prompt"]: set(row["prompt_ids"]) for row in project.read("rollouts")}
    assert ids[f"Use {HIDDEN}"] == {HIDDEN_ID}
    assert HIDDEN_ID not in ids["Plain"]
    ahead = json.loads((project.output / "checkpoint-1/loop.json").read_text())["stream"]["groups"]
    assert sorted(len(group["episodes"]) for group in ahead) == [0, 4]
    project.train(leaky | {"resume_from_checkpoint": "out/checkpoint-1"})
    assert len(project.read("rollouts")) == 3 * 2 * 4


CHARACTERS = "aZ09-_\"'\\/.*$é😀"
keys = st.text(CHARACTERS, min_size=16, max_size=20).map("k{}".format)
texts = st.text(CHARACTERS + " \n", max_size=4)


@given(keys, texts, texts, st.sampled_from(["prompt", "messages", "extra"]), st.booleans())
def test_no_log_holds_a_key_whatever_its_characters_and_place(tmp_path_factory, key, before, after, field, is_name):
    log, text = tmp_path_factory.getbasetemp() / "secret-rows.jsonl", before + key + after
    log.unlink(missing_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SERVICE_API_KEY", key)
        append_rows(log, [{"step": 1, field: [{text: 1} if is_name else {"content": text}]}, {"step": 2, field: after}])
    assert json.dumps(key)[1:-1] not in log.read_text()
    assert read_jsonl(log)[1] == {"step": 2, field: after}


@pytest.mark.parametrize(
    ("name", "value", "key"),
    [
        ("DATABASE_URL", "postgres://me:tr0ub4dor3@host/db", "tr0ub4dor3"),
        ("JUDGE", IN_CONFIG, IN_CONFIG),
        ("HF_TOKEN", "hf_0123456789\n", "hf_0123456789"),
    ],
)
def test_a_key_is_known_by_its_name_its_form_or_its_place_in_a_url(monkeypatch, name, value, key):
    monkeypatch.setenv(name, value)
    assert Secrets.known().without_keys(f"({key})") == f"({HIDDEN})"


def test_words_paths_and_markers_in_the_environment_are_no_keys(monkeypatch, tmp_path):
    harmless = {"POSTGRES_PASSWORD": "postgres", "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path)}
    harmless |= {"END_TOKEN": "<|end_of_text_1|>", "TOKENIZER_NAME": "Qwen2.5-0.5B-Instruct"}
    for name, value in harmless.items():
        monkeypatch.setenv(name, value)
    assert Secrets.known().without_keys(harmless) == harmless


def test_ordinary_settings_are_kept():
    kept = {"url": "https://shop.test/?page_token=2&sort_key=price", "tokenizer": "Qwen2.5-0.5B-Instruct"}
    kept |= {"base_model": "someone/sk-tinyllama-slovak-1b-v2", "task": "task-with-a-Long-name-number-1"}
    assert hide_in_data(kept) == kept
