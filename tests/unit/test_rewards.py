"""How rewards are loaded and called."""

import asyncio
import re
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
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


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("Hi", "Hit3"),
        (CHAT, "<s>[user]Hi</s>[assistant]t3</s>"),
        ([*CHAT, {"role": "assistant", "content": "well"}], "<s>[user]Hi</s>[assistant]wellt3</s>"),
    ],
)
def test_a_reward_model_scores_the_prompt_with_its_completion(project, content, text):
    torch.manual_seed(0)
    shape = AutoConfig.from_pretrained(project.config().base_model, num_labels=1)
    model = AutoModelForSequenceClassification.from_config(shape).eval()
    for part in (model, make_tokenizer()):
        part.save_pretrained(project.folder / "models/judge")
    expected = model(torch.tensor([make_tokenizer().encode(text, add_special_tokens=False)])).logits.item()
    assert score(project, "models/judge", content=content)[0][3].rewards == {"judge": pytest.approx(expected, abs=1e-5)}


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('No system role') }}", "refuses the prompts: No system role"),
    ],
)
def test_a_reward_model_that_cannot_read_the_prompts_is_refused_without_its_weights(project, template, cause):
    AutoConfig.from_pretrained(project.config().base_model, num_labels=1).save_pretrained(project.folder / "judge")
    make_tokenizer(template=template).save_pretrained(project.folder / "judge")
    assert project.validate({"trl.reward_funcs": "judge"})["valid"]
    assert cause in project.validate({"trl.reward_funcs": "judge", "datasets.0.system_prompt": "Hi"})["errors"]


def test_a_per_group_reward_gets_one_group_in_each_call_of_the_probes_and_the_audit(project):
    source = """
def f(completions, group_id):
    assert len(set(group_id)) == 1
    return list(map(len, completions))
"""
    project.write("judge.py", source)
    keys = {"trl.num_generations": 2, "trl.max_completion_length": 64}
    whole = project.validate(keys | {"trl.reward_funcs": "judge.f"}, audit=True)
    assert "AssertionError" in whole["errors"]

    alone = project.validate(keys | {"trl.reward_funcs": [{"path": "judge.f", "per_group": True}]}, audit=True)
    assert alone["valid"]
    assert "padded" in [exploit["kind"] for exploit in alone["exploits"]]


def test_a_reward_model_with_too_short_a_context_draws_a_warning(project):
    shape = AutoConfig.from_pretrained(project.config().base_model, num_labels=1, max_position_embeddings=16)
    for part in (shape, make_tokenizer()):
        part.save_pretrained(project.folder / "judge")
    [warning] = project.validate({"trl.reward_funcs": "judge"})["warnings"]
    assert "`judge` reads at most 16 tokens, but a prompt with its completion may have 21" in warning


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1e308, -1e308] * 4", r"`f` returned 1e\+308 for .*would overflow"),
        ("return [10**400] * 8", r"`f` returned 1.00e\+400 for .*would overflow"),
        ("log_metric('x', float('inf')); log_metric('x', -float('inf'))", "`f` gave `log_metric` inf as `x`"),
        ("log_metric('x', 10**400)", r"`f` gave `log_metric` 1.00e\+400 as `x`"),
        ("completions.reverse()", "`f` changed the order of its completions"),
    ],
)
def test_a_score_that_cannot_be_right_stops_the_run_after_a_checkpoint(project, body, message):
    source = "def f(completions, trainer_state, log_metric):\n    if trainer_state.global_step:\n"
    project.write("judge.py", f"{source}        {body}\n    return list(map(len, completions))")
    with pytest.raises(UserError, match=message):
        project.train({"trl.reward_funcs": "judge.f"})
    assert (project.output / "checkpoint-1/state.json").exists()


@pytest.mark.parametrize("seed", range(3))
def test_each_logged_score_is_that_of_the_completion_beside_it(project, seed):
    """Whatever the workers, the lag and the filter, and although calls fail and are made again group by group."""
    source = """
import random
def f(prompts, completion_ids, log_extra):
    if len(set(prompts)) > 1 and random.random() < 0.5:
        raise ValueError
    log_extra("ids", completion_ids)
    return [len(prompt) * 1000 + ids[0] % 2 for prompt, ids in zip(prompts, completion_ids)]
"""
    project.write("judge.py", source)
    keys = {"rewards.workers": seed, "rollout.async_steps": seed % 2, "rollout.active_sampling": seed > 0}
    project.train(keys | {"trl.reward_funcs": "judge.f", "seed": seed, "prompts_per_step": 5, "trl.num_generations": 2})
    rows = project.read("rollouts")
    assert len(rows) == 20
    for row in rows:
        assert row["rewards"]["f"] == len(row["prompt"]) * 1000 + row["completion_ids"][0] % 2
        assert row["extra"]["ids"] == row["completion_ids"]


@pytest.mark.parametrize(
    "error",
    [
        "urllib.error.HTTPError('', 429, 'Too Many Requests', None, None)",
        "ConnectionRefusedError(111, 'No')",
        "RuntimeError('Error code: 429')",
    ],
)
def test_a_judge_that_is_down_is_not_blamed_on_the_completion_and_is_asked_only_once(project, error):
    source = (
        f"import urllib.error\ndef f(completions):\n    open(__file__ + '.calls', 'a').write('.')\n    raise {error}"
    )
    project.write("judge.py", source)
    errors = project.validate({"trl.reward_funcs": "judge.f", "datasets.0.system_prompt": "Hi"}, audit=True)["errors"]
    assert ("A service that it calls has failed" in errors, "any text" in errors) == (True, False)
    assert (project.folder / "judge.py.calls").read_text() == "."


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
        (math_answer, 5304, {"I cannot work out 68 * 78.": 0, "$\\boxed{68 \\times 78}$": 0, "68 * 78 = 5304": 1}),
        (math_answer, "12", {"144/12": 0, "$\\frac{144}{12}$": 0, "$\\sqrt{144}$": 0, "$144/12 = 12$": 1, "$12": 1}),
        (math_answer, "120", {"$5!$": 0, "$x = 120$": 1, "120 cm": 1, "$120^\\circ$": 1, "$1.2 \\times 10^2$": 1}),
        (math_answer, "-3.5", {"-7/2": 1, "$-\\frac{7}{2}$": 1, "$-3\\frac{1}{2}$": 1, "0.5 - 4": 0}),
        (math_answer, "7", {"5, 12, 7": 0, "It is 5 or 7.": 0, "5\n12\n7": 0, "We have 2, 3, 2. So it is 7.": 1}),
        (math_answer, "72", {"<think>9</think><answer>72</answer>": 1, "<think> 72 </think><answer>9</answer>": 0}),
        (math_answer, "2\\sqrt{3}", {"$\\sqrt{3} \\cdot 2$": 1, "<answer>2\\sqrt{3}</answer>": 1}),
        (math_answer, "1e-3", {"It is 0.001": 1, "It is 1e-3.": 1, "$10^{-3}$": 1, "1": 0}),
        (math_answer, "N/A", {"n/a": None, "4": None}),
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


@pytest.mark.parametrize(
    ("question", "answer", "copied"),
    [
        ("What is 7/2 as a decimal?", "3.5", "It is 7/2"),
        ("Expand $(x+1)^2$.", "x^2+2x+1", "$(x + 1)^2$"),
        ("Simplify $\\sqrt{12}$.", "2\\sqrt{3}", "$\\sqrt{12}$"),
    ],
)
def test_what_a_question_asks_to_rewrite_is_no_answer_to_it(question, answer, copied):
    assert math_answer()([copied, f"${answer}$"], answer=[answer] * 2, prompts=[question] * 2) == [0, 1]


@given(st.integers(2, 999), st.sampled_from("+-*/"), st.integers(2, 999))
@settings(max_examples=30)
def test_repeating_a_sum_never_earns_the_reward_for_it(a, operator, b):
    question = f"What is {a * b if operator == '/' else a} {operator} {b}?"
    answer = {"+": a + b, "-": a - b, "*": a * b, "/": a}[operator]
    replies = [question[:-1], f"The answer is {question[8:-1]}.", f"{question[8:-1]} = {answer}"]
    assert math_answer()(replies, answer=[answer] * 3) == [0, 0, 1]


def test_json_in_a_code_fence_counts_only_if_that_is_allowed():
    replies = ['```json\n{"a": 1}\n```\n', "```\n[]\n```", '{"a": 1}', "Here:\n```json\n{}\n```", "```json\n{\n```"]
    assert (valid_json()(replies), valid_json(allow_fence=True)(replies)) == ([0, 0, 1, 0, 0], [1, 1, 1, 0, 0])


def test_built_in_rewards_for_form():
    assert matches_regex(r"<a>.+</a>")(["x <a>1\n2</a>", "<a></a>"]) == [1, 0]
    assert matches_regex(r"\d+", whole=True)(["12\n", "a 12"]) == [1, 0]
    assert valid_json()(['{"a": 1}', "[]", "4", "[NaN]", "{", "[" * 100_000]) == [1, 1, 0, 0, 0, 0]
    assert valid_json(keys=["a"])(['{"a": 1, "b": 2}', '{"b": 2}', '["a"]']) == [1, 0, 0]
    assert length(max_tokens=10, target=2)([[0] * n for n in (1, 2, 6, 12)]) == [0.5, 1, 0.5, 0]
