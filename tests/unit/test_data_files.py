"""Data files as people save them."""

import csv
import gzip
import io
import json
import lzma
import threading
from contextlib import suppress
from datetime import date
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, Features, Json, Value
from hypothesis import given
from hypothesis import strategies as st

from rlcli import UserError
from rlcli.data.files import read_file
from tests.support.runs import write_jsonl

ROWS = [{"question": "Ann, or Zoë?", "answer": "007"}, {"question": "Second\nline", "answer": "NA"}]
CSV = 'question,answer\n"Ann, or Zoë?",007\n"Second\nline",NA\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "Hi"}]
GOOD = '{"prompt": "a"}\n'


@pytest.fixture
def read(project, load):
    def read(name, content, **keys):
        (project.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load({"path": name, **keys})

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", JSONL),
        ("rows [v2].JSONL", JSONL.strip()),
        ("rows.jsonl", "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n")),
        ("rows.jsonl", JSONL.encode("utf-16")),
        ("rows.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),  # Workers must collect the same id.
        ("rows.jsonl.xz", lzma.compress(JSONL.encode())),
        ("ROWS.CSV.GZ", gzip.compress(CSV.encode(), mtime=0)),
        ("rows.json", json.dumps(ROWS, indent=2)),
        ("rows.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("rows.csv", CSV),
        ("rows.csv", CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("rows.csv", "\ufeff" + CSV.replace("question,", "question;").replace('",', '";')),
        ("rows.csv", "sep=,\n" + CSV.replace(",answer", " , answer ").replace(",007", ", 007 ")),
        ("rows.csv", ',question,answer,\n0,"Ann, or Zoë?",007,\n1,"Second\nline",NA,\n'),
        ("rows.tsv", CSV.replace("question,", "question\t").replace('",', '"\t').encode("utf-16")),
    ],
    ids=lambda value: ascii(value)[:25],
)
def test_files_read_as_typed(read, name, content):
    assert [prompt.columns for prompt in read(name, content, prompt_field="question")] == ROWS


def test_json_values_keep_their_types_and_a_late_column_reaches_every_row(project, load):
    answers = ["2024-01-02", 5, "5", 1.0, 10**30, {"a": [1, "b"]}, True]
    rows = [{"prompt": "a", "answer": answer} for answer in answers]
    prompts = load({"path": write_jsonl(project.folder / "rows.jsonl", [*rows, {"prompt": "b", "late": 1}])})
    assert repr([prompt.columns["answer"] for prompt in prompts]) == repr([*answers, None])
    assert prompts[0].columns["late"] is None


@pytest.mark.parametrize("written", [json.dumps(CHAT), repr(CHAT), repr(CHAT).replace("user", " User")])
def test_messages_in_a_cell_are_messages(read, written):
    assert read("rows.tsv", f"Prompt\tanswer\n{written}\t1\n")[0].prompt == CHAT


@pytest.mark.parametrize(("delimiter", "name"), [(";", "price, net"), ("\t", "price, net"), (",", "price; net")])
def test_a_columns_name_may_hold_another_delimiter(read, delimiter, name):
    text = f"prompt|n|{name}\na|1|2\n".replace("|", delimiter)
    assert read("rows.csv", text)[0].columns == {"n": "1", name: "2"}


def test_a_tsv_file_need_not_escape_its_quotes(read):
    assert read("rows.tsv", 'prompt\tn\n"Hi," she said\t1\n')[0].prompt == '"Hi," she said'
    assert read("rows.tsv", "prompt\nAdd 2, then 3,\n")[0].prompt == "Add 2, then 3,"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            GOOD + "\n{'prompt': 1}\n" + GOOD + '{"prompt": "open}\n',
            r"(?s):3: not valid JSON.*:5: not valid",
        ),
        ("a.jsonl", GOOD + '"text"\n', r"a.jsonl:2: 'text' is no row"),
        ("a.jsonl", GOOD + '{"prompt": "a", "prompt": "b"}', "a.jsonl:2: `prompt` has two different values"),
        ("a.jsonl", GOOD + '{"prompt": "\\ud83d"}', "a.jsonl:2: .* half of a character"),
        ("a.jsonl", GOOD + '{"prompt": ' + "[" * 100_000, "a.jsonl:2: nested too deeply"),
        ("a.jsonl", GOOD + '{"prompt": " "}\n' * 9, r"(?s)a.jsonl:2: .*a.jsonl:6: .*Later rows were not checked.$"),
        ("a.jsonl", GOOD + '{"prompt": "' + "a" * 2**24 + '"}', "a.jsonl:2: a row may have at most 16 MiB"),
        ("a.jsonl", GOOD + '{"prompt": "a", "image": "cat.png"}', "a.jsonl:2: cannot read the image `cat.png`"),
        ("a.jsonl", json.dumps({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}), ":1 has a part of"),
        ("a.json", '[\n{"prompt": "a"},\n', "a.json:3: the file ends before its array does"),
        ("a.json", '[\n{"prompt": "a"},\n\n{"prompt": 5}\n]', "a.json:4: `prompt` is 5"),
        ("a.json", '[\n{"prompt": "' + "a" * 2**24 + '"}]', "a.json:2: a row may have at most 16 MiB"),
        ("a.jsonl", GOOD + '{"prompt":\n"b"}', "a.jsonl:2: not valid JSON .* on one line"),
        ("a.csv", 'prompt\n"open\n' + ("a" * 1023 + "\n") * 2**15, "a.csv:2: a row may have at most 16 MiB"),
        ("a.jsonl", "", "has no rows"),
        ("a.csv", "prompt\na\ncaf\xe9\n".encode("cp1252"), "a.csv:3: this is not UTF-8"),
        ("a.csv", 'prompt,n\n"a\nb",1\nc, d,2\n', "a.csv:4: this row has 3 cells"),
        ("a.csv", 'prompt,n\na,1\n"b,2\nc,3\n', "a.csv:3: a quote is left open"),
        ("a.csv", "prompt,n,n\na,1,2\n", "a.csv:1: two columns are named `n`"),
        ("a.csv", "prompt,n\na,1\nN,Prompt\n2,b\n", "a.csv:3: this is the header .* in another order"),
        ("a.xlsx", "PK", "Save it as one of those"),
        ("a.parquet", "text", "cannot read `a.parquet`"),
    ],
    ids=lambda value: ascii(value)[:25],
)
def test_a_bad_row_is_named_by_file_and_line(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.mark.parametrize("name", ["rows.parquet", "file.arrow", "stream.arrow"])
def test_arrow_files_keep_their_types(project, load, name):
    rows = [{"prompt": CHAT, "day": date(2024, 1, 2), "tests": [1, 2]}, {"prompt": CHAT, "day": None, "tests": []}]
    table = pa.Table.from_pylist(rows)
    writers = {"rows.parquet": pq.ParquetWriter, "file.arrow": pa.ipc.new_file, "stream.arrow": pa.ipc.new_stream}
    with writers[name](str(project.folder / name), table.schema) as writer:
        writer.write_table(table)
    tasks = load({"path": name})
    assert [{"prompt": task.prompt} | task.columns for task in tasks] == rows
    assert tasks[1].origin == f"{name} row 2"


def test_a_column_that_datasets_stores_as_json_is_decoded(project, load):
    features = Features({"prompt": Value("string"), "answer": Json()})
    dataset = Dataset.from_dict({"prompt": ["a", "b"], "answer": [{"x": 1}, [2]]}, features)
    dataset.to_parquet(project.folder / "rows.parquet")
    dataset.save_to_disk(project.folder / "saved")
    tasks = load({"path": "rows.parquet"}, {"path": "saved"})
    assert [task.columns["answer"] for task in tasks] == [{"x": 1}, [2]] * 2


def test_files_in_a_folder_in_data_files_or_at_a_url_are_read_the_same_way(project, load, monkeypatch):
    project.write("folder/train.csv", CSV)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=project.folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/folder/train.csv"
        for source in ({"path": "folder"}, {"path": "csv", "data_files": "folder/*.csv"}, {"path": url}):
            prompts = load(source | {"prompt_field": "question"})
            assert [prompt.columns for prompt in prompts] == ROWS
            assert prompts[1].origin.endswith("folder/train.csv:3")
        server.shutdown()


def records_of(text, name):
    return list(read_file(io.BytesIO(text.encode()), Path(name), "a", None))


cells = st.text('ab ,;"\t\né0', max_size=5)


@given(st.lists(st.tuples(cells, cells), max_size=4), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]))
def test_what_a_csv_writer_quotes_reads_back_the_same(rows, delimiter, line_end):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=csv.QUOTE_ALL)
    writer.writerows([("id", "x", "y"), *(("n", *row) for row in rows)])
    assert [(record.row["x"], record.row["y"]) for record in records_of(text.getvalue(), "a.csv")] == rows


values = st.recursive(st.none() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=3)


@given(st.lists(st.dictionaries(cells, values, max_size=2), max_size=4), st.sampled_from([None, 1]))
def test_json_reads_back_the_same_as_lines_or_as_an_array(rows, indent):
    assert [record.row for record in records_of(json.dumps(rows, indent=indent), "a.json")] == rows
    lines = records_of("\n".join(map(json.dumps, rows)), "a.json")
    assert lines == [(f"a:{number}", row) for number, row in enumerate(rows, 1)]


@given(st.text('[]{}":,;\t\n\\a1 \x00', max_size=20), st.sampled_from(["a.json", "a.csv"]))
def test_any_text_is_read_or_explained(text, name):
    with suppress(UserError):
        assert all(isinstance(record.row, dict) for record in records_of(text, name))


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("a.csv", "prompt,note,n\na,,40\nb,,2\nTotal,,42\n", "a:4: this looks like a spreadsheet's total"),
        ("a.csv", "prompt,n\na,40\nSum:,40\n", "a:3: this looks like a spreadsheet's total"),
        ("a.csv", "id,prompt,n\n1,a,4\n,Subtotal,4\n2,b,1\n", "a:3: this looks like a spreadsheet's total"),
        ("a.csv", "prompt,answer\na,1\nprompt,solution\nb,2\n", "a:3: this looks like another header"),
        ("a.tsv", 'prompt\tn\n"Open\t1\nb\t2\nIt is 5"\t3\n', "a:2: a quote opens here and closes on a later line"),
        ("a.csv", 'prompt,n\n"Open,1\nIt is 5",3\n', "a:2: a quote opens here and closes on a later line"),
    ],
)
def test_a_row_that_is_probably_none_draws_a_warning_with_its_line(caplog, name, text, warning):
    records_of(text, name)
    [message] = caplog.messages
    assert message.startswith(warning)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "kind,prompt\nsum,Add 1 and 2\n"),
        ("a.csv", "kind,a,b\nsum,1,2\nproduct,1,2\nsum,3,4\n"),
        ("a.csv", 'prompt,n\n"Hello, you\nand you",1\n'),
        ("a.csv", "A,B,answer\nA,B,A\n"),
        ("a.tsv", 'prompt\tn\n"def f():\n\treturn"\t1\n'),
    ],
)
def test_ordinary_rows_draw_no_warning(caplog, name, text):
    assert records_of(text, name)
    assert not caplog.messages


def test_the_header_of_a_joined_file_is_no_row_whatever_its_case():
    assert [record.row["n"] for record in records_of("prompt,n\na,1\nPrompt, N\nb,2\n", "a.csv")] == ["1", "2"]
