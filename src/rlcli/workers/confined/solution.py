"""Load a solution, and serve the calls that its tests make from another process."""

import io
import json
import operator
import sys
from types import ModuleType
from typing import Any

from .channel import Channel, call

MOST_PRINTED_CHARACTERS = 2**20


class _SolutionsEnd(Channel):
    def __init__(self, read_handle: int, write_handle: int, pieces: list[str]) -> None:
        operations: dict[str, Any] = {"load": self._load, "lookup": self._lookup, "call": call}
        operations |= {function.__name__: function for function in (getattr, setattr, iter, next, len, isinstance)}
        operations |= {"str": str, "repr": repr, "getitem": operator.getitem, "setitem": operator.setitem}
        super().__init__(read_handle, write_handle, operations)
        self._pieces = pieces
        self._module = sys.modules["solution"] = ModuleType("solution")
        self._output = sys.stdout = io.StringIO()
        self._record_classes: dict[str, type] = {}

    def _load(self) -> None:
        for code in self._pieces:
            exec(compile(code, "<solution>", "exec"), vars(self._module))

    def _lookup(self, name: str) -> list[Any]:
        """The value in a list, which is empty if there is no such name."""
        names = vars(self._module)
        return [names[name]] if name in names else []

    def printed(self) -> str:
        text = self._output.getvalue()[:MOST_PRINTED_CHARACTERS]
        self._output.seek(0)
        self._output.truncate()
        return text

    def new_record(self, class_name: str) -> Any:
        """A test's `ListNode` becomes the solution's `ListNode`, if it has one."""
        kind = vars(self._module).get(class_name)
        if not isinstance(kind, type) or not kind.__dictoffset__:
            kind = self._record_classes.setdefault(class_name, type(class_name, (), {}))
        return object.__new__(kind)


def main(read_handle: int, write_handle: int) -> None:
    _SolutionsEnd(read_handle, write_handle, json.load(sys.stdin)).serve()
