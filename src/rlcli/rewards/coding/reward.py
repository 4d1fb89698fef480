"""Score a solution by its row's tests, which never enter the process where the solution runs.

What a script prints is compared out here. Other tests run in a second sandbox, and call the solution through pipes.
"""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial as bound
from tempfile import TemporaryFile
from typing import Any

from rlcli.rewards.builtin import Completion, Scores
from rlcli.rewards.coding.extraction import solution_in
from rlcli.rewards.coding.formats import USUAL_COLUMNS, CallTest, CodeTest, StdinTest, Suite, Test, read_suite
from rlcli.system.errors import UserError, did_you_mean
from rlcli.workers.confined.channel import PASSED, UNSUPPORTED, UNUSED
from rlcli.workers.sandbox import FILE_BYTES, Sandbox, file_with, open_sandbox

OTHER_ARGUMENTS = ("prompts", "entry_point", "fn_name", "test_imports", "test_setup_code")
# Problems that name a function to call come from sites whose starter code takes these for granted.
USUAL_IMPORTS = """
from typing import *
from collections import Counter, OrderedDict, defaultdict, deque
import bisect, collections, functools, heapq, itertools, math, re, string
"""


class FaultyTests(Exception):
    """A mistake in one row. It is no UserError, so that the run names the row and `rewards.on_error` applies."""


def code_tests(
    column: str | None = None, timeout: float = 10, memory_mb: int = 1024, partial: bool = False, sandbox: bool = True
) -> Callable[..., Scores]:
    """1 if the completion's Python code passes all of the row's tests, or with `partial`, the share that it passes."""
    runner = open_sandbox("`code_tests`", timeout, memory_mb, is_confined=sandbox)

    def reward(completions: list[Completion], **columns: Any) -> Scores:
        _check_column(column, columns)
        read = {name: columns[name] for name in [*_test_columns(column), *OTHER_ARGUMENTS] if name in columns}
        codes, suites = [], []
        last_row, suite = None, None
        for index, completion in enumerate(completions):
            row = {name: values[index] for name, values in read.items()}
            if row != last_row:  # A group's completions are adjacent, and its tests may be megabytes of JSON.
                last_row, suite = row, read_suite(row, column)
            suites.append(suite)
            codes.append(solution_in(completion, row.get("prompts", ""), suite) if suite else "")

        # More threads than cores would make a solution's time depend on the others'.
        pool = ThreadPoolExecutor(_usable_cores())
        try:
            return list(pool.map(bound(_score, runner, partial), codes, suites))
        finally:
            pool.shutdown(cancel_futures=True)

    return reward


def _test_columns(column: str | None) -> list[str]:
    return [column] if column else [name for names in USUAL_COLUMNS for name in names]


def _check_column(column: str | None, columns: dict[str, Any]) -> None:
    if any(name in columns for name in _test_columns(column)):
        return
    cause = f"the data has none of the usual columns for tests ({', '.join(_test_columns(None))})."
    if column:
        cause = f"the data has no column `{column}`.{did_you_mean(column, columns)}"
    raise UserError(f"{cause} Name the tests' column with `kwargs: {{column: ...}}`.")


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _score(sandbox: Sandbox, is_partial: bool, code: str, suite: Suite | None) -> float | None:
    if suite is None:
        return None
    if not code.strip():
        return 0.0
    runs = [[test] for test in suite.tests] if is_partial else _fewest_runs(suite.tests)
    outcomes = []
    for tests in runs:
        if isinstance(tests[0], StdinTest):
            passed: bool | None = _prints_the_output(sandbox, code, tests[0])
        else:
            passed = _passes(sandbox, code, suite, tests)
        if passed is False and not is_partial:
            return 0.0
        if passed is not None:
            outcomes.append(passed)
    if not outcomes:
        raise FaultyTests(
            "This row's tests pass without using the solution. Make them call it, and if its name is that of a builtin "
            "or a standard module, give the name in a column `entry_point`."
        )
    return sum(outcomes) / len(outcomes)


def _fewest_runs(tests: list[Test]) -> list[list[Test]]:
    """A script reads its input only once, but calls and asserts can share their processes."""
    runs: list[list[Test]] = [[test] for test in tests if isinstance(test, StdinTest)]
    for kind in (CallTest, CodeTest):
        together: list[Test] = [test for test in tests if type(test) is kind]
        if together:
            runs.append(together)
    return runs


def _prints_the_output(sandbox: Sandbox, code: str, test: StdinTest) -> bool:
    with file_with(code) as program, file_with(test.input) as given, TemporaryFile() as output:
        with sandbox.started("script", [program.fileno()], stdin=given, stdout=output) as process:
            status = sandbox.status_of(process)
        output.seek(0)
        printed = output.read(FILE_BYTES).decode(errors="replace")
    return status == 0 and _trimmed_lines(printed) == _trimmed_lines(test.output)


def _trimmed_lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]


def _passes(sandbox: Sandbox, code: str, suite: Suite, tests: Sequence[Test]) -> bool | None:
    """None if the tests passed without using the solution."""
    calls = [[test.function, test.arguments, test.accepted] for test in tests if isinstance(test, CallTest)]
    scripts: dict[str, list[str]] = {}
    for test in tests:
        if isinstance(test, CodeTest):
            scripts.setdefault(test.code, []).extend(test.names)
    job = {
        "calls": calls,
        "scripts": scripts,
        "setup": suite.setup,
        "stub": suite.stub,
        "entry_point": suite.entry_point,
    }
    pieces = [USUAL_IMPORTS if calls else suite.stub, code]

    with ExitStack() as stack:
        errors = stack.enter_context(TemporaryFile())
        solution = stack.enter_context(file_with(json.dumps(pieces)))
        testing = stack.enter_context(file_with(json.dumps(job)))
        # Our own ends close once both have started, or the tests would never see that the solution has died.
        with ExitStack() as pipes:
            from_tests, to_solution = _pipe(pipes)
            from_solution, to_tests = _pipe(pipes)
            stack.enter_context(sandbox.started("solution", [from_tests, to_tests], stdin=solution))
            started = sandbox.started("testing", [from_solution, to_solution], stdin=testing, stderr=errors)
            process = stack.enter_context(started)
        status = sandbox.status_of(process)
        if status == UNSUPPORTED:
            errors.seek(0)
            cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise FaultyTests(f"This row's tests cannot run: {cause}. Change the tests, or leave the row out.")
    return None if status == UNUSED else status == PASSED


def _pipe(stack: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        stack.callback(os.close, end)
    return ends
