"""How rewards are loaded and called."""

import asyncio
import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from rlcli import RunError, UserError
from rlcli.rewards import exact_match, length, matches_regex, math_answer, valid_json
from tests.support.scoring import CHAT, score, scores
from tests.support.tiny import make_tokenizer


@pytest.mark.parametrize(
    ("content", "first", "workers"), [("Hi", "t0", 0), (CHAT, [{"role": "assistant", "content": "t0"}], 1)]
)
def test_rewards_are_called_as_trl_calls_them(project, content, first, workers):
    source = f"""
def reward(prompts, completions, completion_ids, group_id, trainer_state, log_metric, log_extra, **columns):
    assert (prompts, completions[0], completion_ids[1]) == ([{content!r}] * 8, {first!r}, [1])
    assert (trainer_state.global_step, trainer_state.max_steps, group_id) == (1, 2, [0] * 4 + [1] * 4)
    log_metric("seen", 2)
    log_metric("seen", 4)
    log_extra("place", range(8))
    return columns["answer"]
"""
    rollouts, logged = score(project, "judge.reward", {"rewards.workers": workers}, content, source)
    assert [rollout.rewards["reward"] for rollout in rollouts] == [1] * 4 + [2] * 4
    assert (logged["seen"], rollouts[5].extra) == (3, {"place": 5})


def test_a_reward_cannot_change_what_others_get_or_what_is_trained(project):
    source = "def vandal(completion_ids): return [ids.clear() for ids in completion_ids]\n"
    source += "def size(completion_ids): return list(map(len, completion_ids))"
    rollouts, _ = score(project, ["judge.vandal", "judge.size"], source=source)
    assert (rollouts[0].turns[0].completion.ids, rollouts[0].rewards["size"]) == ([0], 1)


def test_async_rewards_work_even_inside_a_running_loop(project):
    async def notebook():
        return scores(project, "judge.reward", source="async def reward(answer): return answer")

    assert asyncio.run(notebook())[-1] == 2


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        *[(one, 1.0) for one in ("np.ones(8)", "torch.ones(8)", "(True,) * 8", "[np.bool_(1), torch.tensor(1)] * 4")],
        ("[None, np.nan] * 4", None),
    ],
)
def test_arrays_and_booleans_are_numbers_and_nan_is_missing(project, result, expected):
    source = f"import numpy as np, torch\ndef f(): return {result}"
    assert scores(project, "judge.f", source=source) == [expected] * 8


@pytest.mark.parametrize(
    ("result", "described"),
    [
        ("1.0", r"a float \(1.0\)"),
        ("[1.0]", "1 value"),
        ("[1.0] * 7", "7 values"),
        ("dict.fromkeys(range(8), 1.0)", "a dict .*"),
        ("['1.0'] * 8", "'1.0' for row 1"),
        ("[0] * 7 + [float('inf')]", "inf for row 2"),
        ("[[1.0]] * 8", r"\[1.0\] for row 1"),
        ("None", "a NoneType .*"),
        ("len", r"a function \(a factory needs `kwargs: {}` in its entry\)"),
    ],
)
def test_anything_but_one_number_per_completion_is_refused_even_when_errors_are_skipped(project, result, described):
    with pytest.raises(UserError, match=rf"`f` returned {described}\. It must return a list of 8 "):
        score(project, "judge.f", {"rewards.on_error": "skip"}, source=f"def f(): return {result}")


def test_a_reward_that_raises_shows_its_own_traceback_and_none_of_ours(project):
    with pytest.raises(RunError, match=r"(?s)`f` failed on row 1.*judge.py.*'lower'.*list of messages") as raised:
        score(project, "judge.f", content=CHAT, source="def f(completions): return [c.lower() for c in completions]")
    assert "host.py" not in str(raised.value)


def test_paths_of_every_form_load_from_the_configs_folder_with_distinct_names(project):
    project.write("pkg/__init__.py", "")
    project.write("pkg/value.py", "ONE = [1] * 8")
    project.write("pkg/sub.py", "from .value import ONE\ndef score(): return ONE")
    project.write("bare/file.py", "def score(): return [2] * 8")
    project.write("math.py", "class Judge:\n    def __call__(self): return [3] * 8\njudge = Judge()")
    paths = [
        "pkg.sub.score",
        "bare.file.score",
        "bare/file.py:score",
        "math.judge",
        {"path": "math.Judge", "name": "j"},
    ]
    rollouts, _ = score(project, paths, {"rewards.workers": 1})
    assert rollouts[0].rewards == {"score": 1, "score_2": 2, "score_3": 2, "Judge": 3, "j": 3}


def test_kwargs_go_to_a_factory_a_class_or_the_reward_itself(project):
    source = """
def factory(n): return lambda completions: [n] * 8
def direct(completions, answer=0, **others): return [answer] * 8
class Judge:
    def __init__(self, n): self.n = n
    def __call__(self, completions): return [self.n] * 8
"""
    entries = {"judge.factory": {"n": 4}, "judge.direct": {"answer": 5}, "judge.Judge": {"n": 6}}
    entries["trl.rewards.get_soft_overlong_punishment"] = {"max_completion_len": 2, "soft_punish_cache": 2}
    rollouts, _ = score(project, [{"path": path, "kwargs": kwargs} for path, kwargs in entries.items()], source=source)
    assert list(rollouts[0].rewards.values()) == [4, 5, 6, -0.5]
    assert list(rollouts[0].rewards)[:3] == ["factory", "direct", "Judge"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("rewards.leters", "Did you mean `letters`"),
        ("rewards.zzz", "It has: text_of, letters, low_ids"),
        ("absent.score", "there is no `absent` in"),
        ("absent.py:score", "there is no `absent.py` in"),
        ("needy.score", "imports `not_installed`, which is not installed"),
        ("broken.score", r'(?s)broken.py", line 1.*SyntaxError'),
        ("score", "Write it as `module.function`"),
        ({"path": "rewards.letters", "kwargs": {"n": 1}}, r"(?s)Check its `kwargs`.*unexpected keyword argument 'n'"),
        ("rlcli.rewards.length", r"(?s)Check its `kwargs`.*max_tokens"),
    ],
)
def test_a_reward_that_cannot_be_loaded_says_why_without_the_network(project, entry, message, monkeypatch):
    project.write("needy.py", "import not_installed")
    project.write("broken.py", "def score(:")
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was touched"))
    with pytest.raises(UserError, match=message):
        score(project, [entry])


@pytest.mark.parametrize(("content", "text"), [("Hi", "Hit3"), (CHAT, "<s>[user]Hi</s>[assistant]t3</s>")])
def test_a_reward_model_scores_the_prompt_with_its_completion(project, content, text):
    torch.manual_seed(0)
    shape = AutoConfig.from_pretrained(project.config().base_model, num_labels=1)
    model = AutoModelForSequenceClassification.from_config(shape).eval()
    for part in (model, make_tokenizer()):
        part.save_pretrained(project.folder / "models/judge")
    expected = model(torch.tensor([make_tokenizer().encode(text, add_special_tokens=False)])).logits.item()
    assert score(project, "models/judge", content=content)[0][3].rewards == {"judge": pytest.approx(expected, abs=1e-5)}


def test_a_model_without_a_trained_score_head_is_refused(project):
    folder = shutil.copytree(project.config().base_model, project.folder / "plain")
    with pytest.raises(UserError, match="no classifier with one output"):
        score(project, "plain")
    AutoConfig.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    with pytest.raises(UserError, match=re.escape("lacks `score.weight`, so its scores would be random")):
        score(project, "plain")


@pytest.mark.parametrize(
    ("reward", "answer", "expected"),
    [
        (math_answer, "1/2", {"So it is $\\boxed{0.5}$.": 1, "It is 2": 0, "": 0}),
        (math_answer, "3 + 4 = 7 and so\n#### 1,200", {"The answer is 1200.": 1, "7": 0}),
        (math_answer, 4, {"2 + 2 = 4": 1}),
        (math_answer, None, {"4": None}),
        (math_answer, 1e-5, {"It is 0.00001": 1, "1": 0}),
        (exact_match, 1800.0, {"1800": 1}),
        (exact_match, float("nan"), {"nan": None}),
        (exact_match, "007", {" 007\n": 1, "7": 0}),
        (lambda: exact_match(pattern="<a>(.*?)</a>", ignore_case=True), "Yes", {"<a>no</a><a>yes</a>": 1, "Yes": 0}),
    ],
)
def test_built_in_rewards_that_compare_with_a_column(reward, answer, expected):
    chats = [[{"role": "assistant", "content": text}] for text in expected]
    for completions in (list(expected), chats):
        assert reward()(completions, answer=[answer] * len(expected)) == list(expected.values())


def test_built_in_rewards_for_form():
    assert matches_regex(r"<a>.+</a>")(["x <a>1\n2</a>", "<a></a>"]) == [1, 0]
    assert matches_regex(r"\d+", whole=True)(["12\n", "a 12"]) == [1, 0]
    assert valid_json()(['{"a": 1}', "[]", "4", "[NaN]", "{", "[" * 100_000]) == [1, 1, 0, 0, 0, 0]
    assert valid_json(keys=["a"])(['{"a": 1, "b": 2}', '{"b": 2}', '["a"]']) == [1, 0, 0]
    assert length(max_tokens=10, target=2)([[0] * n for n in (1, 2, 6, 12)]) == [0.5, 1, 0.5, 0]
