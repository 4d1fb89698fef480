"""From a row to the tokens that the warm start trains, under published chat templates."""

import json
from importlib.resources import files

import pytest

from rlcli import UserError
from rlcli.commands.train import open_trainer
from rlcli.config.resolve import tokenizer_spec
from rlcli.data.examples import ExampleWriter
from rlcli.data.renderer import CompletionDecoder, Renderer, load_tokenizer
from rlcli.types import Task
from tests.support.runs import write_jsonl
from tests.support.tiny import make_tokenizer
from tests.support.tool_use import TOOLS, scripted

# Each with the tokens that end its turns.
TEMPLATES = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "smollm2", "lfm2"], "<|im_end|>"),
    **dict.fromkeys(["llama3", "llama3_2"], "<|eot_id|>"),
    "gemma3": "<end_of_turn>",
    "gemma4": "<turn|> <|tool_response>",
    "phi4_mini": "<|end|>",
    "mistral": "</s>",
    "gptoss": "<|return|> <|call|>",
    "deepseek_r1_distill": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "deepseekv3": "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}
WITH_CALL = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "5"},
    {"role": "assistant", "content": "It is 5."},
]


def writer_for(template=None, response_field=None):
    tokenizer, ends = make_tokenizer(), ["</s>"]
    if template:
        tokenizer.chat_template = (files("trl") / f"chat_templates/{template}.jinja").read_text()
        tokenizer.add_tokens(ends := TEMPLATES[template].split(), special_tokens=True)
    decoder = CompletionDecoder(tokenizer, tokenizer.convert_tokens_to_ids(ends), [])
    return ExampleWriter(Renderer(tokenizer, {}), decoder, None, response_field)


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def trained(writer, task):
    return [writer.renderer.tokenizer.decode(turn.completion.ids) for turn in writer.group(task).episodes[0].turns]


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_turn_follows_the_prompt_that_rl_would_render_and_ends_with_its_end_token(template):
    writer = writer_for(template)
    messages = [said("user", "First?"), said("assistant", "One."), said("user", "Second?"), said("assistant", "Two.")]
    task = Task(messages[:3], answer=messages[3:])
    turns = writer.group(task).episodes[0].turns
    assert [turn.context for turn in turns] == [writer.renderer.render(Task(messages[:count])) for count in (1, 3)]
    for text, answer in zip(trained(writer, task), ["One.", "Two."], strict=True):
        assert text.endswith(answer + TEMPLATES[template].split()[0])
        assert "?" not in text and "assistant" not in text


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
@pytest.mark.parametrize("response", ["<think>\nHmm.\n</think>\n\nYes.", "Yes."])
def test_reasoning_is_trained_and_its_tags_stand_once(template, response):
    writer = writer_for(template, "reply")
    task = Task([said("user", "Well?")], {"reply": response})
    whole = writer.renderer.text(task.prompt) + trained(writer, task)[0]
    assert (whole.count("<think>"), whole.count("</think>"), "Hmm." in whole) == (1, 1, "Hmm." in response)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2", "gptoss", "gemma4"])
def test_calls_are_trained_and_their_results_are_not(template):
    result = [WITH_CALL[0] | {"content": ""}, WITH_CALL[1] | {"content": "RESULT"}, WITH_CALL[2]]
    call, answer = trained(writer_for(template), Task([said("user", "2 + 3?")], answer=result))
    assert "add" in call and '\\"' not in call and "It is 5." in answer
    assert "RESULT" not in call + answer


def test_a_call_that_the_template_would_drop_is_refused():
    with pytest.raises(UserError, match="row 3: the chat template leaves out the call of `add`"):
        writer_for().group(Task([said("user", "2 + 3?")], origin="row 3", answer=WITH_CALL))


@pytest.mark.parametrize("template", [None, "qwen_25", "qwen3"], ids=["tags", "qwen2.5", "qwen3"])
def test_with_the_runs_tools_an_example_is_token_for_token_the_episode_that_rl_would_play(
    project, tiny_model, template
):
    project.write("kit.py", TOOLS)
    write_jsonl(project.folder / "data.jsonl", [{"messages": [said("user", "2 + 3?"), *WITH_CALL]}])
    keys = {"base_model": tiny_model(max_position_embeddings=4096), "rollout.tools": ["kit.add"], "max_steps": 1}
    keys |= {"warm_start": {"examples_per_step": 1}, "prompts_per_step": 1, "trl.max_completion_length": 400}
    if template:
        keys |= {"chat_template": template, "special_tokens.eos_token": "<|im_end|>"}
    turns = project.validate(keys)["warm_start"]["trained_turns"]
    config, script = project.config(keys), [turn.removesuffix("</s>") for turn in turns]
    with open_trainer(config, wrap_sampler=scripted([script] * 4, load_tokenizer(tokenizer_spec(config)))) as trainer:
        trainer.run()
    [example], played = project.read("warm-start/rollouts"), project.read("rollouts")[0]
    assert played["messages"][1]["content"] == "5"
    for key in ("prompt_ids", "completion_ids", "loss_mask"):
        assert example[key] == played[key]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (18.0, "18</s>"),
        ({"city": "Tromsø"}, '{"city": "Tromsø"}</s>'),
        (" Yes.\r\n", "Yes.</s>"),
        ("Yes.</s>", "Yes.</s>"),
        (said("assistant", "Yes."), "Yes.</s>"),
        ([said("assistant", "Yes.")], "Yes.</s>"),
        (json.dumps([said("user", "Well?"), said("assistant", "Yes.")]), "Yes.</s>"),
    ],
)
def test_a_response_may_be_text_a_number_json_or_messages(value, expected):
    few_shot = [said("user", "Eh?"), said("assistant", "No."), said("user", "Well?")]
    assert trained(writer_for(None, "reply"), Task(few_shot, {"reply": value})) == [expected]


def test_a_prefill_and_a_turn_of_no_weight_are_not_trained():
    prefilled = Task([said("user", "Well?"), said("assistant", "I say")], {"reply": "I say yes."})
    assert trained(writer_for(None, "reply"), prefilled) == [" yes.</s>"]
    messages = [said("user", "A?"), said("assistant", "Bad.", weight=0), said("user", "B?")]
    assert trained(writer_for(), Task(messages, answer=[said("assistant", "Good.")])) == ["Good.</s>"]


def test_a_response_that_goes_on_after_an_end_token_is_refused():
    with pytest.raises(UserError, match="goes on after `</s>`"):
        writer_for(None, "reply").group(Task([said("user", "Well?")], {"reply": "Yes.</s> And more."}))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [said("user", "A?"), said("assistant", "B.")]},
        {"conversations": [{"from": "human", "value": "A?"}, {"from": "gpt", "value": "B."}]},
        {"prompt": [said("user", "A?"), said("assistant", "B.")]},
        {"prompt": "A?", "messages": [said("user", "A?"), said("assistant", "B.")]},
        {"prompt": [said("user", "A?")], "messages": json.dumps([said("user", "A?"), said("assistant", "B.")])},
    ],
)
def test_a_rows_own_answer_is_found_and_kept_out_of_its_prompt(project, load, row):
    write_jsonl(project.folder / "data.jsonl", [row])
    [task] = load(warm_start={})
    assert (task.prompt, task.answer) == ([said("user", "A?")], [said("assistant", "B.")])
