"""Reading replies of vLLM's shape, which are cut down before they are parsed."""

import json
import math
import pickle
from types import SimpleNamespace

import pytest

from rlcli.config.specs import SamplingSpec
from rlcli.data.renderer import CompletionDecoder
from rlcli.sampling.protocol import Request
from rlcli.sampling.vllm.completions import CompletionFormat
from rlcli.storage.stored_groups import group_record, restore_group
from rlcli.types import Episode, Group, ModelInput, Task, Turn
from tests.support.tiny import EOS, make_tokenizer

REQUEST = Request(ModelInput([2, 3]), seed=0)
CUT, HALF, QUARTER = -9999.0, math.log(0.5), math.log(0.25)
# The sampled token comes first. The third list lacks a quarter of the probability.
PLACES = [
    {5: 0.0, 6: CUT, 7: CUT},
    {9: QUARTER, 8: HALF, 40: QUARTER, 6: CUT},
    {10: HALF, 11: QUARTER},
    {EOS: HALF, 12: HALF},
]
LOOKS_LIKE_A_REPLY = ',"tokens":["a", ,"top_logprobs":[{"token_id:1":-9999.0,"token_id:2 \\'


def format_for(top_p=1, repetition_penalty=1, likeliest=0):
    spec = SamplingSpec(8, 0.7, top_p, 0, 0, repetition_penalty, likeliest)
    facts = SimpleNamespace(logprobs_mode="processed_logprobs", max_logprobs=64)
    decoder = CompletionDecoder(make_tokenizer(), [EOS], [])
    return CompletionFormat(spec, decoder, facts, SimpleNamespace(corrects=True, banned_ids=()))


def read(format, separators=(",", ":")):
    ids = [next(iter(place)) for place in PLACES]
    logprobs = {
        "text_offset": [0, 10, 20, 31],
        "token_logprobs": [place[token] for place, token in zip(PLACES, ids, strict=True)],
        "tokens": [f"token_id:{token}" for token in ids],
        "top_logprobs": [{f"token_id:{token}": value for token, value in place.items()} for place in PLACES],
    }
    choice = {"index": 0, "text": LOOKS_LIKE_A_REPLY, "finish_reason": "stop", "token_ids": ids}
    choice["logprobs"] = None if format.settings(REQUEST)["logprobs"] is None else logprobs
    body = json.dumps({"choices": [choice | {"prompt_token_ids": REQUEST.prompt.ids}]}, separators=separators)
    [completion] = format.read(REQUEST, format.parse(body.encode()), version=3)
    return completion


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_reply_is_read_exactly_whatever_its_spacing_and_whatever_the_model_wrote(separators):
    plain, cut = read(format_for(), separators), read(format_for(top_p=0.9), separators)
    assert plain.ids == cut.ids == [5, 9, 10, EOS]
    assert list(plain.logprobs) == [0, QUARTER, HALF, HALF]
    assert list(cut.candidates) == [[5], [9, 8, 40], [], [EOS, 12]]
    assert list(cut.logprobs) == pytest.approx([0, QUARTER, math.nan, HALF], rel=0, abs=0, nan_ok=True)
    assert read(format_for(likeliest=2), separators).likeliest[1] == [(8, HALF), (9, QUARTER)]


def test_log_probs_that_cannot_be_used_are_not_asked_for():
    format = format_for(repetition_penalty=1.1)
    assert format.settings(REQUEST)["logprobs"] is None
    assert read(format).logprobs is None


def test_candidates_reach_a_checkpoint_and_another_process_and_can_be_cut_at_a_stop_string():
    completion, expected = read(format_for(top_p=0.9)), [[5], [9, 8, 40], [], [EOS, 12]]
    group = Group(Task("Hi"), [Episode([Turn(REQUEST.prompt, completion)], "stop")])
    restored = restore_group(group, json.loads(json.dumps(group_record(group)))).episodes[0].turns[0].completion
    assert (restored.candidates, restored.logprobs[:2]) == (expected, [0, QUARTER])
    assert list(pickle.loads(pickle.dumps(completion.candidates))) == expected
    assert completion.candidates[:2] == expected[:2]
