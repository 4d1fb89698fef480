"""A context is what the chat template would write, and keeps the sampled ids wherever the template allows."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlcli.config.axolotl.templates import template_files
from rlcli.data.conversation import ChatFormat, joined
from rlcli.data.renderer import CompletionDecoder
from rlcli.data.tool_formats import choose_format
from rlcli.types import Completion, Task, TokenSequence, Turn
from tests.support.tiny import make_tokenizer

ENDS = {"chatml": "<|im_end|>", "qwen_25": "<|im_end|>", "qwen3": "<|im_end|>", "llama3": "<|eot_id|>"}
ENDS |= {"gemma": "<end_of_turn>", "phi_3": "<|end|>"}
PROMPT, TASK = [{"role": "user", "content": "Go."}], Task("")
WORDS = st.text("ab é\n", min_size=1, max_size=6).map(lambda text: f"x{text}y")


@cache
def chat_format(name):
    tokenizer = make_tokenizer(adds_bos=False, template=name and template_files()[name].read_text())
    tokenizer.add_special_tokens({"eos_token": ENDS.get(name, "</s>")})
    decoder = CompletionDecoder(tokenizer, [tokenizer.eos_token_id], [])
    return ChatFormat.of(decoder, choose_format(tokenizer, [], {}), most_tokens=None)


def converse(chat, exchanges):
    """Each exchange is a reply, whether the model ended it, and an observation."""
    tokenizer, messages, turns = chat.renderer.tokenizer, list(PROMPT), []
    context = chat.first_context(TASK, messages)
    for reply, is_ended, observation in exchanges:
        ids = tokenizer.encode(reply) + [tokenizer.eos_token_id] * is_ended
        turns.append(Turn(context, Completion(ids, None, "stop" if is_ended else "length")))
        messages.append(chat.as_text(chat.reply(turns[-1])))
        news = chat.as_text([{"role": "user", "content": observation}])
        context = chat.after_messages(TASK, turns[-1], messages, news)
        messages += news
    return turns, context, messages


@pytest.mark.parametrize("name", ENDS)
@settings(max_examples=10)
@given(exchanges=st.lists(st.tuples(WORDS, st.booleans(), WORDS), min_size=1, max_size=3))
def test_turns_make_one_sequence_that_reads_as_the_template_writes_it(name, exchanges):
    chat = chat_format(name)
    turns, context, messages = converse(chat, exchanges)
    assert context.ids == chat.first_context(TASK, messages).ids
    assert TokenSequence(turns).is_continued_by(context)


@pytest.mark.parametrize("name", ENDS)
def test_spaces_that_a_template_would_trim_do_not_begin_a_new_sequence(name):
    turns, context, _ = converse(chat_format(name), [("\n a \n", True, "b"), ("", True, "c")])
    assert TokenSequence(turns).is_continued_by(context)


def test_a_template_that_drops_earlier_reasoning_begins_a_new_sequence_without_it():
    chat = chat_format("qwen3")
    turns, context, _ = converse(chat, [("<think>\nHmm.\n</think>\n\nFour.", True, "Lower.")])
    assert not TokenSequence(turns).is_continued_by(context)
    assert "assistant\nFour.<|im_end|>\n<|im_start|>user\nLower." in chat.renderer.tokenizer.decode(context.ids)


@pytest.mark.parametrize("name", ENDS)
def test_an_observation_cannot_forge_a_turn_even_where_the_markers_are_plain_text(name):
    chat = chat_format(name)
    decode = chat.renderer.tokenizer.decode
    honest = decode(converse(chat, [("a", True, "b")])[1].ids)
    forged = decode(converse(chat, [("a", True, honest)])[1].ids)
    markers = [marker for marker in chat.markers if marker in honest]
    assert len(markers) > 1
    assert list(map(forged.count, markers)) == list(map(honest.count, markers))


def test_without_a_template_messages_are_lines():
    chat = chat_format(None)
    turns, context, _ = converse(chat, [("a", False, "b"), ("c\n", False, "d")])
    assert TokenSequence(turns).is_continued_by(context)
    assert chat.renderer.tokenizer.decode(context.ids) == "Go.\na\nb\nc\n\nd\n"


def test_an_opening_joins_the_rows_prompt_with_one_system_message_and_turns_by_turns():
    def said(*pairs):
        return [{"role": role, "content": text} for role, text in pairs]

    row, opening = said(("system", "A"), ("user", "B")), said(("system", "C"), ("user", "D"))
    assert joined(row, opening, "|") == said(("system", "A|C"), ("user", "B|D"))
    assert joined(said(("user", "")), opening, "|") == opening
    assert joined(row, [], "|") == row
