"""A row's tests, from the forms in which code datasets store them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rlcli.data.cells import cell_text
from rlcli.system.errors import UserError

# The first entry for which a row has tests is used. The columns within an entry are used together.
USUAL_COLUMNS = (
    ("verification_info",),
    ("input_output",),
    ("test_cases",),
    ("public_tests", "private_tests", "generated_tests"),
    ("test_list",),
    ("test",),
    ("tests",),
    ("unit_tests",),
    ("test_code",),
)
_CAN_FAIL = re.compile(r"assert|raise|fail|exit")
_NOT_PARSED = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class StdinTest:
    input: str
    output: str


@dataclass(frozen=True)
class CallTest:
    function: str
    arguments: list[Any]
    accepted: list[Any]  # Any one of these results passes.


@dataclass(frozen=True)
class CodeTest:
    code: str
    names: tuple[str, ...] = ()  # The test functions and methods to run after the code itself.


Test = StdinTest | CallTest | CodeTest


@dataclass(frozen=True)
class Suite:
    tests: list[Test]
    setup: str = ""
    entry_point: str = ""
    stub: str = ""  # A prompt that is itself the start of the solution, as in HumanEval.

    def wanted_names(self) -> set[str]:
        """The names that the tests use and do not define, of which a solution must define some."""
        used, defined = set(re.findall(r"\w+", self.entry_point)), set()
        for test in self.tests:
            if isinstance(test, CallTest):
                used |= {test.function, "Solution"}
        for code in {self.setup, *(test.code for test in self.tests if isinstance(test, CodeTest))}:
            for node in ast.walk(_parsed(code)):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    defined.add(node.name)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    defined.add(node.id)
                elif isinstance(node, ast.Name):
                    used.add(node.id)
                elif isinstance(node, ast.Attribute):
                    used.add(node.attr)
        return used - defined


class _UnknownFormat(Exception):
    pass


def read_suite(row: dict[str, Any], column: str | None) -> Suite | None:
    """None for a row without tests."""
    entry_point = cell_text(row.get("entry_point"))
    for columns in USUAL_COLUMNS if column is None else [(column,)]:
        tests = [test for name in columns for test in _column_tests(row, name)]
        if tests:
            tests = [_with_check_called(test, entry_point) for test in tests]
            return Suite(tests, _setup(row), entry_point, _stub(row.get("prompts"), entry_point))
    return None


def _column_tests(row: dict[str, Any], column: str) -> list[Test]:
    try:
        return _tests(row.get(column), cell_text(row.get("fn_name")))
    except _UnknownFormat as error:
        raise UserError(
            f"`code_tests` cannot read the column `{column}`: {error}. It holds {row[column]!r:.200}. Give it Python "
            "test code, a list of asserts, or a mapping with `inputs` and `outputs`, or name another `column`."
        ) from None


def _tests(cell: Any, function: str) -> list[Test]:
    cell = _decoded(cell)
    if isinstance(cell, dict):
        return _mapping_tests({key: value for key, value in cell.items() if value is not None}, function)
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return _code_tests(cell)
    if isinstance(cell, list) and all(isinstance(item, dict) for item in cell):
        return [test for item in cell for test in _tests(item, function)]
    if not cell_text(cell):
        return []
    if isinstance(cell, str):
        return _code_tests([cell])
    raise _UnknownFormat("these are not tests in a known format")


def _decoded(cell: Any) -> Any:
    """A cell may hold a list or a mapping as JSON, or as Python prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{", "null")):
        for decode in (json.loads, ast.literal_eval):
            with suppress(*_NOT_PARSED):
                return decode(cell.strip())
    return cell


def _mapping_tests(cell: dict[str, Any], function: str) -> list[Test]:
    function = cell.get("fn_name") or function
    if not str(cell.get("language") or "python").lower().startswith("py"):
        raise _UnknownFormat(f"the tests are for {cell['language']}, and only Python can be run")
    if not function and (cell.get("testtype") == "functional" or cell.get("type") == "function_call"):
        raise _UnknownFormat("the tests call a function, but no `fn_name` says which")
    if asserts := _tests(cell.get("assert_case"), function):
        return asserts
    if "test_cases" in cell:
        return _tests(cell["test_cases"], function)
    if {"inputs", "outputs"} <= cell.keys():
        return _paired(_decoded(cell["inputs"]), _decoded(cell["outputs"]), function)
    if {"input", "output"} <= cell.keys():
        if isinstance(cell["input"], list) and not function:
            return _paired(cell["input"], cell["output"], function)
        return _paired([cell["input"]], [cell["output"]], function)
    if cell.keys() <= {"language", "fn_name", "assert_case"}:
        return []
    raise _UnknownFormat("a mapping needs `test_cases`, or `inputs` and `outputs`, or `input` and `output`")


def _paired(inputs: Any, outputs: Any, function: str) -> list[Test]:
    if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
        raise _UnknownFormat("the inputs and the outputs must be lists of one length")
    if not function:
        return list(map(StdinTest, map(_lines, inputs), map(_lines, outputs)))
    # APPS and TACO put each result of some problems in a list of its own, and do not say of which.
    may_be_wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    tests: list[Test] = []
    for arguments, output in zip(inputs, outputs, strict=True):
        accepted = [output, output[0]] if may_be_wrapped else [output]
        if isinstance(arguments, str):
            arguments, accepted = _from_json_lines(arguments, output)
        if not isinstance(arguments, list):
            raise _UnknownFormat("with `fn_name`, each input must be a list of arguments")
        tests.append(CallTest(function, arguments, accepted))
    return tests


def _from_json_lines(arguments: str, output: Any) -> tuple[list[Any], list[Any]]:
    try:
        values = [json.loads(line) for line in arguments.split("\n") if line.strip()]
        return values, [json.loads(output) if isinstance(output, str) else output]
    except ValueError:
        raise _UnknownFormat("with `fn_name`, text must have one JSON value on each line") from None


def _lines(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_lines, value))
    if not isinstance(value, str | int | float):
        raise _UnknownFormat("without `fn_name`, inputs and outputs must be text")
    return str(value)


def _code_tests(pieces: list[str]) -> list[Test]:
    """A piece that cannot fail, such as an import, is no test, and goes before each of the later ones."""
    tests: list[Test] = []
    preamble = ""
    for piece in filter(str.strip, pieces):
        try:
            tree = _parsed(piece)
        except _NOT_PARSED as error:
            raise _UnknownFormat(f"the text is neither JSON nor Python ({error})") from None
        if not _CAN_FAIL.search(piece):
            preamble += f"{piece}\n"
        elif names := _test_names(tree):
            tests += [CodeTest(preamble + piece, (name,)) for name in names]
        else:
            tests.append(CodeTest(preamble + piece))
    if preamble and not tests:
        raise _UnknownFormat("the text asserts nothing")
    return tests


def _test_names(tree: ast.Module) -> list[str]:
    """As pytest finds them, but without a helper such as `test_case(given, expected)` that the code calls itself."""
    called = _called_names(tree)
    names = []
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and _is_test_class(node):
            names += [f"{node.name}.{method.name}" for method in _test_functions(node.body)]
        for function in _test_functions([node]):
            if not (function.args.args and function.name in called):
                names.append(function.name)
    return list(dict.fromkeys(names))


def _is_test_class(node: ast.ClassDef) -> bool:
    return node.name.startswith("Test") or any("Test" in ast.unparse(base) for base in node.bases)


def _test_functions(body: list[ast.stmt]) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    functions = [node for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return [function for function in functions if function.name.startswith("test")]


def _called_names(tree: ast.Module) -> set[str]:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return {call.func.id for call in calls if isinstance(call.func, ast.Name)}


def _with_check_called(test: Test, entry_point: str) -> Test:
    """HumanEval defines `check(candidate)`, and leaves the call to whoever runs it."""
    if not isinstance(test, CodeTest) or not entry_point or not re.search(r"^def check\(", test.code, re.MULTILINE):
        return test
    if "check" in _called_names(_parsed(test.code)):
        return test
    return replace(test, code=f"{test.code}\ncheck({entry_point})\n")


def _setup(row: dict[str, Any]) -> str:
    pieces = []
    for column in ("test_imports", "test_setup_code"):
        cell = _decoded(row.get(column))
        code = "\n".join(map(str, cell)) if isinstance(cell, list) else cell_text(cell)
        try:
            _parsed(code)
        except _NOT_PARSED as error:
            raise UserError(f"the column `{column}` is not Python ({error}). Fix {code!r:.200}.") from None
        pieces.append(code)
    return "\n".join(pieces)


def _stub(prompt: Any, entry_point: str) -> str:
    """The prompt as code that runs, if it is Python that begins the entry point."""
    if isinstance(prompt, str) and entry_point and f"def {entry_point}(" in prompt:
        for code in (prompt, f"{prompt.rstrip()}\n    pass\n"):
            with suppress(*_NOT_PARSED):
                _parsed(code)
                return code
    return ""


def _parsed(code: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Many datasets have strings such as "\d".
        return ast.parse(code)
