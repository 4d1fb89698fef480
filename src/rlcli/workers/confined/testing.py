"""Run tests against a solution that lives in another process. The exit status is the verdict.

The tests and the expected values exist only here, so a solution has nothing to read or patch. It sees the arguments
of its calls, and all that it controls is what they return.
"""

import builtins
import importlib
import json
import os
import sys
from types import ModuleType
from typing import Any

from . import small_pytest
from .channel import PASSED, UNUSED, Channel, Handle, call, fail


class _TestsEnd(Channel):
    def __init__(self, read_handle: int, write_handle: int) -> None:
        # A solution may use a function or iterator that a test passes. Their attributes would lead it to the tests.
        super().__init__(read_handle, write_handle, {"call": call, "iter": iter, "next": next})
        self.was_used = False

    def ask(self, operation: str, *arguments: Any) -> Any:
        if operation not in ("load", "lookup"):
            self.was_used = True
        return super().ask(operation, *arguments)

    def lookup(self, name: str, error: type[Exception] = NameError) -> Any:
        found = self.ask("lookup", name)
        if type(found) is not list:
            fail()
        # Importing a function is not yet a use of it, but reading a constant is.
        if not found or not isinstance(found[0], Handle):
            self.was_used = True
        if not found:
            raise error(name)
        return found[0]

    def is_record(self, value: Any) -> bool:
        is_from_the_tests = type(value).__module__ in ("__main__", "tests")
        return is_from_the_tests and hasattr(value, "__dict__") and not callable(value)


class _Fallback(dict[str, Any]):
    """Where the tests' globals end: builtins, then standard modules, and only then the solution's names.

    It stands in for `__builtins__`, since a class body would skip a `__missing__` of the globals themselves.
    """

    def __init__(self, solution: _TestsEnd) -> None:
        super().__init__(vars(builtins))
        self._solution = solution

    def __missing__(self, name: str) -> Any:
        if name in sys.stdlib_module_names or name in ("pytest", "numpy", "solution"):
            return importlib.import_module(name)
        if name == "np":
            return importlib.import_module("numpy")
        if name.startswith("__"):
            raise KeyError(name)
        return self._solution.lookup(name, KeyError)


def _as_module(solution: _TestsEnd) -> ModuleType:
    def attribute(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return solution.lookup(name, AttributeError)

    module = ModuleType("solution")
    # `import *` brings in nothing, so that it cannot replace builtins. The fallback finds those names anyway.
    vars(module).update(__getattr__=attribute, __all__=[])
    return module


def _run_code(job: dict[str, Any], solution: _TestsEnd) -> None:
    sys.modules["solution"] = _as_module(solution)
    sys.modules["pytest"] = small_pytest
    if any("unittest" in code for code in job["scripts"]):
        vars(importlib.import_module("unittest"))["main"] = small_pytest.main

    module = sys.modules["tests"] = sys.modules["__main__"] = ModuleType("tests")
    namespace = vars(module)
    namespace["__builtins__"] = _Fallback(solution)

    # The prompt's helper functions are defined here too, so that the tests do not get the solution's copies.
    exec(compile(job["stub"], "<prompt>", "exec"), namespace)
    if job["entry_point"].isidentifier():
        namespace[job["entry_point"]] = solution.lookup(job["entry_point"])
    exec(compile(job["setup"], "<setup>", "exec"), namespace)

    for code, names in job["scripts"].items():
        # A script's `if __name__ == "__main__"` block is its test. Named tests are run one by one instead.
        namespace["__name__"] = "tests" if names else "__main__"
        try:
            exec(compile(code, "<tests>", "exec"), namespace)
        except SystemExit as ending:
            if ending.code:
                raise
        for name in names:
            small_pytest.run_test(name, namespace)


def _run_calls(job: dict[str, Any], solution: _TestsEnd) -> None:
    for name, arguments, accepted in job["calls"]:
        try:
            function = solution.lookup(name)
        except NameError:
            function = getattr(solution.lookup("Solution")(), name)
        if _as_in_json(function(*arguments)) not in map(_as_in_json, accepted):
            fail()


def _as_in_json(value: Any) -> Any:
    """The expected values were stored as JSON, which has no tuples, and only strings for keys."""
    if isinstance(value, list | tuple):
        return list(map(_as_in_json, value))
    if isinstance(value, dict):
        return {str(key): _as_in_json(item) for key, item in value.items()}
    return value


def main(read_handle: int, write_handle: int) -> None:
    job = json.load(sys.stdin)
    solution = _TestsEnd(read_handle, write_handle)
    try:
        solution.ask("load")
        if job["calls"]:
            _run_calls(job, solution)
        else:
            _run_code(job, solution)
    except ModuleNotFoundError as error:
        if error.name:  # An error that came from the solution has no name.
            small_pytest.unsupported(f"they import `{error.name}`, which is not installed")
        fail()
    except BaseException:
        fail()
    os._exit(PASSED if solution.was_used else UNUSED)
