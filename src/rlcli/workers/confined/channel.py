"""One end of the pipes between a solution and its tests: requests, replies, and handles to the other end's objects."""

import builtins
import json
import os
from collections.abc import Callable
from typing import Any, NoReturn

from .values import Json, Table

# The exit statuses of the tests' process. Python itself ends with none of them, so no accident reads as a pass.
PASSED, FAILED, UNUSED, UNSUPPORTED = range(40, 44)


def fail() -> NoReturn:
    """End the process, which no `except` or `finally` in a test can prevent."""
    os._exit(FAILED)


class Handle:
    """An object at the other end.

    Comparisons, arithmetic and truth are never forwarded, or a solution would decide its own tests. A handle equals
    only itself, and is true as any plain object is.
    """

    __slots__ = ("_handle_channel", "_handle_number")

    def __init__(self, channel: "Channel", number: int) -> None:
        object.__setattr__(self, "_handle_channel", channel)
        object.__setattr__(self, "_handle_number", number)

    def __getattr__(self, name: str) -> Any:
        # Libraries trust special attributes. NumPy takes a memory address from `__array_interface__`.
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return self._handle_channel.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._handle_channel.ask("setattr", self, name, value)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._handle_channel.ask("call", self, arguments, options)

    def __iter__(self) -> Any:
        iterator = self._handle_channel.ask("iter", self)
        if not isinstance(iterator, Handle):
            fail()
        return iterator

    def __next__(self) -> Any:
        return self._handle_channel.ask("next", self)

    def __len__(self) -> Any:
        return self._handle_channel.ask("len", self)

    def __getitem__(self, key: Any) -> Any:
        return self._handle_channel.ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._handle_channel.ask("setitem", self, key, value)

    def __str__(self) -> Any:
        return self._handle_channel.ask("str", self)

    def __repr__(self) -> Any:
        return self._handle_channel.ask("repr", self)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, Handle) and self._handle_channel.ask("isinstance", instance, self) is True

    def __bool__(self) -> bool:
        return True


def call(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return function(*arguments, **options)


class Channel:
    """`operations` are all that the other end may do here, and only to objects that it has been given."""

    def __init__(self, read_handle: int, write_handle: int, operations: dict[str, Callable[..., Any]]) -> None:
        self._reader = os.fdopen(read_handle)
        self._writer = os.fdopen(write_handle, "w")
        self._operations = operations
        self._lent: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._borrowed: dict[int, Any] = {}

    def ask(self, operation: str, *arguments: Any) -> Any:
        table = Table(self)
        try:
            self._send("request", operation, table.pack(arguments))
            # Before it replies, the other end may call a function that it was given.
            while (message := self._receive())[0] == "request":
                self._answer(*message[1:])
            outcome, packed, printed = message
            result = table.unpack(packed)
            print(printed, end="")
            if outcome == "returned":
                return result
            error = _error_from(*result)
        except BaseException:  # The other end has died, or has sent something that is not a reply.
            fail()
        if isinstance(error, StopIteration) and operation != "next":
            raise RuntimeError("the call raised StopIteration")  # It would quietly end a test's `map` over its cases.
        raise error

    def serve(self) -> NoReturn:
        while True:
            self._answer(*self._receive()[1:])

    def printed(self) -> str:
        """What the other end should print as its own, so that a test can capture it."""
        return ""

    def _answer(self, operation: str, packed: Json) -> None:
        table = Table(self)
        arguments = table.unpack(packed)
        function = self._operations[operation]
        try:
            outcome, result = "returned", function(*arguments)
        except Exception as error:
            kind = type(error)
            is_builtin = getattr(builtins, kind.__name__, None) is kind
            outcome, result = "raised", (kind.__name__ if is_builtin else kind, error.args, str(error))
        self._send(outcome, table.pack(result), self.printed())

    def _send(self, *message: Json) -> None:
        self._writer.write(json.dumps(message) + "\n")
        self._writer.flush()

    def _receive(self) -> Json:
        return json.loads(self._reader.readline())

    def is_record(self, value: Any) -> bool:
        return False

    def new_record(self, class_name: str) -> Any:
        raise TypeError("only the tests send records")

    def encode_object(self, value: Any) -> Json:
        if type(value) is Handle:
            return ["yours", value._handle_number]
        number = self._numbers.setdefault(id(value), len(self._numbers))
        self._lent[number] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(parent for parent in value.__bases__ if issubclass(parent, BaseException))
            if value.__module__ == "builtins":
                return ["error class", number, value.__name__, value.__name__]
            if base.__module__ == "builtins":
                return ["error class", number, value.__name__, base.__name__]
            return ["error class", number, value.__name__, self.encode_object(base)]
        return ["mine", number]

    def decode_object(self, tag: str, parts: list[Json]) -> Any:
        number = parts[0]
        if tag == "yours":
            return self._lent[number]
        if number in self._borrowed:
            return self._borrowed[number]
        if tag == "error class":
            # `except` needs a real class. It is always a new one, so it cannot catch a test's own AssertionError.
            _, name, base = parts
            if isinstance(base, list):
                base = self.decode_object(base[0], base[1:])
            self._borrowed[number] = type(name, (_error_class(base),), {})
        else:
            self._borrowed[number] = Handle(self, number)
        return self._borrowed[number]


def _error_class(kind: Any) -> type[Exception]:
    """Never SystemExit or the like, with which a solution could end its tests."""
    if isinstance(kind, str):
        kind = getattr(builtins, kind)
    if not isinstance(kind, type) or not issubclass(kind, Exception):
        raise TypeError("not an exception")
    return kind


def _error_from(kind: Any, arguments: tuple[Any, ...], text: str) -> Exception:
    error = _error_class(kind)(*arguments)
    if str(error) == text:
        return error
    return _error_class(kind)(text)  # The original class had a `__str__` of its own.
