"""A prompt that is trained on never passes for held out."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlcli import UserError
from rlcli.config.resolve import data_spec
from rlcli.data.identity import RunPrompts, prompt_identity
from rlcli.data.renderer import Renderer
from rlcli.data.tasks import load_tasks
from rlcli.types import Image
from tests.support.runs import read_jsonl, write_jsonl
from tests.support.tiny import make_tokenizer

RENDERER = Renderer(make_tokenizer(), {})


def asked(text):
    return [{"role": "user", "content": text}]


def prompts(tasks):
    return [task.prompt for task in tasks]


@pytest.fixture
def source(project):
    def source(name, *texts, **keys):
        write_jsonl(project.folder / name, [{"prompt": text} for text in texts])
        return {"path": name, **keys}

    return source


def test_the_identity_that_run_folders_store_never_changes():
    assert prompt_identity("What is 2+2?") == 5756871060882416988
    assert prompt_identity(asked("Zoë?"), [Image(b"png")], {"tools": [{"name": "f"}]}) == 8820024083928637746


def test_the_form_of_a_prompt_is_no_part_of_its_identity():
    forms = ["a b", " a\r\n b\t", asked("a  b"), [{"role": "human", "content": "a b", "id": 7}]]
    assert len(set(map(prompt_identity, forms))) == 1
    assert prompt_identity("a", (), {"x": 1, "y": 2}) == prompt_identity("a", (), {"y": 2, "x": 1})


def test_all_that_the_model_reads_of_a_row_is_part_of_its_identity():
    rows = [("a b",), ("ab",), ("A b",), (asked("a") + asked("b"),), ([{"role": "system", "content": "a b"}],)]
    rows += [("a b", [Image(b"1")]), ("a b", [Image(b"2")]), ("a b", (), {"x": 1})]
    assert len({prompt_identity(*row) for row in rows}) == len(rows)


def test_the_config_is_no_part_of_a_rows_identity(load_sets, source):
    tasks, _ = load_sets(source("a.jsonl", "a", "b", "c", system_prompt="Be brief."), chat_template="chatml")
    assert tasks.identities.dtype == np.uint64
    assert tasks.select(np.array([2, 0])).identities.tolist() == [prompt_identity("c"), prompt_identity("a")]


def test_trained_prompts_are_left_out_of_the_evaluation_and_training_is_untouched(load_sets, source, caplog):
    train = source("train.jsonl", "a", "b", "c")
    training, evaluation = load_sets(train, test_datasets=[source("test.jsonl", "x", asked("c "), "a")])
    assert (prompts(evaluation), evaluation.is_trained_on) == (["x"], False)
    assert "2 of 3 evaluation rows are trained on too" in caplog.text
    assert "test.jsonl:2 has the same prompt as train.jsonl:3" in caplog.text
    assert training.fingerprint == load_sets(train)[0].fingerprint


def test_a_copy_of_the_training_data_is_scored_but_not_as_held_out(load_sets, source, caplog):
    _, evaluation = load_sets(source("train.jsonl", "a", "b"), test_datasets=[source("copy.jsonl", "a", "b")])
    assert (prompts(evaluation), evaluation.is_trained_on) == (["a", "b"], True)
    assert "the scores are not held out" in caplog.text


def test_a_training_row_that_is_dropped_for_its_length_is_no_overlap(load_sets, source, caplog):
    train = source("train.jsonl", "a", "b" + " " * 20)
    _, evaluation = load_sets(train, test_datasets=[source("test.jsonl", "b")], sequence_len=10)
    assert (prompts(evaluation), evaluation.is_trained_on) == (["b"], False)
    assert "trained on" not in caplog.text


texts = st.lists(st.text("ab ", min_size=1, max_size=3).filter(str.strip), min_size=2, max_size=8)


@given(texts, st.none() | texts)
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_no_evaluation_prompt_is_a_training_prompt_unless_the_set_says_so(project, source, train, test):
    keys = {"test_datasets": [source("test.jsonl", *test)]} if test else {"val_set_size": 0.4}
    config = project.config({"datasets": [source("train.jsonl", *train)], **keys})
    training, evaluation = load_tasks(data_spec(config), RENDERER, None)
    trained = [text.split() for text in prompts(training)]
    assert {text.split() in trained for text in prompts(evaluation)} == {evaluation.is_trained_on}
    if test and not evaluation.is_trained_on:
        assert prompts(evaluation) == [text for text in test if text.split() not in trained]


def test_a_runs_held_out_prompts_are_found_again_in_changed_data(project, load_sets, caplog):
    training, evaluation = load_sets(val_set_size=3)
    keys = {"val_set_size": 3, "run_prompts": RunPrompts(training.identities, evaluation.identities)}
    held_out, file = prompts(evaluation), project.folder / "data.jsonl"
    rows = read_jsonl(file)

    write_jsonl(file, [{"prompt": "New"}, *rows])
    assert prompts(load_sets(val_set_size=3)[1]) != held_out
    assert prompts(load_sets(**keys)[1]) == held_out
    assert not caplog.text

    write_jsonl(file, [row for row in rows if row["prompt"] in held_out[1:]])
    assert prompts(load_sets(**keys)[1]) == held_out[1:]
    assert "1 of the 3 prompts that the run held out are no longer" in caplog.text

    write_jsonl(file, [row for row in rows if row["prompt"] not in held_out])
    with pytest.raises(UserError, match="none of the 3 prompts that the run held out"):
        load_sets(**keys)


def test_overlap_is_judged_against_what_the_run_trained_on(load_sets, source, caplog):
    record = RunPrompts(np.array([prompt_identity("old")], np.uint64), np.array([], np.uint64))
    test = source("test.jsonl", "old", "new")
    _, evaluation = load_sets(source("train.jsonl", "new"), test_datasets=[test], run_prompts=record)
    assert prompts(evaluation) == ["new"]
    assert "test.jsonl:1 has the same prompt as a row that the model was trained on" in caplog.text


def test_rows_held_out_after_a_run_that_trained_on_all_are_not_held_out(load_sets):
    record = RunPrompts(load_sets()[0].identities, np.array([], np.uint64))
    _, evaluation = load_sets(val_set_size=2, run_prompts=record)
    assert (len(evaluation), evaluation.is_trained_on) == (2, True)
