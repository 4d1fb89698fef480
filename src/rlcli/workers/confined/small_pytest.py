"""What tests get for `import pytest`, and the runner of named tests.

pytest itself need not be installed, and would take longer to start than most tests take to run.
"""

import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CoroutineType, GeneratorType, SimpleNamespace
from typing import Any, NoReturn

from .channel import UNSUPPORTED

Test = Any  # A function, on which marks are kept as attributes.


class Failed(BaseException):
    """As in pytest, `except Exception` does not catch it."""


class Skipped(BaseException):
    pass


def unsupported(cause: str) -> NoReturn:
    """Such tests would fail every solution, which must not pass for a score of 0."""
    os.write(2, f"\n{cause}\n".encode())
    os._exit(UNSUPPORTED)


def __getattr__(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    unsupported(f"they use `pytest.{name}`, which is not supported")


def main(*arguments: Any, **options: Any) -> int:
    """The named tests are run afterwards in any case."""
    return 0


def fail(reason: str = "", **options: Any) -> NoReturn:
    raise Failed(reason)


def skip(reason: str = "", **options: Any) -> NoReturn:
    raise Skipped(reason)


def raises(expected: Any, *function: Any, match: str = "", **options: Any) -> Any:
    if not function:
        return _raising(expected, match)
    with _raising(expected, match) as caught:
        function[0](*function[1:], **options)
    return caught


@contextmanager
def _raising(expected: Any, match: str) -> Iterator[SimpleNamespace]:
    caught = SimpleNamespace()
    try:
        yield caught
    except expected as error:
        caught.value, caught.type = error, type(error)
        if not re.search(match, str(error)):
            fail("the message does not match")
    else:
        fail("nothing was raised")


class approx:
    def __init__(self, expected: Any, rel: float | None = None, abs: float | None = None, nan_ok: bool = False) -> None:
        self._expected = expected
        self._absolute = 1e-12 if abs is None else abs
        self._relative = rel or 0.0
        if rel is None and abs is None:
            self._relative = 1e-6
        self._accepts_nan = nan_ok

    __array_ufunc__ = None  # So that an array leaves the comparison to this class.

    def __eq__(self, actual: object) -> bool:
        return self._is_near(actual, self._expected)

    def _is_near(self, actual: Any, expected: Any) -> bool:
        if "numpy" in sys.modules:
            array = sys.modules["numpy"].ndarray
            actual, expected = (side.tolist() if isinstance(side, array) else side for side in (actual, expected))
        if isinstance(expected, dict):
            has_the_keys = isinstance(actual, dict) and actual.keys() == expected.keys()
            return has_the_keys and all(self._is_near(actual[key], expected[key]) for key in expected)
        if isinstance(expected, list | tuple):
            has_the_length = isinstance(actual, list | tuple) and len(actual) == len(expected)
            return has_the_length and all(map(self._is_near, actual, expected))
        if actual == expected:
            return True
        try:
            if not math.isfinite(abs(expected)):
                return self._accepts_nan and math.isnan(expected) and math.isnan(actual)
            return bool(abs(actual - expected) <= max(self._relative * abs(expected), self._absolute))
        except TypeError:
            return False


def fixture(function: Test = None, **options: Any) -> Any:
    if options.get("params") or options.get("autouse"):
        unsupported("they use a fixture with `params` or `autouse`, which is not supported")
    if function is None:
        return fixture
    function.is_fixture = True
    return function


class _Marks:
    def parametrize(self, names: Any, rows: Any, **options: Any) -> Callable[[Test], Test]:
        if isinstance(names, str):
            names = names.replace(",", " ").split()
            if len(names) == 1:
                rows = [[value] for value in rows]
        cases = [dict(zip(names, row, strict=True)) for row in rows]

        def marked(test: Test) -> Test:
            test.parameters = [*getattr(test, "parameters", ()), cases]
            return test

        return marked

    def skipif(self, condition: Any, **options: Any) -> Callable[[Test], Test]:
        def marked(test: Test) -> Test:
            if condition:
                test.is_skipped = True
            return test

        return marked

    def __getattr__(self, name: str) -> Any:
        """`skip` and `xfail` leave a test out, and other marks change nothing. Any may be used without a call."""
        marked = self.skipif(name in ("skip", "xfail"))

        def mark(*arguments: Any, **options: Any) -> Any:
            if len(arguments) == 1 and callable(arguments[0]):
                return marked(arguments[0])
            return marked

        return mark


mark = _Marks()


def run_test(name: str, namespace: dict[str, Any]) -> None:
    """Run `function` or `Class.method`, and raise if it fails."""
    class_name, _, function_name = name.rpartition(".")
    owner: Any = namespace.get(class_name)
    unittest = sys.modules.get("unittest")
    if unittest and owner and issubclass(owner, unittest.TestCase):
        result = unittest.TestSuite([owner(function_name)]).run(unittest.TestResult())
        if not result.wasSuccessful():
            fail(name)
        return

    function = getattr(owner, function_name) if owner else namespace[function_name]
    if hasattr(function, "is_skipped") or hasattr(owner, "is_skipped") or hasattr(function, "is_fixture"):
        return
    for rows in itertools.product(*getattr(owner, "parameters", ()), *getattr(function, "parameters", ())):
        values = {key: value for row in rows for key, value in row.items()}
        test, fixtures = function, namespace
        if owner:
            instance = owner()
            test = getattr(instance, function_name)
            fixtures = namespace | {key: getattr(instance, key) for key in dir(owner) if not key.startswith("__")}
            for setup in ("setup_class", "setup_method"):
                if hasattr(instance, setup):
                    _call(getattr(instance, setup), {"method": test}, fixtures)
        with suppress(Skipped):
            if isinstance(_call(test, values, fixtures), CoroutineType | GeneratorType):
                unsupported(f"`{name}` is asynchronous or a generator, which is not supported")


def _call(function: Test, values: dict[str, Any], fixtures: dict[str, Any]) -> Any:
    """Call it with the parameters and fixtures that it names. `values` keeps each fixture for the rest of the test."""
    import inspect  # Slow, and most tests are plain asserts that never come here.

    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if hasattr(function, "patchings"):  # `mock.patch` passes these itself.
        names = [name for name in names if name in values]
    for name in names:
        if name in values:
            continue
        if not hasattr(fixtures.get(name), "is_fixture"):
            unsupported(f"they need the fixture `{name}`, which they do not define")
        values[name] = _call(fixtures[name], values, fixtures)
        if inspect.isgeneratorfunction(fixtures[name]):
            values[name] = next(values[name])
    return function(**{name: values[name] for name in names})
