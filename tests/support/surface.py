"""Describe what users can name: commands, config keys and the Python API, in the form of a stored surface.json."""

import inspect
from importlib import import_module
from typing import get_args

import typer
from pydantic import BaseModel

import rlcli
from rlcli.cli import app

REQUIRED = "<required>"


def commands():
    return {
        name: {
            "takes_config_keys": bool(command.context_settings.get("allow_extra_args")),
            "arguments": [_parameter(p) for p in command.params if p.param_type_name == "argument"],
            "flags": {
                flag: _parameter(p) | {"takes_value": not p.is_flag}
                for p in command.params
                if p.param_type_name == "option"
                for flag in (*p.opts, *p.secondary_opts)
            },
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def _parameter(parameter):
    default = REQUIRED if parameter.required else parameter.default
    return {"name": parameter.name, "default": default if isinstance(default, int | float | None) else str(default)}


def config_keys(section=rlcli.Config, prefix=""):
    """Each dotted key with its default. The keys of a list's entries stand under the list's name."""
    keys = {}
    for name, field in section.model_fields.items():
        default = REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
        keys[prefix + name] = {} if isinstance(default, BaseModel) else default
        for inner in _sections(field.annotation):
            keys |= config_keys(inner, f"{prefix}{name}.")
    return keys


def _sections(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for part in get_args(annotation) for section in _sections(part)]


def names():
    modules = map(import_module, ("rlcli", "rlcli.rewards", "rlcli.tools"))
    return {
        f"{module.__name__}.{name}": describe(getattr(module, name)) for module in modules for name in module.__all__
    }


def config_members():
    """What `Config` has besides its keys and what every pydantic model has."""
    own = [name for name in dir(rlcli.Config) if not name.startswith("_") and name not in dir(BaseModel)]
    return {name: describe(inspect.getattr_static(rlcli.Config, name)) for name in own}


def describe(value):
    if inspect.isclass(value):
        return {"kind": "exception" if issubclass(value, Exception) else "class"}
    if not callable(value):
        return {"kind": "attribute"}
    parameters = [
        {"name": p.name, "kind": p.kind.name, "default": REQUIRED if p.default is p.empty else repr(p.default)}
        for p in inspect.signature(value).parameters.values()
    ]
    return {"kind": "function", "parameters": parameters}


def key_paths(value, prefix=""):
    """The dotted path of every key in a JSON value, with `[]` for the entries of a list."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    items = {f"{prefix}.{key}".lstrip("."): item for key, item in value.items()}
    return set(items).union(*(key_paths(item, path) for path, item in items.items()))
