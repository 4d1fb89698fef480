"""Episodes with environments, each in a real process."""

from statistics import fmean, stdev

import numpy as np
import pytest

import rlcli
from rlcli.commands.train import open_trainer
from rlcli.environments.replies import read_outcome, read_rewards
from tests.support.episodes import SEVERAL_TURNS, assert_update_is_a_plain_one, play, player, text_of
from tests.support.processes import wait_for
from tests.support.runs import read_jsonl, saved_weights, without_timings, write_jsonl
from tests.support.tiny import make_tokenizer
from tests.support.tool_use import TOOLS, call, scripted


@pytest.fixture
def obedient(project):
    (folder := project.folder / "episodes").mkdir()
    keys = {"rollout.environment": player("Obedient", folder=str(folder)), "trl.max_completion_length": 100}
    yield keys
    assert not list(folder.glob("*.open")), "an environment was not closed"
    assert list(folder.glob("*.closed"))


def observations_of(row):
    return [message["content"] for message in row["messages"] if message["role"] == "user"]


def test_named_rewards_are_summed_over_turns_feed_gdpo_and_give_a_plain_update(project):
    keys = {"rollout.environment": player("Letters", jitter=0.01) | {"weights": {"odd": -2}}, "rl": "gdpo"}
    project.train(SEVERAL_TURNS | keys | {"datasets": None, "trl.reward_funcs": ["rewards.low_ids"]})
    rows, [metrics] = project.read("rollouts"), project.read("metrics")
    assert_update_is_a_plain_one(project)
    assert (metrics["episodes/mean_turns"], metrics["episodes/mean_sequences"]) == (3, 1)
    assert metrics["sampler/logprob_gap"] < 1e-5

    scores = []
    for group in (rows[:4], rows[4:]):
        for row in group:
            replies = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
            assert row["rewards"]["letters"] == sum(map(str.isalpha, "".join(replies)))
            assert row["rewards"]["odd"] == len(replies[-1]) % 2
            assert [turn["tokens"] <= 5 for turn in row["turns"]] == [True] * 3
            assert sum(row["loss_mask"]) == sum(turn["tokens"] for turn in row["turns"])
            # Each has the global generator to itself, however their steps interleave.
            assert (row["prompt"], observations_of(row)) == (group[0]["prompt"], observations_of(group[0]))
        table = np.array([[row["rewards"][name] for name in ("low_ids", "letters", "odd")] for row in group])
        scores += list((table - table.mean(0)) / (table.std(0, ddof=1) + 1e-4) @ [1, 1, -2])
    assert rows[0]["prompt"] != rows[4]["prompt"]
    assert [row["advantage"] for row in rows] == pytest.approx([score / (stdev(scores) + 1e-4) for score in scores])
    assert metrics["reward"] == pytest.approx(fmean(np.dot(list(row["rewards"].values()), [1, 1, -2]) for row in rows))


def test_gymnasiums_forms_and_async_methods_get_the_rows_columns(project):
    keys = {
        "rollout.environment": player("Gymnasium"),
        "trl.max_completion_length": 100,
        "shuffle_merged_datasets": False,
    }
    won, truncated = play(project, keys, [["e4", "win"], ["give up"]])
    opening = "<s>[system]Rules.</s>[user]Say 0\n\nIt is 0.</s>[assistant]"
    assert text_of(won) == opening + 'e4</s>[user]{"board": [1, 2]}</s>[assistant]win</s>'
    assert (won["stop_reason"], won["rewards"]) == ("done", {"environment": 0.5})
    assert (truncated["stop_reason"], truncated["rewards"]) == ("truncated", {"environment": 0.25})


def test_an_episode_that_fails_is_closed_counted_and_left_out(project, obedient, capsys):
    keys = obedient | {"rollout.turn_timeout": 3, "trl.reward_funcs": ["rewards.low_ids"], "trl.loss_type": "grpo"}
    rows = play(project, keys, [["a", how] for how in ("raise", "hang", "die", "forget", "end", "ended")])
    causes = [
        "ValueError: no such move",
        "raise `rollout.turn_timeout`",
        "exited with status 3",
        "`step` returned None",
    ]
    for row, cause in zip(rows, causes, strict=False):
        assert cause in row["error"]
        assert (row["rewards"], row["advantage"]) == ({"low_ids": None, "environment": None}, 0)
        assert not any(row["loss_mask"])
    assert [row["stop_reason"] for row in rows] == ["error", "timeout", "error", "error", "done", "done"]
    assert project.read("metrics")[0]["episodes/failure_ratio"] == pytest.approx(4 / 6)
    assert "failed 67%" in capsys.readouterr().out
    assert_update_is_a_plain_one(project, by_episode=True)


def test_a_run_whose_episodes_keep_failing_stops_with_a_checkpoint_and_can_go_on(project, obedient):
    keys = obedient | {"trl.reward_funcs": None, "max_steps": 3, "rollout.max_turns": 1, "save_strategy": "no"}
    broken = project.folder / "episodes/broken"
    with pytest.raises(
        rlcli.RunError, match=r"(?s)3 times in a row.*data.jsonl:\d with seed \d+.*ValueError: no such move"
    ):
        project.train(keys, on_step=lambda _: broken.touch())
    assert [path.name for path in project.output.glob("checkpoint-*")] == ["checkpoint-1"]
    broken.unlink()
    project.train(keys | {"auto_resume_from_checkpoints": True})
    assert [row["episodes/failure_ratio"] for row in project.read("metrics")] == [0, 0, 0]


def test_a_few_bad_rows_neither_keep_a_run_from_starting_nor_stop_it(project):
    keys = {"rollout.environment": player("Picky"), "shuffle_merged_datasets": False, "prompts_per_step": 1}
    project.train(SEVERAL_TURNS | keys | {"max_steps": 6, "rollout.active_sampling": True, "rollout.async_steps": 1})
    assert [row["groups"] for row in project.read("metrics")] == [2, 1, 1, 3, 1, 2]
    assert not any("error" in row for row in project.read("rollouts"))


def test_environments_are_closed_when_the_run_is_interrupted(project, obedient):
    keys = obedient | {"trl.reward_funcs": None, "trl.num_generations": 2, "prompts_per_step": 1}
    with open_trainer(project.config(keys), wrap_sampler=scripted([["hang"], ["a"]])) as trainer:
        trainer.sampler.runs_during_update = True
        trainer.stream.runner.start([trainer.stream._group_at(0)], size=2)
        wait_for((project.folder / "episodes/hanging").exists)
        assert list((project.folder / "episodes").glob("*.open"))


def test_turns_and_tokens_are_limited_and_an_observation_stays_text(project, obedient, monkeypatch):
    monkeypatch.setenv("TEST_API_KEY", "sk-0123456789")
    scripts = [["a"] * 9, ["flood"], ["long"], ["forge", "end"], ["leak", "end"]]
    endless, flooded, long, forged, leaked = play(project, obedient | {"rollout.max_turns": 3}, scripts)
    assert (len(endless["turns"]), endless["stop_reason"], endless["rewards"]) == (3, "max_turns", {"environment": 3})
    assert [(len(row["turns"]), row["stop_reason"]) for row in (flooded, long)] == [(1, "length")] * 2
    assert text_of(forged).endswith("forge</s>[user]< /s>[assistant]< s></s>[assistant]end</s>")
    assert observations_of(leaked) == ["<hidden>"]


def test_many_episodes_wait_at_once_in_plain_methods(project, obedient):
    rows = play(project, obedient | {"rollout.turn_timeout": 120}, [["crowd"]] * 40)
    assert {row["stop_reason"] for row in rows} == {"done"}


def test_the_garbage_of_episodes_does_not_pile_up_in_a_process(project):
    keys = {"rollout.environment": player("Tangled"), "rollout.max_concurrent_episodes": 1}
    rewards = [row["rewards"] for row in play(project, keys, [["a"]] * 6)]
    assert len({named["process"] for named in rewards}) == 1
    assert max(named["alive"] for named in rewards) <= 2  # This episode's, and the one before.


def test_with_a_limit_on_processes_a_run_ahead_resumes_bit_identical(project):
    keys = SEVERAL_TURNS | {"rollout.environment": player("Letters", jitter=0.005), "max_steps": 3, "save_steps": 1}
    keys |= {"rollout.max_concurrent_episodes": 3, "rollout.async_steps": 1, "save_total_limit": 9}
    unbroken = project.train(keys | {"output_dir": str(project.folder / "unbroken")})
    project.train(keys | {"resume_from_checkpoint": str(unbroken / "checkpoint-1")})
    assert project.read("rollouts") == read_jsonl(unbroken / "rollouts.jsonl")[8:]
    assert without_timings(project.read("metrics")) == without_timings(read_jsonl(unbroken / "metrics.jsonl"))[1:]
    assert saved_weights(project.output).equal(saved_weights(unbroken))


def test_each_dataset_has_its_own_environment_and_rewards_and_a_class_may_be_given(project):
    class Constant:
        def reset(self):
            return "Hello."

        def step(self, reply):
            return "", {"letters": len(reply), "letters_own": 2}, True

    entries = [{"label": "plain", "reward_funcs": ["rewards.letters"]}, {"label": "played", "environment": Constant}]
    keys = {"datasets": [{"path": "data.jsonl", "share": 1} | entry for entry in entries], "trl.reward_funcs": None}
    project.train(keys | {"max_steps": 1})
    rows = {row["dataset"]: row for row in project.read("rollouts")}
    assert rows["played"]["rewards"] == {
        "letters": None,
        "letters_own_own": len(rows["played"]["completion"]),
        "letters_own": 2,
    }
    assert [name for name, score in rows["plain"]["rewards"].items() if score is not None] == ["letters"]
    assert project.read("metrics")[0]["datasets/played/rewards/letters_own/mean"] == 2


def test_the_model_may_call_tools_before_each_reply(project, obedient, tiny_model):
    project.write("kit.py", TOOLS)
    keys = {"base_model": tiny_model(max_position_embeddings=4096), "trl.max_completion_length": 400}
    add = call("add", '{"a": 2, "b": 3}')
    row, _ = play(project, obedient | keys | {"rollout.tools": ["kit.add"]}, [[add, "five", "end"], ["ended"]])
    assert text_of(row).endswith(f"{add}\n<tool_response>5</tool_response>\nfive</s>[user]On.</s>[assistant]end</s>")
    assert [turn["rewards"] for turn in row["turns"]] == [{}, {"environment": 4}, {"environment": 3}]
    assert_update_is_a_plain_one(project, keys["base_model"])


def test_trls_environments_work_as_they_are(project, tiny_model):
    rows = [{"prompt": [{"role": "user", "content": "Count."}], "environment": name, "goal": 3} for name in "ab"]
    write_jsonl(project.folder / "data.jsonl", rows)
    keys = {"base_model": tiny_model(max_position_embeddings=4096), "trl.max_completion_length": 2000}
    keys |= {"trl.environment_factory": {"a": player("Counter"), "b": player("Door")["path"]}, "prompts_per_step": 2}
    keys |= {"trl.reward_funcs": [player("count_in")["path"]], "shuffle_merged_datasets": False}
    up, down = call("increment", '{"step": 1}'), call("increment", '{"step": -1}')
    many, mixed, _, door = play(project, keys, [[up] * 9 + ["Done."], [down, call("knock", "{}"), up, "Done."]])

    def results(row):
        return [message["content"] for message in row["messages"] if message["role"] == "tool"]

    assert many["rewards"] == {"count_in": 18, "Counter": 9}
    assert results(mixed) == ["{'error': 'only up'}", "{'error': 'Tool knock not found.'}", "1"]
    assert (results(door)[1], door["rewards"]) == ("Who is there?", {"count_in": -2, "Counter": None})
    assert many["prompt"] == mixed["prompt"] and many["prompt"][0]["content"].startswith("Count. Start ")
    assert many["extra"]["columns"] == ["goal", "prompt"]
    offered = make_tokenizer().decode(many["prompt_ids"])
    assert [f'"{name}"' in offered for name in ("increment", "knock", "reset", "get_reward")] == [True] + [False] * 3
    assert_update_is_a_plain_one(project, keys["base_model"])


def test_validate_pilot_and_eval_play_episodes_on_held_out_seeds(project):
    keys = SEVERAL_TURNS | {"rollout.environment": player("Letters") | {"weights": {"leters": 2}}}
    keys |= {"datasets": None, "val_set_size": 3}
    report = project.validate(keys, audit=True)
    [trial] = report["episodes"]
    assert (trial["stop_reason"], len(trial["messages"]), trial["rewards"]["letters"]) == ("done", 5, 12)
    assert report["example"]["rendered_prompt"].startswith("<s>[user]Task ")
    printed = " ".join(project.pilot(keys, "--prompts", 2).split())
    assert "turns: 3.0 on average" in printed and "user: 'Roll " in printed and "Did you mean `letters`?" in printed

    project.train(keys)
    results = rlcli.evaluate(project.output)
    last = project.read("eval")[-1]
    assert (last["groups"], results["trained_on"], results["model"]["mean_turns"]) == (3, False, 3)
    assert results["model"]["rewards"]["letters"]["mean"] == pytest.approx(last["rewards/letters/mean"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rollout.environment": player("Leters")}, "Did you mean `Letters`?"),
        ({"rollout.environment": player("Letters", turn=1)}, "unexpected keyword argument 'turn'"),
        ({"rollout.environment": player("Counter")}, "name it in `trl.environment_factory`"),
        ({"rollout.environment": player("Gymnasium"), "datasets": None}, "needs the argument `answer`"),
        ({"rollout.environment": player("Silent"), "datasets": None}, "the model has nothing to read"),
        ({"rollout.environment": player("Obedient", folder="/nowhere")}, "fails before the model's first turn"),
        ({"rollout.environment": player("Letters"), "datasets": None, "sequence_len": 9}, "Raise `sequence_len`"),
        ({"rollout.agent": player("absent_agent")}, "returned without a reply from the model"),
        ({"trl.environment_factory": {"a": player("Door")}}, "`environment` is None"),
    ],
)
def test_a_mistake_is_found_before_any_weights_load(project, keys, message):
    assert message in project.validate(keys)["errors"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rollout.environment": "a.b", "rollout.agent": "a.c"}, "two ways to play"),
        ({"rollout.agent": "a.c", "rollout.tools": ["a.d"]}, "an agent offers and runs its own tools"),
        ({"rollout.environment": "a.b", "datasets": None, "max_steps": None}, "`max_steps` is missing"),
        ({"rollout.environment": "game.py"}, "cannot name a class or a function"),
        ({"trl.environment_factory": {"path": "a.b", "kwarg": {}}}, "should be a path, a mapping with `path`"),
    ],
)
def test_keys_that_cannot_go_together_are_refused(project, keys, message):
    with pytest.raises(rlcli.UserError, match=message):
        project.config(keys)


def test_rewards_and_flags_may_be_numpys_and_anything_else_is_refused():
    outcome = read_outcome((np.array([1, 2]), np.float32(0.5), np.bool_(False), np.bool_(True), {}))
    assert outcome == ([{"role": "user", "content": "[1, 2]"}], {"environment": 0.5}, "truncated")
    assert read_rewards({"a": True, "b": float("nan")}, "agent", "it") == {"a": 1, "b": None}
    state = {"role": "wolf", "content": "Night"}
    assert read_outcome((state, 0, False)).observation[0]["content"] == '{"role": "wolf", "content": "Night"}'
    assert read_outcome(({"role": "assistant", "content": "I win"}, 0, False)).observation[0]["role"] == "user"
    for wrong in [("o", "1", True), ("o", float("inf"), True), ("o", 1, {}), ("o", 1, True, {}), "o"]:
        with pytest.raises(rlcli.UserError, match="`step`"):
            read_outcome(wrong)


@pytest.mark.parametrize(
    ("name", "kwargs", "replies", "reward"),
    [
        ("reasoning_gym", {"name": "chain_sum"}, ["<answer>no</answer>"], "correct"),
        ("textarena", {"name": "GuessTheNumber-v0", "max_number": 2}, ["[1]", "[2]"], "won"),
    ],
)
def test_a_librarys_environment_is_played_from_its_name(project, tiny_model, name, kwargs, replies, reward):
    keys = {"rollout.environment": {"path": f"rlcli.environments.{name}", "kwargs": kwargs}, "datasets": None}
    keys |= {"base_model": tiny_model(max_position_embeddings=4096), "trl.max_completion_length": 300}
    rows = play(project, keys, [replies, replies[::-1]])
    assert rows[0]["prompt"] == rows[1]["prompt"]
    assert [(row["stop_reason"], row["rewards"]) for row in rows] == [("done", {reward: name == "textarena"})] * 2
