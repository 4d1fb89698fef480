"""Values as tagged JSON, for the pipe between a solution and its tests.

Decoding builds only the standard types that are listed here, so the tests compare with Python's own `==`, and nothing
that a solution sends runs as code.

Mutable containers are numbered in a table that lasts for one call. The reply carries the whole table again, and the
caller refills its own objects from it. That copies back what was changed in place, and keeps aliases and cycles.
"""

import collections
import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

Json = Any

LARGEST_PLAIN_INTEGER = 2**63  # Python refuses to read very long decimal numbers.
DATA_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, dict)}
_SEQUENCES: dict[str, Any] = {"list": list, "deque": collections.deque, "bytearray": bytearray}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": collections.defaultdict,
}
_CONTAINERS = _SEQUENCES | _MAPPINGS | {"set": set}
_CONTAINER_NAMES = {kind: name for name, kind in _CONTAINERS.items()}

_DATE, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
# For each immutable type, the arguments that make an equal value. A module is imported only when it is needed.
_ARGUMENTS: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "builtins.slice": lambda value: [value.start, value.stop, value.step],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
    "datetime.date": lambda value: [getattr(value, name) for name in _DATE],
    "datetime.time": lambda value: [getattr(value, name) for name in _TIME],
    "datetime.datetime": lambda value: [getattr(value, name) for name in _DATE + _TIME],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "datetime.timezone": lambda value: [value.utcoffset(None)],
}


class Side(Protocol):
    """What one end of the pipe does with objects that are not plain data."""

    def is_record(self, value: Any) -> bool: ...

    def new_record(self, class_name: str) -> Any: ...

    def encode_object(self, value: Any) -> Json: ...

    def decode_object(self, tag: str, parts: list[Json]) -> Any: ...


class Table:
    """The mutable objects of one call. A record is an instance of a test's own class, which is sent as its fields."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._objects: list[Any] = []
        self._kinds: list[str] = []
        self._numbers: dict[int, int] = {}

    def pack(self, value: Any) -> Json:
        root = self._encode(value)
        # Encoding an object's contents may add further objects, which this loop then reaches.
        contents = [self._contents(item, kind) for item, kind in zip(self._objects, self._kinds, strict=True)]
        return [root, self._kinds, contents]

    def unpack(self, packed: Json) -> Any:
        root, kinds, contents = packed
        for kind in kinds[len(self._objects) :]:
            if kind in _CONTAINERS:
                self._add(_CONTAINERS[kind](), kind)
            else:
                self._add(self._side.new_record(kind.removeprefix("record ")), kind)
        for item, kind, content in zip(self._objects, self._kinds, contents, strict=True):
            self._refill(item, kind, list(map(self._decode, content)))
        return self._decode(root)

    def _add(self, item: Any, kind: str) -> Json:
        self._numbers[id(item)] = len(self._objects)
        self._objects.append(item)
        self._kinds.append(kind)
        return ["object", len(self._objects) - 1]

    def _contents(self, item: Any, kind: str) -> list[Json]:
        if kind in _MAPPINGS:
            item = item.items()
        elif kind not in _CONTAINERS:
            item = vars(item).items()
        return list(map(self._encode, item))

    def _refill(self, item: Any, kind: str, content: list[Any]) -> None:
        if kind in _SEQUENCES:
            item.clear()
            item.extend(content)
        elif kind == "set":
            item.clear()
            item.update(content)
        elif kind in _MAPPINGS:
            item.clear()
            item.update(dict(content))
        else:
            # A field must not hide a method, with which the tests may go on to check the object.
            fields = {name: value for name, value in content if not callable(getattr(type(item), name, None))}
            vars(item).clear()
            vars(item).update(fields)

    def _encode(self, value: Any) -> Json:
        """Types must match exactly, since a subclass may have behaviour that its data does not hold."""
        kind = type(value)
        if value is None or kind in (bool, float, str):
            return value
        if kind is int:
            return value if abs(value) < LARGEST_PLAIN_INTEGER else ["int", hex(value)]
        if id(value) in self._numbers:
            return ["object", self._numbers[id(value)]]
        if kind in _CONTAINER_NAMES:
            return self._add(value, _CONTAINER_NAMES[kind])
        if kind in (tuple, frozenset):
            return [kind.__name__, *map(self._encode, value)]
        if kind is bytes:
            return ["bytes", value.hex()]
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", kind.__name__, self._encode(tuple(value._fields)), *map(self._encode, value)]
        if kind is type and value in DATA_TYPES.values():
            return ["type", value.__name__]
        if (name := f"{kind.__module__}.{kind.__name__}") in _ARGUMENTS:
            return [name, *map(self._encode, _ARGUMENTS[name](value))]
        if numpy := sys.modules.get("numpy"):
            if kind is numpy.ndarray:
                return [
                    "ndarray",
                    value.dtype.str,
                    self._encode(value.shape),
                    *map(self._encode, value.ravel().tolist()),
                ]
            if issubclass(kind, numpy.generic):
                return self._encode(value.item())
        if self._side.is_record(value):
            return self._add(value, f"record {kind.__name__}")
        return self._side.encode_object(value)

    def _decode(self, data: Json) -> Any:
        if data is None or isinstance(data, bool | int | float | str):
            return data
        tag, *parts = data
        match tag:
            case "object":
                return self._objects[parts[0]]
            case "int":
                return int(parts[0], 16)
            case "bytes":
                return bytes.fromhex(parts[0])
            case "type":
                return DATA_TYPES[parts[0]]
            case "tuple":
                return tuple(map(self._decode, parts))
            case "frozenset":
                return frozenset(map(self._decode, parts))
            case "namedtuple":
                name, fields, *items = map(self._decode, parts)
                make: Any = collections.namedtuple
                return make(name, fields, rename=True)(*items)
            case "ndarray":
                dtype, shape, *items = map(self._decode, parts)
                return importlib.import_module("numpy").array(items, dtype).reshape(shape)
        if tag in _ARGUMENTS:
            module, _, name = tag.partition(".")
            return getattr(importlib.import_module(module), name)(*map(self._decode, parts))
        return self._side.decode_object(tag, parts)
