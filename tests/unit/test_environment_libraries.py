"""The adapters for Reasoning Gym and TextArena, against those libraries."""

import re
import subprocess
import sys

import nltk
import pytest
from reasoning_gym import create_dataset
from textarena import make

from rlcli.environments import reasoning_gym, textarena
from rlcli.environments.reasoning_tasks import EVALUATING_TASKS
from rlcli.system.errors import UserError

ALL_GYM_REWARDS = ["correct", "score", "answered"]
ALL_GAME_REWARDS = ["won", "score", "finished"]


@pytest.fixture(autouse=True)
def no_nltk_data(monkeypatch):
    monkeypatch.setattr(nltk, "download", lambda *names, **options: False)
    monkeypatch.setattr(nltk.data, "path", [])


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["reasoning_gym", "textarena", "websockets", "mcp", "torch", "numpy"]))
from rlcli import environments, tools
for factory in (environments.reasoning_gym, environments.textarena, environments.openenv, tools.mcp):
    try:
        factory("x")
    except Exception as error:
        print(type(error).__name__, error)
"""


def test_the_adapters_import_without_their_libraries_and_name_the_extra_when_used():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True)
    extras = re.findall(r"UserError .* `pip install '\.\[(.*)\]'`", printed)
    assert extras == ["reasoning-gym", "textarena", "openenv", "mcp"]


def rewards_for(reply, name, seed=1, **kwargs):
    question = reasoning_gym(name, **kwargs)
    question.reset(seed)
    _, rewards, is_done = question.step(reply)
    assert is_done
    return rewards


def entry_of(name, seed=1, **settings):
    return create_dataset(name, seed=seed, size=1, **settings)[0]


def test_a_seed_always_gives_the_librarys_question_and_other_seeds_give_others():
    seeds = [0, 1, 2, 3, 2**31 - 1]
    questions = [reasoning_gym("chain_sum", min_digits=3).reset(seed) for seed in seeds]
    assert len(set(questions)) == len(seeds)
    for seed, question in zip(seeds, questions, strict=True):
        assert question.startswith(entry_of("chain_sum", seed, min_digits=3)["question"])
        assert "<answer>" in question


def test_the_seed_draws_among_tasks_and_each_gets_the_settings_that_it_has():
    def ask(seed):
        return reasoning_gym(["chain_sum", "leg_counting"], min_digits=4).reset(seed)

    questions = list(map(ask, range(20)))
    assert questions == list(map(ask, range(20)))
    sums = [question for question in questions if "legs" not in question]
    assert 0 < len(sums) < 20
    assert all(re.search(r"\d{4}", question) for question in sums)


def test_only_a_fully_right_answer_pays_unless_partial_credit_is_asked_for():
    answer = entry_of("leg_counting")["answer"]
    right = f"I use <answer> tags. <answer>0</answer> No: <answer> {answer}\n</answer>"
    padded = f"<answer>0 or {answer}</answer>"
    assert rewards_for(right, "leg_counting") == {"correct": 1}
    assert rewards_for(padded, "leg_counting") == {"correct": 0}
    assert rewards_for(right, "leg_counting", rewards=ALL_GYM_REWARDS) == {"correct": 1, "score": 1, "answered": 1}
    share = len(answer) / len(f"0 or {answer}")
    assert rewards_for(padded, "leg_counting", rewards=ALL_GYM_REWARDS) == {"correct": 0, "score": share, "answered": 1}
    for untagged in (answer, f"{answer}</answer>", f"<answer>{answer}", "<answer> </answer>"):
        assert not any(rewards_for(untagged, "leg_counting", rewards=ALL_GYM_REWARDS).values())


@pytest.mark.parametrize("name", ["countdown", "prime_factorization", "game_of_life_halting"])
def test_junk_earns_nothing_where_the_library_pays_for_it_or_raises(name):
    assert rewards_for("<answer>zzz</answer>", name, rewards=["correct", "score"]) == {"correct": 0, "score": 0}
    assert rewards_for(f"<answer>{entry_of(name)['answer']}</answer>", name) == {"correct": 1}


@pytest.mark.parametrize(
    ("factory", "kwargs", "expected"),
    [
        (reasoning_gym, {"name": "chain_sums"}, "Did you mean `chain_sum`?"),
        (reasoning_gym, {"name": []}, "a list of at least one"),
        (reasoning_gym, {"name": "chain_sum", "max_term": 3}, "Did you mean `max_terms`?"),
        (reasoning_gym, {"name": "chain_sum", "seed": 3}, "no setting `seed`"),
        (reasoning_gym, {"name": "chain_sum", "min_terms": 9, "max_terms": 2}, "max_terms must be >= min_terms"),
        (reasoning_gym, {"name": "chain_sum", "rewards": ["scores"]}, "Did you mean `score`?"),
        (textarena, {"name": "GuessTheNumber"}, "Did you mean `GuessTheNumber-v0`?"),
        (textarena, {"name": "GuessTheNumber-v0", "max_numbr": 3}, "Did you mean `max_number`?"),
        (textarena, {"name": "GuessTheNumber-v0", "rewards": "win"}, "It has: won, score, finished."),
        (textarena, {"name": "TicTacToe-v0"}, "needs more than one player"),
        (textarena, {"name": "QuantumTicTacToe-v0"}, "needs more than one player"),
        (textarena, {"name": "Wordle-v0"}, "python -m nltk.downloader words"),
        (textarena, {"name": "Hangman-v0"}, "python -m nltk.downloader words"),
    ],
)
def test_a_mistake_in_the_config_is_explained(factory, kwargs, expected):
    with pytest.raises(UserError, match=re.escape(expected)):
        factory(**kwargs).reset(1)


def plain_game(seed=1, **settings):
    game = make("GuessTheNumber-v0", **settings)
    game.reset(num_players=1, seed=seed)
    return game


def started(name="GuessTheNumber-v0", seed=1, **kwargs):
    game = textarena(name, **kwargs)
    game.reset(seed)
    return game


def test_a_game_shows_its_rules_once_and_then_only_what_is_new():
    secret = plain_game(max_number=50).game_number
    game = textarena("GuessTheNumber-v0", max_number=50)
    assert "between 1 and 50" in game.reset(1)
    assert game.step(f"I say [{secret + 1}]") == ("The target number is lower.", {"won": 0}, False)
    assert game.step(f"<think>[{secret}]?</think>{secret - 1}") == ("The target number is higher.", {"won": 0}, False)
    assert game.step(f"[{secret}]") == ("Congratulations! You guessed the correct number.", {"won": 1}, True)


@pytest.mark.parametrize(
    "name", ["TowerOfHanoi-v0", "FrozenLake-v0-train", "Countdown-v0", "Cryptarithm-v0", "ThreeCardMonte-v0", "2048-v0"]
)
def test_a_model_is_told_of_an_invalid_move_without_its_echo_and_earns_nothing(name):
    game = started(name, rewards=ALL_GAME_REWARDS)
    warning, _, is_done = game.step("zzz")
    assert "invalid move" in warning
    assert "zzz" not in warning
    assert not is_done
    assert game.step("zzz")[1:] == ({"won": 0, "score": 0, "finished": 0}, True)


def test_quitting_by_an_invalid_move_forfeits_the_partial_credit_of_a_finished_game():
    plain, quitter = plain_game(), started(rewards=ALL_GAME_REWARDS)
    near_miss = f"[{plain.game_number + 1}]"
    for move in (near_miss, "I quit.", "I quit."):
        plain.step(move)
        _, rewards, is_done = quitter.step(move)
    library_score = plain.close()[0][0]
    assert library_score > 0.9
    assert (rewards, is_done) == ({"won": 0, "score": 0, "finished": 0}, True)

    loser = started(rewards=ALL_GAME_REWARDS, max_turns=1)
    loser.step("[20]")
    assert loser.step(near_miss)[1:] == ({"won": 0, "score": library_score, "finished": 1}, True)


def test_a_move_that_breaks_the_game_loses_it():
    assert started().step(f"[{'9' * 5000}]")[1:] == ({"won": 0}, True)


def test_the_seed_decides_the_game():
    boards = [textarena("Sudoku-v0-very-easy").reset(seed) for seed in (1, 2, 1)]
    assert boards[0] == boards[2] != boards[1]


@pytest.mark.parametrize("task", EVALUATING_TASKS)
def test_an_answer_is_never_run_as_code_and_the_right_one_still_counts(task, tmp_path):
    question, trace = reasoning_gym(task), tmp_path / "ran"
    for seed in range(3):
        question.reset(seed)
        assert question.step(f"<answer>{question._entry['answer']}</answer>")[1]["correct"] == 1
    code = f"open({str(trace)!r}, 'w')"
    for answer in (code, f"[{code}]", f"sin({code!r})", f"1 + {code}"):
        assert question.step(f"<answer>{answer}</answer>")[1] == {"correct": 0}
    assert not trace.exists()
