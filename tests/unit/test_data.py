import subprocess
import sys
import tempfile
from datetime import date

import pytest
from datasets import Dataset, DatasetDict

from rlcli import UserError
from rlcli.config.resolve import data_spec, tokenizer_spec
from rlcli.data.renderer import CompletionDecoder, Renderer, load_tokenizer
from rlcli.data.tasks import check_sources, warn_of_blanks
from rlcli.system.errors import Problems
from tests.support.runs import read_jsonl, write_jsonl
from tests.support.tiny import BOS, EOS, TEMPLATE, make_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]
ROWS = [{"question": "Ann, or Zoë?", "answer": "007"}, {"question": "Second\nline", "answer": "NA"}]
CSV = 'question,answer\n"Ann, or Zoë?",007\n"Second\nline",NA\n'


def length(task):
    return len(Renderer(make_tokenizer(), {}).render(task).ids)


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("{{ bos_token }}", "")], ids=["writes", "omits"])
@pytest.mark.parametrize("content", [CHAT, "Hi", "<s>[user]Hi</s>[assistant]"], ids=["chat", "plain", "templated"])
def test_a_prompt_has_exactly_one_bos(template, content):
    encoder = Renderer(make_tokenizer(template=template), {})
    [ids] = encoder.encode([encoder.text(content)])
    assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_a_tokenizer_that_adds_no_bos_gets_none():
    assert BOS not in Renderer(make_tokenizer(adds_bos=False), {}).encode(["Hi"])[0]


def test_a_final_assistant_message_is_continued():
    prompt = [*CHAT, {"role": "assistant", "content": "Well"}]
    assert Renderer(make_tokenizer(), {}).text(prompt) == "<s>[user]Hi</s>[assistant]Well"


def test_rewards_get_the_text_up_to_and_including_the_stop_string():
    tokenizer = make_tokenizer()
    text = CompletionDecoder(tokenizer, [EOS], ["é!", "<s>"])
    ids = tokenizer.encode("olé! more", add_special_tokens=False)
    assert [end for end in range(1, 6) if text.has_ended(ids[:end])] == [5]
    assert text.text(ids) == "olé!"
    assert text.has_ended([ids[0], BOS])
    assert text.text([ids[0], EOS]) == "o"


def test_parquet_folders_saved_datasets_and_slices(project, load):
    rows = Dataset.from_dict({"prompt": list("abcdefghij")})
    (project.folder / "folder").mkdir()
    rows.to_parquet(project.folder / "folder/train.parquet")
    DatasetDict(train=rows, test=rows.select([9])).save_to_disk(project.folder / "saved")

    def letters(prompts):
        return "".join(task.prompt for task in prompts)

    assert letters(load({"path": "folder/train.parquet", "split": "train[:2] + train[-10%:]"})) == "abj"
    assert letters(load({"path": "folder", "split": "train[8:]"})) == "ij"
    assert letters(load({"path": "folder", "data_files": "*.parquet", "split": "train[1:3]"})) == "bc"
    training, evaluation = load({"path": "saved"}, test_datasets=[{"path": "saved"}])
    assert (letters(training), letters(evaluation)) == ("abcdefghij", "j")


def test_a_hub_id_goes_to_datasets_with_its_subset_and_revision(load, monkeypatch):
    calls = []

    def from_hub(*arguments, **options):
        calls.append((arguments, options))
        return DatasetDict(train=Dataset.from_list(ROWS))

    monkeypatch.setattr("datasets.load_dataset", from_hub)
    assert len(load({"path": "openai/gsm8k", "name": "main", "revision": "v1", "prompt_field": "question"})) == 2
    assert calls == [(("openai/gsm8k", "main"), {"data_files": None, "revision": "v1"})]


def test_datasets_may_differ_in_columns_and_kind_of_prompt(project, load):
    write_jsonl(project.folder / "chat.jsonl", [{"prompt": CHAT, "level": 3}])
    project.write("rows.csv", CSV)
    chat, asked, _, plain = load(
        {"path": "chat.jsonl"},
        {"path": "rows.csv", "prompt_field": "question", "system_prompt": "Be brief."},
        {"path": "data.jsonl", "split": "train[:1]"},
    )
    assert (
        Renderer(make_tokenizer(), {}).text(asked.prompt) == "<s>[system]Be brief.</s>[user]Ann, or Zoë?</s>[assistant]"
    )
    assert (chat.prompt, plain.prompt) == (CHAT, "Say 0")
    assert chat.columns == {"level": 3, "question": None, "answer": None}


def test_a_transform_is_called_as_axolotl_calls_it(project, load):
    project.write(
        "shape.py",
        "def make(cfg, *args, **kwargs):\n"
        "    def row(example, tokenizer=None):\n"
        "        facts = [cfg.trl.num_generations, cfg.no_such_key, kwargs['dataset_idx'], tokenizer.eos_token]\n"
        "        return {'prompt': [{'role': 'user', 'content': example['answer']}], 'facts': str(facts)}\n"
        "    return row, {'remove_columns': ['answer', 'prompt', 'absent']}\n",
    )
    task = load({"path": "data.jsonl", "type": "shape.make"})[3]
    assert task.prompt == [{"role": "user", "content": "3"}]
    assert task.columns == {"facts": "[4, None, 0, '</s>']"}


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("lambda rows: {'prompt': [a * 2 for a in rows['answer']]}", {"batched": True, "batch_size": 3}),
        ("lambda rows: {'prompt': rows['prompt'] * 2}", {"batched": True, "remove_columns": ["answer", "prompt"]}),
        ("lambda row, i, end: {'n': f'{i}{end}'}", {"with_indices": True, "fn_kwargs": {"end": "!"}}),
        ("lambda answer: {'prompt': answer}", {"input_columns": "answer", "remove_columns": "answer", "desc": "x"}),
    ],
)
def test_a_transforms_options_mean_what_they_do_for_dataset_map(project, load, function, options):
    project.write("shape.py", f"def default(cfg): return {function}, {options}")
    rows = Dataset.from_list(read_jsonl(project.folder / "data.jsonl"))
    ours = [{"prompt": task.prompt} | task.columns for task in load({"path": "data.jsonl", "type": "shape"})]
    assert ours == rows.map(eval(function), **options).to_list()


def test_a_transforms_values_keep_their_types(project, load):
    project.write(
        "typed.py",
        "import datetime, enum\n"
        "class Level(enum.Enum): HARD = 1\n"
        "def default(cfg): return lambda row: {'v': (Level.HARD, datetime.date(2024, 1, 2), 10**30, {1})}\n",
    )
    level, *others = value = load({"path": "data.jsonl", "type": "typed"})[0].columns["v"]
    assert (type(value), level.name, others) == (tuple, "HARD", [date(2024, 1, 2), 10**30, {1}])


def test_slices_and_indices_find_their_rows_in_a_long_file(project, load):
    path = write_jsonl(project.folder / "long.jsonl", [{"prompt": str(number)} for number in range(1200)])
    tasks = load({"path": path, "split": "train[249:751] + test[-1:] + train[9:3]"})
    assert [int(task.prompt) for task in tasks] == [*range(249, 751), 1199]


def test_the_fingerprint_is_the_one_that_stored_checkpoints_hold(project, load_sets):
    rows = [{"prompt": f"Say {number}", "answer": number} for number in range(2100)]
    write_jsonl(project.folder / "long.jsonl", [*rows, {"prompt": CHAT, "late": 1.5}])
    project.write("shape.py", "def default(cfg): return lambda row: {'odd': {1}} if row['answer'] == 1500 else {}")
    training, _ = load_sets({"path": "long.jsonl", "type": "shape"}, {"path": "data.jsonl"}, val_set_size=0.1)
    assert training.fingerprint == "9762f661ad735fb856c661a3ccaf0a2d00f3a0a613aa6132e779df92081c3a22"


def test_rows_have_no_file_that_a_killed_run_could_leave_behind(load_sets, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("empty")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    training, _ = load_sets()
    assert (training[7].origin, training[7].dataset) == ("data.jsonl:8", "data")
    assert not list(folder.iterdir())


def test_blanks_that_a_reward_needs_are_counted(project, load_sets, caplog):
    project.write("gaps.csv", "prompt,answer\na,1\nb,\nc, \n")
    project.write("bare.csv", "prompt\na\n")
    warn_of_blanks(load_sets({"path": "gaps.csv"}, {"path": "bare.csv"}, val_set_size=1), 0, "exact", ["answer"])
    assert caplog.text.count("is empty in 2 of 3 rows. The first is gaps.csv:3.") == 1
    assert caplog.text.count("is not in `bare.csv`") == 1


def test_sources_are_checked_without_a_tokenizer(project):
    problems = Problems()
    check_sources(data_spec(project.config({"test_datasets": [{"path": "absent.csv"}]})), problems)
    [message] = problems.found
    assert message.startswith("`test_datasets[0].path`: there is no `absent.csv`")


def test_reward_workers_can_format_a_cell_without_the_heavy_libraries():
    code = "import sys, rlcli.data.cells; print({'datasets', 'pyarrow', 'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_repeated_rows_are_dropped_only_when_asked(load):
    twice = [{"path": "data.jsonl"}] * 2
    assert len(load(*twice)) == 16
    assert len(load(*twice, {"path": "data.jsonl", "split": "train[:1]"}, dataset_exact_deduplication=True)) == 8


def test_a_changed_transform_is_not_served_from_a_cache(project, load, monkeypatch):
    project.write("shape.py", "import os\ndef make(cfg):\n    return lambda row: {'prompt': os.environ['WORD']}\n")
    for word in ("old", "new"):
        monkeypatch.setenv("WORD", word)
        assert load({"path": "data.jsonl", "type": "shape.make"})[0].prompt == word


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"path": "absent.jsonl"}, r"`datasets\[0\].path`: there is no `absent.jsonl` in"),
        ({"path": "data.jsonl", "prompt_field": "question"}, r"no column `question`, only \['prompt', 'answer'\]"),
        ({"path": "data.jsonl", "split": "train[:0]"}, "has no rows"),
        ({"path": "data.jsonl", "split": "train[a]"}, r"no split `train\[a\]`"),
        ({"path": "data.jsonl", "split": "train[2:50%]"}, "in either rows or percent"),
        ({"path": "data.jsonl", "split": "train[10%:5]"}, "in either rows or percent"),
        ({"path": "data.jsonl", "split": "train[:200%]"}, "has no split"),
        ({"path": "data.jsonl", "type": "a b"}, r"`datasets\[0\].type`: `a b` cannot name a transform"),
        ({"path": "gap.jsonl"}, "gap.jsonl:2: `prompt` is missing"),
        ({"path": "broken.jsonl"}, "broken.jsonl:2: not valid JSON"),
        ({"path": "data.jsonl", "type": "shape.make"}, r"(?s)failed on data.jsonl:4.*shape.py.*ZeroDivisionError"),
    ],
)
def test_bad_data_is_named(project, load, source, message):
    write_jsonl(project.folder / "gap.jsonl", [{"prompt": "a"}, {"prompt": None}])
    project.write("broken.jsonl", '{"prompt": "a"}\n{"prompt": \n')
    project.write("shape.py", "def make(cfg):\n    return lambda row: {'x': 1 / (int(row['answer']) - 3)}\n")
    with pytest.raises(UserError, match=message):
        load(source)


@pytest.mark.parametrize("limit", [{"sequence_len": 10}, {"context": 18}])
def test_long_prompts_are_dropped_and_counted_never_cut(load, limit, caplog):
    assert [length(task) for task in load(**limit)] == [6, 7, 8, 9, 10]
    assert "Dropped 3 of 8 prompts" in caplog.text
    assert "data.jsonl:6" in caplog.text


def test_a_length_limit_does_not_change_which_rows_are_held_out(load):
    _, held_out = load(val_set_size=4)
    assert load(val_set_size=4, sequence_len=11)[1] == [task for task in held_out if length(task) <= 11]


@pytest.mark.parametrize("size", [0.25, 2])
def test_held_out_rows_are_not_trained_on(load, size):
    training, evaluation = load(val_set_size=size)
    assert len(evaluation) == 2
    assert sorted(task.columns["answer"] for task in training + evaluation) == list("01234567")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"chat_template": "chatml"}, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ({"chat_template": "llama3"}, "<s><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"),
        ({"chat_template": "qwen_25"}, "<|im_start|>system\nYou are Qwen"),
        ({"chat_template": "tokenizer_default_fallback_chatml"}, "<s>[user]Hi"),
        ({"chat_template_jinja": "own.jinja", "trl.chat_template_kwargs": {"word": "Bye"}}, "Bye Hi"),
        ({"chat_template_jinja": "{{ eos_token }}", "special_tokens.eos_token": "<end>"}, "<end>"),
    ],
)
def test_chat_templates(project, keys, expected):
    project.write("own.jinja", "{{ word }} {{ messages[0].content }}")
    config = project.config(keys)
    assert (
        Renderer(load_tokenizer(tokenizer_spec(config)), config.trl.chat_template_kwargs)
        .text(CHAT)
        .startswith(expected)
    )


def test_an_unknown_template_gets_a_suggestion(project):
    with pytest.raises(UserError, match="Did you mean `chatml`"):
        load_tokenizer(tokenizer_spec(project.config({"chat_template": "chat_ml"})))


@pytest.mark.parametrize(("kept", "first"), [("1357", 1), ("0246", 2)])
def test_a_row_for_which_a_transform_returns_none_is_dropped_and_counted(project, load, caplog, kept, first):
    caplog.set_level("INFO", "rlcli")
    project.write("shape.py", f"def default(cfg): return lambda row: row if row['answer'] in {kept!r} else None")
    assert [task.columns["answer"] for task in load({"path": "data.jsonl", "type": "shape"})] == list(kept)
    assert f"dropped 4 rows by returning None. The first is data.jsonl:{first}." in caplog.text


@pytest.mark.parametrize("options", [{}, {"batched": True}])
def test_a_transform_may_edit_rows_in_place_and_return_nothing(project, load, caplog, options):
    function = "lambda row: row.update(prompt=row['answer']) if '7' in row['answer'] else None"
    project.write("shape.py", f"def default(cfg): return {function}, {options}")
    tasks = load({"path": "data.jsonl", "type": "shape"})
    assert (len(tasks), tasks[7].prompt, caplog.text) == (8, "7", "")


def test_a_transform_that_does_nothing_draws_a_warning(project, load, caplog):
    project.write("shape.py", "def default(cfg): return lambda row: None")
    assert len(load({"path": "data.jsonl", "type": "shape"})) == 8
    assert "returned None for every row and changed none" in caplog.text


@pytest.mark.parametrize("made", ["{'prompt': 'Mine'}", "row.update(prompt='Mine')"])
def test_a_transforms_prompt_is_never_passed_over_for_prompt_field(project, load, made):
    project.write("shape.py", f"def default(cfg): return lambda row: {made}")
    with pytest.raises(UserError, match=r"makes a `prompt` for data\.jsonl:1, but `prompt_field` says"):
        load({"path": "data.jsonl", "type": "shape", "prompt_field": "answer"})


def test_prompt_field_may_name_a_column_that_a_transform_makes(project, load):
    project.write("shape.py", "def default(cfg): return lambda row: row | {'question': 'Hi'}")
    assert load({"path": "data.jsonl", "type": "shape", "prompt_field": "question"})[0].prompt == CHAT
