"""Functions, classes and datasets that a Python program gives in place of paths.

Each is taken out of the config before that is checked, and a name such as `<python correctness>` stands in for it. So
a config stays plain data, which can be written to a file.
"""

import os
import pickle
import sys
from collections.abc import Mapping
from typing import Any

from rlcli.config.origin import dotted, without_indices
from rlcli.config.yaml_file import KeyPath
from rlcli.system.errors import UserError, first_line

PREFIX = "<python "
DATASET_LISTS = ("datasets", "test_datasets", "warm_start.datasets")
FUNCTION_LISTS = ("trl.reward_funcs", "rollout.tools", *(f"{key}.reward_funcs" for key in DATASET_LISTS))
FACTORY = "trl.environment_factory"
PLAYERS = ("rollout.environment", "rollout.agent", FACTORY, *(f"{key}.environment" for key in DATASET_LISTS))
PLAIN_TYPES = str | int | float | None


def stands_for_an_object(path: str) -> bool:
    return path.startswith(PREFIX)


def no_longer_here(key: str, path: str) -> UserError:
    return UserError(
        f"`{key}`: `{path}` was an object in the Python program that started the run. Call rlcli from there with the "
        "same config, or put it in a file and give its path."
    )


class InMemory:
    """In its own process this is the object itself. Another process gets a copy, made by cloudpickle."""

    def __init__(self, key: str, value: object = None, pickled: bytes = b"", import_path: tuple[str, ...] = ()) -> None:
        self._key = key
        self._value = value
        self._pickled = pickled
        self._import_path = import_path or tuple(map(os.path.abspath, sys.path))

    def get(self) -> Any:
        if self._value is None:
            sys.path += [folder for folder in self._import_path if folder not in sys.path]
            try:
                self._value = pickle.loads(self._pickled)
            except Exception as error:  # Unpickling runs the user's code.
                cause = f"cannot be rebuilt in another process: {first_line(error)}"
                raise UserError(f"`{self._key}` {cause}. Put it in a file, and give its path.") from None
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        try:
            pickled = self._pickled or cloudpickle.dumps(self._value)
        except Exception as error:  # Pickling does too.
            raise UserError(
                f"`{self._key}` must be copied to another process, and cannot be: {first_line(error)}. Make such "
                "things inside the function, or in the `__init__` of a class that you pass."
            ) from None
        return InMemory, (self._key, None, pickled, self._import_path)

    def __deepcopy__(self, memo: object) -> "InMemory":
        return self


def without_objects(data: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, InMemory]]:
    """The config as plain data, and its objects by the names that stand in for them."""
    objects: dict[str, InMemory] = {}

    def name_for(value: Any, path: KeyPath) -> str:
        known = (name for name, other in objects.items() if other.get() is value)
        own = "dataset" if _is_dataset(value) else _name_of(value)
        names = (f"{PREFIX}{own}>", *(f"{PREFIX}{own}-{number}>" for number in range(2, len(objects) + 2)))
        name = next(known, None) or next(name for name in names if name not in objects)
        objects.setdefault(name, InMemory(dotted(path), value))
        return name

    def plain(value: Any, path: KeyPath) -> Any:
        key = without_indices(path)
        if _is_wanted(key, value):
            if key.endswith((".path", ".type")):
                return name_for(value, path)
            entry = {"path": name_for(value, path)}
            return entry if isinstance(path[-1], int) or _is_a_player(key) else [entry]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return {name: plain(item, (*path, name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, (*path, index)) for index, item in enumerate(value)]
        if "kwargs" in path and (callable(value) or hasattr(value, "__dict__")) and not isinstance(value, PLAIN_TYPES):
            raise UserError(f"`{dotted(path)}` is a {type(value).__name__}, not plain data. Use a closure instead.")
        return value

    return plain(data, ()), objects


def _is_wanted(key: str, value: Any) -> bool:
    list_key, _, name = key.rpartition(".")
    if key in DATASET_LISTS or (list_key in DATASET_LISTS and name == "path"):
        return _is_dataset(value)
    is_transform = list_key in DATASET_LISTS and name == "type"
    entry = key.removesuffix(".path")
    return callable(value) and (is_transform or entry in FUNCTION_LISTS or _is_a_player(entry))


def _is_a_player(key: str) -> bool:
    return key in PLAYERS or key.rpartition(".")[0] == FACTORY


def _is_dataset(value: Any) -> bool:
    datasets = sys.modules.get("datasets")  # Whoever has one has imported this, which takes a second.
    return datasets is not None and isinstance(value, datasets.Dataset | datasets.DatasetDict)


def _name_of(function: Any) -> str:
    unwrapped = getattr(function, "func", function)  # It may be a functools.partial.
    return str(getattr(unwrapped, "__name__", type(unwrapped).__name__)).strip("<>")
