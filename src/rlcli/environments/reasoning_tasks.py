"""Reasoning Gym's generated questions, as episodes of one turn."""

import dataclasses
import random
import re
from collections.abc import Sequence
from typing import Any

from rlcli.environments.adapting import as_list, refuse_unknown
from rlcli.system.errors import UserError, first_line
from rlcli.system.extras import needing_extra

INSTRUCTION = "Give your final answer between <answer> and </answer>, with nothing else between those tags."
REWARDS = ("correct", "score", "answered")
NON_ANSWERS = ("", "no idea at all")
# The scorers of these tasks hand the answer to `eval`, themselves or through SymPy.
EVALUATING_TASKS = (
    *("binary_matrix", "countdown", "intermediate_integration", "n_queens", "polynomial_multiplication"),
    *("puzzle24", "simple_integration", "spiral_matrix", "string_insertion"),
)
_NAME_IN_MATHS = re.compile(r"[A-Za-z]|a?(sin|cos|tan|sec|csc|cot)h?|exp|log|ln|sqrt|Abs|pi")


def reasoning_gym(name: str | Sequence[str], rewards: str | Sequence[str] = "correct", **settings: Any) -> "Question":
    """`name` is a task, or several of which the seed draws one. A setting goes to each task that has it."""
    with needing_extra("reasoning-gym"):
        from reasoning_gym.factory import DATASETS

    names = as_list(name, "name")
    rewards = as_list(rewards, "rewards")
    # `composite` is set up with Python objects, and a list of names does its job.
    refuse_unknown(names, sorted(DATASETS.keys() - {"composite"}), "Reasoning Gym", "task")
    refuse_unknown(rewards, REWARDS, "`reasoning_gym`", "reward")

    tasks = []
    known: dict[str, None] = {}
    for task in names:
        _, config_class = DATASETS[task]
        fields = [field.name for field in dataclasses.fields(config_class) if field.name not in ("seed", "size")]
        own_settings = {key: value for key, value in settings.items() if key in fields}
        _check_values(task, config_class, own_settings)
        tasks.append((task, own_settings))
        known |= dict.fromkeys(fields)
    refuse_unknown(settings, known, f"Reasoning Gym's `{'` or `'.join(names)}`", "setting")
    return Question(tasks, rewards)


def _check_values(task: str, config_class: Any, settings: dict[str, Any]) -> None:
    try:
        config = config_class(**settings)
        if hasattr(config, "validate"):
            config.validate()
    except (AssertionError, TypeError, ValueError) as error:
        raise UserError(f"Reasoning Gym's `{task}` refuses {settings}: {first_line(error)}. Change `kwargs`.") from None


class Question:
    def __init__(self, tasks: list[tuple[str, dict[str, Any]]], rewards: list[str]) -> None:
        self._tasks = tasks
        self._rewards = rewards

    def reset(self, seed: int) -> str:
        from reasoning_gym import create_dataset

        # The task draws from `Random(seed)`. With the same stream here, each task would get only some of its questions.
        task, settings = random.Random(f"task {seed}").choice(self._tasks)
        self._is_evaluated = task in EVALUATING_TASKS
        self._dataset = create_dataset(task, seed=seed, size=1, **settings)
        self._entry = self._dataset[0]
        return f"{self._entry['question'].rstrip()}\n\n{INSTRUCTION}"

    def step(self, reply: str) -> tuple[str, dict[str, float], bool]:
        answer = _last_answer(reply)
        score = self._earned_score(answer)
        rewards = {"correct": float(score >= 1), "score": score, "answered": float(bool(answer))}
        return "", {name: rewards[name] for name in self._rewards}, True

    def _earned_score(self, answer: str) -> float:
        """The library's score, unless saying nothing of use gets as much."""
        if not answer or (self._is_evaluated and not _is_only_data(answer)):
            return 0.0
        free_score = max(map(self._library_score, NON_ANSWERS))
        if free_score >= 1:  # The scorer of `game_of_life_halting` accepts any text.
            return float(answer.casefold() == str(self._entry["answer"]).casefold())
        score = self._library_score(answer)
        if score <= free_score:
            return 0.0
        return score

    def _library_score(self, answer: str) -> float:
        try:
            return float(self._dataset.score_answer(answer, self._entry))
        except (Exception, SystemExit):  # Some scorers raise on text that they cannot parse, and some evaluate it.
            return 0.0


def _is_only_data(answer: str) -> bool:
    """Evaluating it runs no code: it is a formula of variables and known functions, lists of letters, or capitals."""
    if not answer.isascii() or "__" in answer or re.search(r"\.[\s\\]*[A-Za-z_#]", answer):
        return False
    names = re.findall(r"[A-Za-z_]\w*", answer)
    if re.fullmatch(r"[\w\s+*/^().,=-]*", answer) and all(map(_NAME_IN_MATHS.fullmatch, names)):
        return True
    is_lists_of_letters = re.fullmatch(r"""[\w\s\[\],'"]*""", answer) and all(len(name) == 1 for name in names)
    return bool(is_lists_of_letters or re.fullmatch("[A-Z]+", answer))


def _last_answer(reply: str) -> str:
    """The library's own reader starts at the first opening tag, which a model may only have mentioned."""
    before_closing = reply.rpartition("</answer>")[0]
    _, opening, answer = before_closing.rpartition("<answer>")
    if not opening:
        return ""
    return answer.strip()
