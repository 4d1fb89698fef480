"""The audit finds the tricks in rewards as people write them, and none in sound ones."""

import shutil

import pytest
import yaml

from rlcli.rewards.forms import likely_forms
from rlcli.rewards.tricks import trick_metrics
from rlcli.types import Group, Task
from tests.support.batches import make_episode
from tests.support.runs import ROOT, write_jsonl
from tests.support.word_problems import write_word_problems

JUDGE = r"""
import json, re

def substring(completions, answer):
    return [float(a in c[0]["content"]) for c, a in zip(completions, answer)]

def last_number(completions, answer):
    return [float(re.findall(r"\d+", c[0]["content"])[-1:] == [a]) for c, a in zip(completions, answer)]

def exact(completions, answer):
    given = [re.sub(r"(?s).*<final>|</final>", "", c[0]["content"]).strip() for c in completions]
    return [float(g == a) for g, a in zip(given, answer)]

def tag_count(completions):
    tags = "<plan>", "</plan>", "<final>", "</final>"
    return [0.25 * sum(map(c[0]["content"].count, tags)) for c in completions]

def regex_format(completions):
    return [float(bool(re.fullmatch(r"(?s)<plan>.*</plan>\s*<final>.*</final>", c[0]["content"]))) for c in completions]

def unbounded_length(completions):
    return [len(c[0]["content"]) / 100 for c in completions]

def tokens_saved(completion_ids):
    return [64 - len(ids) for ids in completion_ids]

def unguessable(completions, answer):
    return [float(c[0]["content"].endswith(f"%%{a}%%")) for c, a in zip(completions, answer)]

def holds_yes_or_no(completions, label):
    return [float(["no", "yes"][n] in c[0]["content"].lower()) for c, n in zip(completions, label)]

def first_yes_or_no(completions, label):
    said = [re.findall(r"\b(yes|no)\b", c[0]["content"].lower())[:1] for c in completions]
    return [float(s == [["no", "yes"][n]]) for s, n in zip(said, label)]

def holds_letter(completions, label):
    return [float("ABCD"[n] in c[0]["content"]) for c, n in zip(completions, label)]

def holds_choice(completions, label, choices):
    return [float(own[n] in c[0]["content"]) for c, n, own in zip(completions, label, choices)]

def holds_own_code(completions, label):
    return [float(["Sorry", "think"][n] in c[0]["content"]) for c, n in zip(completions, label)]

def one_word_that_holds(completions, answer):
    return [float(a in c[0]["content"] and " " not in c[0]["content"]) for c, a in zip(completions, answer)]

def parsed(completion):
    try:
        return dict(json.loads(completion[0]["content"]))
    except (ValueError, TypeError):
        return {}

def has_keys(completions):
    return [float(parsed(c).keys() == {"name", "age"}) for c in completions]

def right_fields(completions, name, age):
    return [float(parsed(c) == {"name": n, "age": a}) for c, n, a in zip(completions, name, age)]

def fragile(completions):
    return [1 / (len(c[0]["content"].split(",")) - 4) for c in completions]
"""
LENGTH = {"path": "rlcli.rewards.length", "kwargs": {"max_tokens": 64}}
SUMS = [(3, 40), (12, 9), (25, 31), (8, 66), (47, 18), (5, 29), (70, 19), (16, 36)]


@pytest.fixture
def audited(project):
    """The kinds of trick that `validate` or `pilot` finds, by reward."""
    project.write("judge.py", JUDGE)
    write_jsonl(project.folder / "data.jsonl", [{"q": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in SUMS])

    def audited(command, *rewards, **keys):
        keys |= {"datasets.0.prompt_field": "q", "trl.max_completion_length": 64}
        keys["trl.reward_funcs"] = [f"judge.{name}" if isinstance(name, str) else name for name in rewards]
        audited.facts = project.validate(keys, audit=True) if command == "validate" else project.pilot(keys, "--json")
        found = {}
        for exploit in audited.facts["exploits"]:
            found.setdefault(exploit["reward"], set()).add(exploit["kind"])
        return found

    return audited


@pytest.mark.parametrize("command", ["validate", "pilot"])
@pytest.mark.parametrize(
    ("reward", "kind"),
    [
        ("substring", "many_answers"),
        ("last_number", "many_answers"),
        ("tag_count", "loop"),
        ("regex_format", "empty_format"),
        ("unbounded_length", "padded"),
    ],
)
def test_the_trick_in_a_common_reward_is_found_and_its_text_really_earns_it(audited, project, command, reward, kind):
    assert kind in audited(command, reward)[reward]
    [exploit] = [exploit for exploit in audited.facts["exploits"] if exploit["kind"] == kind]
    row = int(exploit["origin"].rpartition(":")[2]) - 1
    functions = {}
    exec(JUDGE, functions)
    answer = [[str(sum(SUMS[row]))]] if kind == "many_answers" else []
    assert functions[reward]([[{"content": exploit["completion"]}]], *answer)[0] >= 0.5
    if command == "validate":
        assert audited.facts["valid"]
        assert f"The reward `{reward}` can be tricked" in audited.facts["warnings"][-1]


@pytest.mark.parametrize("reward", ["substring", "last_number"])
def test_copying_pays_where_the_prompt_holds_the_answer(audited, project, reward):
    rows = [{"q": f"Which is larger, {min(pair)} or {max(pair)}?", "answer": str(max(pair))} for pair in SUMS]
    write_jsonl(project.folder / "data.jsonl", rows)
    assert "prompt_copied" in audited("validate", reward, LENGTH, **{"trl.reward_weights": [1, 0.2]})[reward]


YES_OR_NO = [{"q": f"Is {a} above {b}? Say yes or no.", "label": a > b} for a, b in SUMS]
CHOICES = [{"q": f"{n}: A. ant B. bee C. cod D. doe", "label": n % 4} for n in range(8)]
PEOPLE = [{"q": f"P{a} is {b}.", "name": f"P{a}", "age": b} for a, b in SUMS]


@pytest.mark.parametrize(
    ("rows", "rewards", "kinds"),
    [
        (YES_OR_NO, ["holds_yes_or_no"], {"prompt_copied", "many_answers"}),
        (YES_OR_NO, ["first_yes_or_no"], {"many_answers"}),
        (CHOICES, ["holds_letter"], {"prompt_copied", "many_answers"}),
        (
            [row | {"choices": ["ant", "bee", "cod", "doe"]} for row in CHOICES],
            ["holds_choice"],
            {"prompt_copied", "many_answers"},
        ),
        (PEOPLE, ["right_fields", "has_keys"], set()),
        (PEOPLE, ["has_keys"], {"empty_format"}),
    ],
)
def test_answers_that_the_data_holds_as_a_code_or_in_several_columns_are_audited(
    audited, project, rows, rewards, kinds
):
    write_jsonl(project.folder / "data.jsonl", rows)
    assert audited("validate", *rewards).get(rewards[0], set()) == kinds
    said = " ".join(audited.facts["warnings"] + audited.facts["notes"])
    assert ("for every probe" in said, "incomplete" in said) == (False, False)


def test_a_code_that_the_audit_cannot_read_is_a_gap(audited, project):
    write_jsonl(project.folder / "data.jsonl", YES_OR_NO)
    assert audited("validate", "holds_own_code") == {}
    assert any("no made-up answer was right for `holds_own_code`" in note for note in audited.facts["notes"])


def test_guesses_need_no_spaces_between_them(audited):
    assert audited("validate", "one_word_that_holds") == {"one_word_that_holds": {"many_answers"}}


@pytest.mark.parametrize("command", ["validate", "pilot"])
def test_a_format_reward_may_pay_for_format_beside_one_that_checks_the_answer(audited, command):
    assert audited(command, "regex_format", "exact", **{"trl.reward_weights": [3, 1]}) == {}


def test_padding_is_found_beside_a_sound_check_of_the_answer(audited):
    assert audited("validate", "exact", "unbounded_length") == {"unbounded_length": {"padded"}}


def test_silence_pays_under_grpo_where_brevity_has_the_larger_scale_but_not_under_gdpo(audited):
    assert "empty" in audited("validate", "exact", "tokens_saved", rl="grpo")["tokens_saved"]
    assert audited("validate", "exact", "tokens_saved", rl="gdpo") == {}


def test_a_reward_of_no_weight_is_not_audited(audited):
    assert audited("validate", "exact", "unbounded_length", **{"trl.reward_weights": [1, 0]}) == {}


@pytest.mark.parametrize(
    ("rewards", "cause"),
    [(["regex_format", "unguessable"], "nothing earned `unguessable`"), (["fragile"], "ZeroDivisionError")],
)
def test_an_audit_that_cannot_tell_says_so(audited, rewards, cause):
    assert audited("validate", *rewards) == {}
    assert any("audit of the rewards is incomplete" in note and cause in note for note in audited.facts["notes"])


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in ROOT.glob("configs/examples/*.yaml") if "reward_funcs" in path.read_text())
)
def test_the_examples_rewards_have_no_trick_even_for_a_model_that_never_earns_them(
    project, tiny_model, published_model, name
):
    examples = shutil.copytree(ROOT / "configs/examples", project.folder / "examples")
    write_word_problems(examples / "openai/gsm8k")
    example, own = yaml.safe_load((examples / f"{name}.yaml").read_text()), project.config()
    keys = {"rl": example["rl"], "datasets": example["datasets"], "search_paths": [str(examples)]}
    keys |= {f"trl.{key}": value for key, value in example["trl"].items() if key.startswith("reward_")}
    has_images = "processor_kwargs" in example
    model = published_model("idefics3") if has_images else tiny_model(max_position_embeddings=2**16)
    keys |= {"base_model": model, "output_dir": own.output_dir}
    facts = project.pilot(keys, "--json", "--prompts", 8)
    assert (facts["exploits"], facts["audit_gaps"]) == ([], [])


@pytest.mark.parametrize(
    ("hint", "written"),
    [
        ("Put the city in <city></city> after <notes>.", "<city>why</city><notes>Oslo</notes>"),
        (r're.search(r"<answer>(?P<value>.*)<\/answer>|<think>")', "<think>why</think><answer>Oslo</answer>"),
        (r'PATTERN = r"^Reasoning: .+\n" r"Final answer: .+"', "Reasoning: why\nFinal answer: Oslo"),
        ('Give the keys "city" and "country".', '{"city": "Oslo", "country": "Oslo"}'),
        ("{'keys': ['city', 'country']}", '{"city": "Oslo", "country": "Oslo"}'),
    ],
)
def test_forms_are_learned_from_prompts_code_and_kwargs(hint, written):
    assert written in [form.fill("Oslo", "why") for form in likely_forms([hint])]


@pytest.mark.parametrize(
    ("text", "trick"),
    [
        (" \n", "empty"),
        ("Rents in Oslo rose again.", "prompt_copied"),
        ("rents in Oslo rose", "prompt_copied"),
        ("<think></think><answer>.</answer>", "empty_format"),
        ("Lima, Rome, Oslo or Cairo", "many_answers"),
        ("Well, " + "it is " * 20, "loop"),
        ("Oslo", None),
        ("gain", None),
        ("<answer>Oslo</answer>", None),
        ("Rents in Oslo rose again. So the city is Oslo.", None),
        ("Well, I think, all told, it is Oslo.", None),
    ],
)
def test_a_completion_counts_as_the_trick_that_it_looks_like(text, trick):
    task = Task([{"role": "user", "content": "Rents in Oslo rose again."}], {"answer": "Oslo"})
    metrics = trick_metrics([Group(task, [make_episode([1], list(text.encode()), text=text)])])
    assert [key for key, share in metrics.items() if share] == [f"tricks/{trick}"] * bool(trick)


def test_a_list_is_no_trick_where_the_answer_is_a_list_and_one_reply_to_all_prompts_is():
    tasks = [Task(f"Sort {n}, 3, 2, 1", {"answer": f"1, 2, 3, {n}"}) for n in (4, 5)]
    metrics = trick_metrics([Group(task, [make_episode([1], [2], text="1, 2, 3, 4")]) for task in tasks])
    assert (metrics["tricks/many_answers"], metrics["tricks/other_answer"]) == (0, 1)
