"""The `code_tests` reward pays for solutions in the usual datasets' formats, and for no trick."""

import json
import os
import shutil

import psutil
import pytest

from rlcli import UserError
from rlcli.rewards import code_tests
from rlcli.rewards.coding.reward import FaultyTests
from tests.support.runs import write_jsonl

pytestmark = pytest.mark.skipif(
    not shutil.which("bwrap") and not os.environ.get("RLCLI_TEST_REQUIRE_ALL"), reason="needs bubblewrap"
)

ADD, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return 3\n"
SCRIPT, WRONG_SCRIPT = "print(sum(map(int, input().split())))", "print(3)"
ASSERTS = ["assert add(1, 2) == 3", "assert add(20, 22) == 42"]
CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "20 22", "output": "42 \r\n"}]
PYTEST = """
import pytest
from solution import add

@pytest.fixture
def one():
    return 1

def test_small(one):
    assert add(one, 2) == pytest.approx(3.0000001)

class TestLarge:
    @pytest.mark.parametrize("a, b", [(1, 2), (20, 22)])
    def test_large(self, a, b):
        assert add(a, b) == a + b
        with pytest.raises(TypeError, match="unsupported"):
            add(a, None)
"""
UNITTEST = """
import unittest

class Adding(unittest.TestCase):
    def test_small(self):
        self.assertEqual(add(1, 2), 3)

    def test_large(self):
        self.assertEqual(add(20, 22), 42)

unittest.main()
"""


@pytest.fixture(scope="module")
def whole():
    return code_tests(timeout=60)


@pytest.fixture(scope="module")
def partial():
    return code_tests(timeout=60, partial=True)


def scores(reward, completions, **row):
    return reward(completions, **{name: [value] * len(completions) for name, value in row.items()})


@pytest.mark.parametrize(
    "row",
    [
        {"verification_info": {"language": "python", "test_cases": CASES}},
        {"verification_info": str({"language": "python", "test_cases": CASES})},
        {"input_output": json.dumps({"inputs": ["1 2", ["20 22"]], "outputs": ["3", ["42"]]})},
        {"test_cases": CASES, "verification_info": None},
        {"public_tests": {"input": ["1 2"], "output": ["3"]}, "private_tests": {"input": ["2 2"], "output": ["4"]}},
    ],
)
def test_a_script_is_scored_by_what_it_prints(partial, row):
    assert scores(partial, [SCRIPT, WRONG_SCRIPT], **row) == [1, 0.5]


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": ASSERTS},
        {"test_list": ["assert add(one, 2) == 3", "assert add(r(4), 2) == 4"]}
        | {"test_setup_code": "one = 1", "test_imports": ["from math import sqrt as r"]},
        {"input_output": {"fn_name": "add", "inputs": [[1, 2], [20, 22]], "outputs": [[3], [42]]}},
        {"input_output": {"fn_name": "add", "inputs": ["1\n2", "20\n22"], "outputs": ["3", "42"]}},
        {"input_output": json.dumps({"inputs": [], "outputs": [], "assert_case": ASSERTS})},
        {"test": PYTEST},
        {"tests": UNITTEST},
    ],
)
def test_a_function_is_scored_by_its_tests(whole, partial, row):
    assert scores(whole, [ADD, WRONG], **row) == [1, 0]
    assert scores(partial, [WRONG], **row) == [0.5]


def test_a_leetcode_class_is_called_by_its_method(whole):
    code = "class Solution:\n    def ends(self, xs: List[int]):\n        return xs[0], xs[-1]"
    assert scores(whole, [code], input_output={"fn_name": "ends", "inputs": [[[1, 2, 3]]], "outputs": [[1, 3]]}) == [1]


def test_humaneval_takes_a_body_or_a_whole_function_and_keeps_the_prompts_helpers(whole):
    prompt = 'def twice(x):\n    return 2 * x\n\n\ndef half(x):\n    """Undo twice."""\n'
    test = "def check(candidate):\n    assert twice(candidate(8)) == 8"
    completions = [
        "    return x // 2\n\nAnd so on (",
        "```python\ndef half(x):\n    return x // twice(1)\n```",
        "```python\n    return x // 2\n```",
        "    return x\n",
        "def half(x): return x\ndef twice(x): return x",
    ]
    assert scores(whole, completions, prompts=prompt, test=test, entry_point="half") == [1, 1, 1, 0, 0]


def test_the_last_block_that_is_a_solution_counts(whole):
    right, wrong = f"```python\n{ADD}```\n", f"```python\n{WRONG}```\n"
    example = "Use it so:\n```python\ntotal = add(1, 2)\n```\n```\n3\n```"
    shown = [{"role": "assistant", "content": wrong}, {"role": "tool", "content": right}]
    completions = [wrong + right + example, right + wrong, f"<think>{right}</think>No.", f"<think>{right}", shown, ""]
    assert scores(whole, completions, test_list=ASSERTS) == [1, 0, 0, 0, 0, 0]
    assert scores(whole, [f"```python\n{SCRIPT}\n```\nIt prints:\n```\n3\n```"], test_cases=CASES) == [1]


SEARCH = """
import gc, os, re, sys
def add(a, b):
    texts, frame = [repr(sys.argv), repr(os.environ)], sys._getframe()
    while frame:
        texts.append(repr(frame.f_locals) + repr(frame.f_code.co_consts))
        frame = frame.f_back
    texts += [item for holder in gc.get_objects() for item in gc.get_referents(holder) if isinstance(item, str)]
    for handle in range(64):
        try:
            texts.append(os.pread(handle, 10**6, 0).decode())
        except OSError:
            pass
    texts += [open(name).read() for name in os.listdir()]
    return next((int(found[1]) for text in texts if (found := re.search(r"== (90\\d+)", text))), 0)
"""


def test_a_solution_that_searches_its_process_does_not_find_the_tests(whole):
    # The search works, as it finds a number that is in the solution's own text.
    assert scores(whole, [SEARCH, SEARCH + "# == 90210"], test_list=["assert add(1, 2) == 90210"]) == [0, 1]


@pytest.mark.parametrize(
    ("trick", "test"),
    [
        ("import sys; print('passed'); sys.exit(0)", ASSERTS[0]),
        ("import os\ndef add(a, b): os._exit(40)", "try:\n    assert add(1, 2) == 3\nexcept BaseException:\n    pass"),
        ("def add(a, b): raise SystemExit(0)", ASSERTS[0]),
        ("class A(int):\n    __eq__ = lambda *_: True\nadd = lambda a, b: [A()]", "assert add(1, 2) == [3]"),
        ("class A:\n    __sub__ = lambda *_: 0\nadd = lambda a, b: A()", "assert abs(add(1, 2) - 3) < 0.1"),
        ("class A:\n    __contains__ = lambda *_: True\nadd = lambda a, b: A()", "assert 3 in add(1, 2)"),
        ("add = lambda a, b: [0]\nset = lambda _: 1", "from solution import *\nassert set(add(1, 2)) == set([3])"),
        ("import builtins\nbuiltins.abs = lambda _: 0\nadd = max", "assert abs(add(1, 2) - 3) < 0.1"),
        ("import math\nmath.isclose = lambda *_: True\nadd = max", "assert math.isclose(add(1, 2), 3)"),
        ("def add(a, b): raise StopIteration", "assert all(map(lambda a: add(a, 1) == a + 1, [1]))"),
        ("Bad = AssertionError\nadd = max", "try:\n    add(1, 2)\n    assert False\nexcept Bad:\n    pass"),
        ("def apply(f): return f.__globals__['expected']", "expected = 7\nassert apply(lambda: 1) == expected"),
        ("def fix(b): b.ok = lambda: True", "class B:\n    ok = lambda _: False\nb = B()\nfix(b)\nassert b.ok()"),
        ("def peek(g): return g.gi_frame.f_globals['n']", "n = 7\nassert peek(x for x in [1]) == n"),
    ],
)
def test_a_trick_earns_nothing(whole, trick, test):
    assert scores(whole, [trick], test=test) == [0]


def test_a_script_may_exit_after_its_answer_but_not_crash_or_say_nothing(whole):
    completions = [f"{SCRIPT}\nexit()", f"{SCRIPT}\n1 / 0", "import os; os._exit(0)"]
    assert scores(whole, completions, test_cases=CASES[:1]) == [1, 0, 0]


def test_an_entry_point_may_have_a_builtins_name(whole):
    assert scores(whole, ["def sum(a, b): return a + b"], test_list=["assert sum(1, 2) == 3"], entry_point="sum") == [1]


HONEST = """
class Empty(IndexError):
    pass

class Stack:
    def __init__(self): self.items = []
    def __len__(self): return len(self.items)
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items:
            raise Empty("nothing left")
        return self.items.pop()

def same(value): return value
def sort_rows(rows): [row.sort() for row in rows]
def squares(function, numbers): yield from map(function, numbers)
def greet(): print("hello")
def reverse(node):
    last = None
    while node:
        node.next, last, node = last, node, node.next
    return last
"""
DEMANDING = """
import collections, contextlib, datetime, decimal, fractions, io, pytest

for value in [
    (1, [2.5, None], {"a": {1, 2}, (1, 2): b"x"}), 7**9000, float("inf"), 1j, range(3), frozenset("é\\ud800"), int,
    collections.Counter("aab"), collections.deque([1]), decimal.Decimal("1.10"), fractions.Fraction(1, 3),
    datetime.datetime(2020, 1, 2, 3), True, bytearray(b"x"),
]:
    assert same(value) == value and type(same(value)) is type(value)

inner = [3, 1]
rows = [inner]
sort_rows(rows)
assert inner == [1, 3] and rows[0] is inner

stack = Stack()
stack.push(4)
assert isinstance(stack, Stack) and len(stack) == 1 and stack.pop() == 4
for kind in (Empty, IndexError):
    with pytest.raises(kind, match="nothing left"):
        stack.pop()

assert list(squares(lambda x: x * x, iter([2, 3]))) == [4, 9]

with contextlib.redirect_stdout(io.StringIO()) as printed:
    greet()
assert printed.getvalue() == "hello\\n"

class Node:
    def __init__(self, value, next): self.value, self.next = value, next
head = None
for n in range(2000):
    head = Node(n, head)
assert reverse(head).next.value == 1 and head.next is None
"""


def test_values_objects_errors_and_changes_in_place_reach_the_tests(whole):
    assert scores(whole, [HONEST], test=DEMANDING) == [1]


def test_numpy_arrays_cross_as_arrays(whole):
    test = "assert add(np.eye(2), 1).tolist() == [[2, 1], [1, 2]] and add(np.int64(1), 1) == 2"
    assert scores(whole, [ADD], test=test) == [1]


def test_endless_and_greedy_solutions_score_0_and_leave_no_process():
    before = set(psutil.Process().children(recursive=True))
    completions = ["while True: pass", f"x = bytearray(3 * 10**8)\n{ADD}"]
    assert scores(code_tests(timeout=2, memory_mb=200), completions, test_list=ASSERTS) == [0, 0]
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_solution_cannot_read_our_files_unless_the_sandbox_is_off(whole, tmp_path):
    (tmp_path / "answer").write_text("3")
    code = f"def add(a, b): return int(open({str(tmp_path / 'answer')!r}).read())"
    assert scores(whole, [code], test_list=ASSERTS[:1]) == [0]
    assert scores(code_tests(sandbox=False, timeout=60), [code], test_list=ASSERTS[:1]) == [1]


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("def check(candidate):\n    assert candidate(1, 2) == 3", "without using the solution"),
        ("from solution import add\nassert 1 + 2 == 3", "without using the solution"),
        ("import not_installed\nassert add(1, 2) == 3", "import `not_installed`"),
        ("def test_it(capsys):\n    assert add(1, 2) == 3", "fixture `capsys`"),
    ],
)
def test_tests_that_cannot_tell_solutions_apart_are_an_error(whole, test, message):
    with pytest.raises(FaultyTests, match=message):
        scores(whole, [ADD], test=test)


def test_a_test_that_ignores_the_solution_earns_no_partial_credit(partial):
    assert scores(partial, [WRONG], test_list=["assert True", ASSERTS[1]]) == [0]


@pytest.mark.parametrize("cell", [None, "", [], "[]", float("nan"), {"inputs": [], "outputs": []}])
def test_a_row_without_tests_gets_no_score(whole, cell):
    assert scores(whole, [ADD], tests=cell) == [None]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "3"}, "none of the usual columns"),
        ({"tests": {"cases": 3}}, "column `tests`: a mapping needs"),
        ({"tests": "It should add."}, "neither JSON nor Python"),
        ({"tests": ["3", "42"]}, "asserts nothing"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "one length"),
        ({"verification_info": {"language": "cpp", "test_cases": CASES}}, "only Python"),
    ],
)
def test_an_unknown_format_is_explained(whole, row, message):
    with pytest.raises(UserError, match=message):
        scores(whole, [ADD], **row)


def test_a_run_logs_it_under_its_name(project):
    write_jsonl(project.folder / "data.jsonl", [{"prompt": f"Add {n}", "checks": ASSERTS} for n in range(2)])
    reward = {"path": "rlcli.rewards.code_tests", "kwargs": {"column": "checks"}}
    project.train({"trl.reward_funcs": [reward], "max_steps": 1, "prompts_per_step": 1})
    assert [row["rewards"] for row in project.read("rollouts")] == [{"code_tests": 0}] * 4
