"""The user's own agents, on real clients, through the real endpoint."""

import json

import pytest

from rlcli.config.resolve import tokenizer_spec
from rlcli.data.renderer import load_tokenizer
from tests.support.episodes import SEVERAL_TURNS, assert_update_is_a_plain_one, play, player, text_of
from tests.support.runs import write_jsonl
from tests.support.tiny import make_tokenizer
from tests.support.tool_use import call

ADD = call("add", '{"a":2,   "b": 3}')  # No template would write it so.


def test_an_agent_that_rewrites_its_history_gives_several_sequences_with_one_advantage(project):
    project.train(SEVERAL_TURNS | {"rollout.agent": player("forgetful_agent"), "trl.loss_type": "grpo"})
    rows, [metrics], tokenizer = project.read("rollouts"), project.read("metrics"), make_tokenizer()
    assert_update_is_a_plain_one(project, by_episode=True)
    for row in rows:
        assert [turn["sequence"] for turn in row["turns"]] == [0, 0, 1, 1]
        assert text_of(row["sequences"][1]).startswith("<s>[user]So far ")
        assert row["rewards"] == {"agent": sum(map(str.isalpha, row["completion"]))}

    # It asked for temperature 0, and yet its replies differ, with the log-probs of the run's temperature.
    assert len({row["completion"] for row in rows}) == len(rows)
    assert metrics["sampler/logprob_gap"] < 1e-5
    # A random model writes bytes that are no text, so these ids cannot have come from its replies.
    assert any(tokenizer.encode(tokenizer.decode(row["completion_ids"]))[1:] != row["completion_ids"] for row in rows)


@pytest.mark.parametrize("template", [None, "qwen_25"], ids=["in tags", "in its own format"])
def test_an_agent_on_a_framework_calls_tools_through_either_api_whole_or_streamed(project, tiny_model, template):
    ways = ["chat", "chat stream", "responses", "responses stream"]
    write_jsonl(project.folder / "data.jsonl", [{"prompt": "2 + 3?", "answer": way} for way in ways])
    keys = {"base_model": tiny_model(max_position_embeddings=4096), "trl.max_completion_length": 300}
    keys |= {"rollout.agent": player("framework_agent"), "prompts_per_step": 4, "rollout.max_concurrent_episodes": 2}
    end = ""
    if template:
        keys, end = keys | {"chat_template": template, "special_tokens.eos_token": "<|im_end|>"}, "<|im_end|>"
    tokenizer = load_tokenizer(tokenizer_spec(project.config(keys)))
    rows = play(project, keys, [[f"So.\n{ADD}{end}", f"It is 5.{end}"], [call("add", "{oops") + end]], tokenizer)

    assert [(row.get("error"), row["rewards"]) for row in rows] == [(None, {"right": 1}), (None, {"right": 0})] * 4
    for row in rows[::2]:
        assert "sequences" not in row
        assert "Add two numbers." in text_of(row, tokenizer) and f"So.\n{ADD}" in text_of(row, tokenizer)
        assert [(message["role"], message["content"]) for message in row["messages"][1:]] == [
            ("tool", "5"),
            ("assistant", "It is 5."),
        ]
    assert len({text_of(row, tokenizer) for row in rows[::2]}) == 1


def test_an_agent_that_fails_costs_its_episode_and_the_endpoint_keeps_its_limits(project, capsys):
    keys = {"rollout.agent": player("obedient_agent", folder=str(project.folder)), "rollout.turn_timeout": 8}
    keys |= {"rollout.max_turns": 3, "trl.max_completion_length": 100}
    scripts = [["raise"], ["hang"], ["die"], ["loop"] * 9, ["probe"], ["ok|and more"], ["client"] * 9, ["buggy"] * 9]
    raised, hung, died, looped, probed, stopped, client, buggy = play(project, keys, scripts)
    assert "ValueError: bad luck with <hidden>" in raised["error"]
    assert (hung["stop_reason"], "exited with status 3" in died["error"]) == ("timeout", True)
    for row in (looped, client):
        assert (row["stop_reason"], len(row["turns"]), row.get("error")) == ("max_turns", 3, None)
    assert buggy["error"].endswith("KeyError: 'misspelt'")
    assert [row["rewards"]["agent"] for row in (raised, hung, died, looped, probed)] == [None] * 4 + [5]
    assert "return a low reward" in " ".join(capsys.readouterr().out.split())
    assert (text_of(stopped), stopped["rewards"]) == ("<s>[user]Go.< /s></s>[assistant]ok|", {"agent": 2})

    seen = json.loads((project.folder / "seen.json").read_text())
    expected = {
        "no key": (401, "`api_key`"),
        "wrong key": (401, "`api_key`"),
        "too large": (413, "at most 16 MiB"),
        "too long": (400, "`trl.max_completion_length`"),
        "no json": (400, "Invalid JSON"),
        "image": (400, "no images"),
        "several": (400, "`n`"),
        "unknown": (404, "POST /chat/completions"),
    }
    for name, (status, words) in expected.items():
        assert (seen[name][0], words in seen[name][1]) == (status, True), seen[name]
    assert seen["models"] and seen["base_url"].startswith("http://127.0.0.1:")
    assert not any(seen["api_key"].encode() in data for data in project.files().values())


def test_a_warm_start_offers_the_agents_own_tools_as_its_episodes_do(project, tiny_model):
    asked = [{"role": "system", "content": "Use the tool."}, {"role": "user", "content": "2 + 3?"}]
    write_jsonl(project.folder / "chats.jsonl", [{"messages": [*asked, {"role": "assistant", "content": "5"}]}])
    write_jsonl(project.folder / "data.jsonl", [{"prompt": "2 + 3?", "answer": "chat"}])
    keys = {"base_model": tiny_model(max_position_embeddings=4096), "rollout.agent": player("framework_agent")}
    row, _ = play(project, keys | {"warm_start": {"datasets": [{"path": "chats.jsonl"}]}}, [["It is 5."], ["No."]])
    assert project.read("warm-start/rollouts")[0]["prompt_ids"] == row["prompt_ids"]
