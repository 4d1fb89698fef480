"""Import what a config names: `package.module.function` or `folder/file.py:function`, and fill in its `kwargs`."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from rlcli.config.in_memory import no_longer_here, stands_for_an_object
from rlcli.config.specs import FunctionSpec, SearchPath
from rlcli.system.errors import UserError, did_you_mean, user_traceback
from rlcli.system.secrets import REFERENCE, remember_variable

# On a cluster, this names a folder with a copy of the user's code. It wins over a node's own, which may be old.
SHIPPED_CODE_VARIABLE = "RLCLI_SHIPPED_CODE"


def import_callable(spec: FunctionSpec) -> Callable[..., Any]:
    if spec.in_memory:
        given: Callable[..., Any] = spec.in_memory.get()
        return given
    if stands_for_an_object(spec.path):
        raise no_longer_here(spec.key, spec.path)
    source, name = _split(spec.path)
    search, place = spec.search, f"`{spec.key}`: cannot load `{spec.path}`"
    is_file = source.endswith(".py")
    try:
        module = _import_file(source, search) if is_file else _import_module(source, search)
    except ModuleNotFoundError as error:
        if error.name and f"{source}.".startswith(f"{error.name}."):
            folders = ", ".join(map(str, search.folders))
            raise UserError(f"{place}: there is no `{error.name}` in {folders} or the environment.") from None
        raise UserError(f"{place}: it imports `{error.name}`, which is not installed. Install it.") from None
    except (Exception, SystemExit) as error:
        raise UserError(f"{place}: importing it failed.\n{user_traceback(error)}") from None

    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        known = [n for n, v in vars(module).items() if callable(v) and not n.startswith("_")]
        advice = did_you_mean(name, known) or f" It has: {', '.join(known) or 'none'}."
        raise UserError(f"{place}: {module.__file__ or source} has no function `{name}`.{advice}")
    return function


def with_variables(spec: FunctionSpec) -> dict[str, Any] | None:
    """The spec's `kwargs`, with each `${NAME}` replaced by that environment variable.

    Call this in the process where the function runs, and keep the result out of specs, which get sent and written.
    """
    kwargs: dict[str, Any] | None = _filled_in(spec.kwargs, f"{spec.key}.kwargs")
    return kwargs


def _filled_in(value: Any, key: str) -> Any:
    """What holds no variable stays the same object, since a config made in Python may share it with its caller."""
    if isinstance(value, str) and REFERENCE.search(value):
        return REFERENCE.sub(partial(_variable, key), value)
    if isinstance(value, dict):
        entries = {name: _filled_in(item, f"{key}.{name}") for name, item in value.items()}
        if any(entries[name] is not item for name, item in value.items()):
            return entries
    if isinstance(value, list | tuple):
        items = [_filled_in(item, f"{key}[{index}]") for index, item in enumerate(value)]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return items if isinstance(value, list) else tuple(items)
    return value


def _variable(key: str, reference: re.Match[str]) -> str:
    name = reference["name"]
    if reference["escape"]:
        return reference[0].removeprefix("$")
    if name not in os.environ:
        raise UserError(
            f"`{key}` refers to the environment variable `{name}`, which is not set. "
            f"Export it on each machine of the run, or write `$${{{name}}}` for the text itself."
        )
    remember_variable(name)
    return os.environ[name]


def home_folder(path: str, search: SearchPath) -> Path | None:
    """The user's folder from which a function would be imported. None for an installed one."""
    if stands_for_an_object(path):
        return None
    source, _ = _split(path)
    if source.endswith(".py"):
        file = search.find(source)
        return file.parent if file else None
    top, *inner = source.split(".")
    names = [f"{top}.py", f"{top}/__init__.py", "/".join([top, *inner]) + ".py", "/".join([top, *inner, "__init__.py"])]
    return next((folder for folder in search.folders for name in names if (folder / name).is_file()), None)


def shipped_copy(path: Path, root: Path) -> Path:
    """Where the copy of `path` lies within the shipped folder `root`."""
    return root.joinpath(*Path(os.path.normpath(path.absolute())).parts[1:])


def _split(path: str) -> tuple[str, str]:
    source, _, name = path.rpartition(":" if ":" in path else ".")
    return source, name


def _shipped_first(paths: list[Path]) -> list[Path]:
    root = os.environ.get(SHIPPED_CODE_VARIABLE)
    return [*(shipped_copy(path, Path(root)) for path in paths), *paths] if root else paths


def _import_file(path: str, search: SearchPath) -> ModuleType:
    candidates = _shipped_first([folder / os.path.expanduser(path) for folder in search.folders])  # noqa: PTH111
    file = next(filter(os.path.isfile, candidates), None)
    spec = file and importlib.util.spec_from_file_location(file.stem, file)
    if not file or not spec:
        raise ModuleNotFoundError(name=path)
    _put_on_path([str(file.parent), *map(str, _shipped_first(search.folders))])
    return _load(spec)


def _import_module(name: str, search: SearchPath) -> ModuleType:
    folders = [str(folder) for folder in _shipped_first(search.folders)]
    _put_on_path(folders)
    top, dot, rest = name.partition(".")
    spec = PathFinder.find_spec(top, folders)
    if spec and spec.origin:  # A bare folder has no origin, and must not hide an installed package.
        top = _load(spec).__name__
    return importlib.import_module(top + dot + rest)


def _put_on_path(folders: list[str]) -> None:
    sys.path[:] = [*dict.fromkeys(folders), *(entry for entry in sys.path if entry not in folders)]
    importlib.invalidate_caches()


def _load(spec: ModuleSpec) -> ModuleType:
    """Run a file once, even if its name is taken: by another run's `rewards`, or by `math`."""
    name = spec.name
    while (taken := sys.modules.get(name)) is not None:
        if getattr(taken, "__file__", None) == spec.origin:
            return taken
        name += "_"
    renamed = importlib.util.spec_from_file_location(name, spec.origin)
    assert renamed and renamed.loader
    module = sys.modules[name] = importlib.util.module_from_spec(renamed)
    try:
        renamed.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
