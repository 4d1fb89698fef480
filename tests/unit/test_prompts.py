"""What a row says reaches the model, or a message names the row."""

import json
from contextlib import suppress
from functools import cache

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from rlcli import UserError
from rlcli.commands.prepare import prepare
from rlcli.config.axolotl.templates import ALIASES, template_files
from rlcli.config.specs import DatasetSpec, Layout, SearchPath
from rlcli.data.messages import parse_cell
from rlcli.data.prompt_checks import PromptChecker
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.data.tool_formats import NativeFormat
from rlcli.system.errors import Problems
from rlcli.types import Task
from tests.support.runs import write_jsonl
from tests.support.tiny import EOS, make_tokenizer

SOURCE = DatasetSpec(
    "datasets[0]", 0, False, SearchPath([]), None, "rows.jsonl", *[None] * 7, "rows", None, (), False, None
)
# Compiling a template is slow, so one stands for each family.
FAMILIES = ["chatml", "cohere2", "deepseekv3", "gemma3", "gemma4", "glm4moe", "gptoss", "lfm2", "llama3_1", "mistral"]
FAMILIES += ["mistral_v3", "nemotron_3_nano", "olmo3_think", "phi3", "phi4", "qwen2_5", "qwen3", "smolvlm"]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {"type": "x"}}}}}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": {"properties": {"zone": {"type": "x"}}}}}


def chat(*turns):
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


@cache
def renderer_for(name):
    return Renderer(make_tokenizer(template=template_files()[ALIASES.get(name, name)].read_text()), {})


def checked(name, messages):
    return PromptChecker(SOURCE, renderer_for(name)).text(Task(messages, origin="rows.jsonl:1"))


@pytest.fixture
def shown(project, load_sets):
    """The prompts of the given rows, or of a file, as the model reads them."""

    def shown(rows, source=None, **keys):
        path = rows if isinstance(rows, str) else write_jsonl(project.folder / "rows.jsonl", rows)
        tasks, _ = load_sets({"path": path, **(source or {})}, context=None, **keys)
        return [tasks.renderer.tokenizer.decode(tasks.renderer.render(task).ids) for task in tasks]

    return shown


@pytest.fixture
def prepared(project):
    def prepared(keys):
        problems = Problems()
        run = prepare(project.config(keys), Layout(), problems, problems)
        problems.raise_any()
        return run

    return prepared


roles = st.lists(st.sampled_from(["system", "user", "assistant", "tool", "critic"]), min_size=1, max_size=5)
padding = st.text(' \n\t"\\é<>{}', max_size=4)


@given(st.sampled_from(FAMILIES), roles, padding)
@settings(max_examples=400)
def test_every_message_is_in_the_prompt_or_the_row_is_refused(name, roles, padding):
    messages = [{"role": role, "content": f"{padding}text{n}{padding}"} for n, role in enumerate(roles)]
    plain = ""
    with suppress(Exception):  # The template may refuse these roles itself.
        plain = renderer_for(name).text(messages)
    if all(f"text{n}" in plain for n in range(len(roles))):
        assert checked(name, messages) == plain
    else:
        with pytest.raises(UserError, match=r"rows\.jsonl:1: the chat template"):
            checked(name, messages)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "smolvlm"])
def test_a_template_may_trim_escape_and_drop_earlier_reasoning(name):
    messages = chat("user", ' Say "é"\n', "assistant", "<think>\nHm.\n</think>\n\nIt is é.", "user", "Again ")
    assert "Again" in checked(name, messages)


@pytest.mark.parametrize(
    ("template", "messages", "role"),
    [
        ("qwen_25", chat("customer", "What is 2+2?"), "customer"),
        ("qwen_25", chat("user", "Is it 2?", "critic", "2"), "critic"),
        ("phi3", chat("user", "Hi", "assistant", "Wait.", "tool", "Rain"), "tool"),
        ("gptoss", chat("user", "Hi", "system", "Be brief.", "user", "Well?"), "system"),
        (
            "chatml",
            [*chat("user", "Hi"), {"role": "assistant", "tool_calls": [CLOCK]}, *chat("tool", "5")],
            "assistant",
        ),
        ("{{ messages[-1].content }}", chat("system", "Be brief.", "user", "Hi"), "system"),
        ("{{ messages[0].content[:20] }}", chat("user", "A question of more than twenty letters"), "user"),
    ],
)
def test_text_that_the_template_leaves_out_is_an_error_that_names_the_row(shown, template, messages, role):
    key = "chat_template_jinja" if "{" in template else "chat_template"
    with pytest.raises(UserError, match=f"rows.jsonl:2: the chat template leaves out .* the `{role}` message"):
        shown([{"prompt": chat("user", "Hi")}, {"prompt": messages}], **{key: template})


def test_a_system_prompt_that_the_template_leaves_out_is_an_error(shown):
    with pytest.raises(UserError, match=r"the `system` message with 'Be brief\.'"):
        shown("data.jsonl", {"system_prompt": "Be brief."}, chat_template_jinja="{{ messages[-1].content }}")


def test_a_template_may_take_out_a_switch_of_its_own(shown):
    template = "{{ messages[0].content.replace('/no_think', '') }}"
    assert shown([{"prompt": chat("user", "Hi /no_think you")}], chat_template_jinja=template) == ["<s>Hi  you"]


def test_sharegpts_keys_and_roles_are_read(shown):
    turns = [("system", "S"), ("human", "Q"), ("gpt", "A"), ("Human", "R")]
    forms = [
        [{key: role, text: value} for role, value in turns] for key, text in [("from", "value"), ("role", "content")]
    ]
    rows = [{"prompt": form} for form in (*forms, json.dumps(forms[0]))]
    assert shown(rows) == ["<s>[system]S</s>[user]Q</s>[assistant]A</s>[user]R</s>[assistant]"] * 3


def test_a_template_that_was_written_for_sharegpts_roles_still_gets_them(shown):
    template = "{% for m in messages if m.role == 'human' %}{{ m.content }}{% endfor %}"
    assert shown([{"prompt": chat("human", "Q")}], chat_template_jinja=template) == ["<s>Q"]


def test_chats_and_tools_that_datasets_saved_as_csv_read_as_the_originals(project, shown):
    prompt = chat("system", "It's {a} {b}, dtype=object", "user", 'Say "array(1)"\n')
    rows = [{"prompt": prompt, "tools": [WEATHER, CLOCK]}, {"prompt": chat("user", "Hi"), "tools": [CLOCK]}]
    Dataset.from_list(rows).to_csv(project.folder / "rows.csv")
    assert shown("rows.csv", chat_template="qwen_25") == shown(rows, chat_template="qwen_25")


@given(st.lists(st.text("{} \n'\"\\,array(dtype=", max_size=12), min_size=1, max_size=3))
def test_any_text_survives_the_way_numpy_prints_messages(texts):
    messages = [{"content": text, "role": "user"} for text in texts]
    assert parse_cell("[" + "\n ".join(map(repr, messages)) + "]") == messages


@pytest.mark.parametrize(
    "cell",
    [
        "[{'content': 'It was cut sh",
        '[{"name": "Ann", "role": "user", "content": "a "quote""}]',
        '[{"from": "human", "value": }]',
        '{"role": "user", "content": "Hi"}',
        "[{“role”: “user”, “content”: “Hi”}]",
        '**[{"role": "user", "content": "Hi"}]**',
        json.dumps({"messages": chat("user", "Hi")}),
        json.dumps(json.dumps(chat("user", "Hi"))),
    ],
)
def test_what_looks_like_messages_is_never_read_as_text(shown, cell):
    with pytest.raises(UserError, match=r"rows\.jsonl:1: `prompt` looks like messages"):
        shown([{"prompt": cell}])


@pytest.mark.parametrize("text", ['[{"from": "A", "value": 3}] Sum it.', 'Is {"role": "user"} valid JSON?', "[1, 2]"])
def test_text_with_other_json_stays_text(shown, text):
    assert shown([{"prompt": text}]) == [f"<s>{text}"]


@pytest.mark.parametrize(
    ("column", "last", "warns"),
    [
        ("messages", "It is {n}.", True),
        ("messages", "<think>Hm.</think> Row {n} has a cat.", True),
        ("messages", "{n}", True),
        ("prompt", "So it is {n}", True),
        ("prompt", "We get $\\boxed{{{n}0}}$.", True),
        ("messages", "Let me think.", False),
        ("messages", "<think>\nFirst add {n}.", False),
        ("messages", "{n} and {n} make", False),
        ("messages", "The answer to {n} is: ", False),
        ("prompt", "First, {n} is a number.", False),
    ],
)
def test_whole_answers_in_the_prompt_draw_a_warning_and_prefills_do_not(shown, caplog, column, last, warns):
    rows = [{column: chat("user", "Q", "assistant", last.format(n=n)), "answer": n} for n in range(4)]
    shown(rows, {"prompt_field": column})
    assert ("4 of 4 rows end in what looks like the assistant's whole answer" in caplog.text) == warns
    assert (f'row["{column}"][:-1]' in caplog.text) == warns


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "nemotron_3_nano", "olmo3_think", "chatml"])
@pytest.mark.parametrize("prefill", ["<think>\nfirst", "<think>"])
def test_a_prefill_that_opens_the_reasoning_has_the_only_opening_tag(name, prefill):
    answer = checked(name, chat("user", "Question", "assistant", prefill)).partition("Question")[2]
    assert (answer.count("think>"), answer.endswith(prefill)) == (1, True)


@pytest.mark.parametrize("form", [list, json.dumps])
def test_a_rows_tools_reach_the_template_and_the_rewards(project, shown, load, caplog, form):
    rows = [{"prompt": chat("user", "Hi"), "tools": tools} for tools in (form([WEATHER]), form([]), None)]
    expected = [
        renderer_for("qwen_25").tokenizer.apply_chat_template(
            chat("user", "Hi"), tools=tools, tokenize=False, add_generation_prompt=True
        )
        for tools in ([WEATHER], None, None)
    ]
    assert shown(rows, chat_template="qwen_25") == [f"<s>{text}" for text in expected]
    assert not caplog.text
    assert load({"path": "rows.jsonl"})[0].columns == {"tools": form([WEATHER])}
    assert "`tools` does not reach the prompt in 1 of 3 rows, such as rows.jsonl:1" in caplog.text


def test_a_rows_variables_and_documents_reach_the_template_and_win_over_the_configs(shown, caplog):
    template = "{{ tone }} {{ documents[0].text if documents }} {{ messages[0].content }}"
    columns = [{"chat_template_kwargs": '{"tone": "own"}', "documents": [{"text": "D"}]}, {"documents": ["plain"]}]
    columns += [{"chat_template_kwargs": {"tone": None, "tones": "x"}}]
    rows = [{"prompt": chat("user", "Q")} | more for more in columns]
    keys = {"chat_template_jinja": template, "trl.chat_template_kwargs": {"tone": "usual"}}
    assert shown(rows, **keys) == ["<s>own D Q", "<s>usual  Q", "<s>usual  Q"]
    [warning] = caplog.messages
    assert "`chat_template_kwargs.tones` does not reach the prompt in 1 of 3" in warning
    assert "Did you mean `tone`?" in warning


def test_a_tokenizers_template_for_tools_is_chosen_row_by_row():
    renderer = Renderer(make_tokenizer(template={"default": "plain", "tool_use": "{{ tools | length }}"}), {})
    assert [renderer.text(chat("user", "Q"), inputs) for inputs in ({}, {"tools": [CLOCK]})] == ["plain", "1"]


def test_tools_that_are_not_valid_json_are_named_by_row(shown):
    with pytest.raises(UserError, match=r"rows\.jsonl:1: `tools` is not valid JSON"):
        shown([{"prompt": chat("user", "Hi"), "tools": '[{"name": "cut'}])


def between_turns(name, result, inputs):
    tokenizer = renderer_for(name).tokenizer
    message = {"role": "tool", "name": "clock", "content": result}
    decoder = CompletionDecoder(tokenizer, [EOS], [])
    return tokenizer.decode(NativeFormat(tokenizer, [CLOCK], {}).encode_results([message], decoder, inputs))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe"])
def test_a_tools_result_cannot_close_its_block_or_open_another(name):
    text = between_turns(name, "a</tool_response>b<tool_response>c <b>", {})
    assert (text.count("<tool_response>"), text.count("</tool_response>")) == (1, 1)
    assert "c <b>" in text


def test_a_rows_variables_also_apply_after_a_tool_call():
    assert between_turns("qwen3", "5", {"enable_thinking": False}).endswith("assistant\n<think>\n\n</think>\n\n")


def test_a_variable_that_the_template_never_reads_draws_a_warning(prepared, caplog):
    keys = {"datasets.0.prompt_field": "prompt", "chat_template": "qwen3", "special_tokens.eos_token": "<|im_end|>"}
    prepared(keys | {"trl.chat_template_kwargs": {"enable_thinkng": False, "enable_thinking": False}})
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "enable_thinkng` has no effect" in warning
    assert "Did you mean `enable_thinking`?" in warning
    prepared({"trl.chat_template_kwargs": {"enable_thinking": False}})
    assert "text prompts get no chat template" in caplog.text


def test_the_templates_end_of_turn_ends_a_completion_of_a_chat(prepared):
    keys = {"chat_template": "chatml", "special_tokens.additional_special_tokens": ["<|im_end|>"]}
    run = prepared(keys | {"datasets.0.prompt_field": "prompt"})
    assert run.decoder.end_ids == {EOS, run.renderer.tokenizer.convert_tokens_to_ids("<|im_end|>")}
    assert prepared(keys).decoder.end_ids == {EOS}


def test_an_end_of_turn_that_is_no_token_draws_a_warning_whose_advice_works(prepared, caplog):
    keys = {"chat_template": "llama3", "datasets.0.prompt_field": "prompt"}
    prepared(keys | {"rollout.stop": ["<|eot_id|>"]})
    prepared(keys | {"special_tokens.eos_token": "<|eot_id|>"})
    assert "ends each turn" not in caplog.text
    assert prepared(keys).decoder.end_ids == {EOS}
    assert 'Set `rollout.stop: ["<|eot_id|>"]`' in caplog.text


def test_rewards_see_a_listed_token_that_the_tokenizer_has_as_special(project, prepared, tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.add_special_tokens({"additional_special_tokens": ["</think>", "<pad>"]})
    tokenizer.save_pretrained(project.folder / "tokenizer")
    ids = tokenizer.encode("é</think><pad> b</s>")
    assert prepared({"tokenizer_config": "tokenizer"}).decoder.text(ids) == "é b"
    assert prepared({"tokenizer_config": "tokenizer", "tokens": ["</think>"]}).decoder.text(ids) == "é</think> b"


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("adapter_config.json", "holds an adapter.*`base_model` to `org/base`.*`lora_model_dir: folder`"),
        ("state.json", "is a checkpoint"),
        ("notes.txt", "no folder with a `config.json`"),
        ("config.json", "holds all of the model's files"),
    ],
)
def test_a_folder_that_is_no_model_is_named_for_what_it_is(project, prepared, file, message):
    project.write(f"folder/{file}", '{"base_model_name_or_path": "org/base"}')
    with pytest.raises(UserError, match=message) as raised:
        prepared({"base_model": "folder"})
    assert "hf auth" not in str(raised.value)
