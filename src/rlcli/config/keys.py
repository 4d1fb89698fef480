"""The schema as a flat list of dotted keys, any of which a flag can set: `--trl.beta=0.1`, `--no-bf16`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from rlcli.config.fields import Section
from rlcli.config.origin import dotted, key_path, without_indices
from rlcli.config.schema import Config
from rlcli.config.yaml_file import KeyPath, parse_yaml
from rlcli.system.errors import UserError


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key with its field. The keys of a list's entries follow the list's own, without an index."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for part in types_in(field.annotation):
            if isinstance(part, type) and issubclass(part, Section):
                yield from all_keys(part, f"{prefix}{name}.")


def types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from types_in(argument)


FIELDS = dict(all_keys())


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """The dotted keys and values that command-line arguments stand for."""
    overrides: dict[str, Any] = {}
    waiting = list(arguments)
    while waiting:
        flag = waiting.pop(0)
        if not flag.startswith("--"):
            raise UserError(f"Unexpected argument `{flag}`. After the config, give flags such as `--seed 1`.")
        name, equals, text = flag[2:].partition("=")
        key = name.replace("-", "_")
        if equals:
            overrides[key] = _parse_value(key, text)
        elif waiting and not waiting[0].startswith("--"):
            overrides[key] = _parse_value(key, waiting.pop(0))
        else:
            overrides[key.removeprefix("no_")] = not key.startswith("no_")
    return overrides


def _parse_value(key: str, text: str) -> Any:
    field = FIELDS.get(without_indices(key_path(key)))
    kinds = {get_origin(part) or part for part in types_in(field.annotation)} if field else set()
    is_list = list in kinds and text.startswith("[")
    if str in kinds and dict not in kinds and not is_list and text != "null":
        return text  # As typed: `--output-dir 007` and a prompt with a colon are not YAML.
    return parse_yaml(text, f"--{key}").value


def with_override(data: Any, path: KeyPath, value: Any, depth: int = 0) -> Any:
    """A copy of `data` with `value` at `path`. Copying keeps YAML aliases of the same entry apart."""
    if depth == len(path):
        return value
    part = path[depth]
    if isinstance(part, int) and isinstance(data, list) and part < len(data):
        return [*data[:part], with_override(data[part], path, value, depth + 1), *data[part + 1 :]]
    if isinstance(part, str) and isinstance(data, dict | None):
        data = data or {}
        return {**data, part: with_override(data.get(part), path, value, depth + 1)}
    raise UserError(
        f"Cannot set `{dotted(path)}`: `{dotted(path[:depth])}` has no entry `{part}`. "
        "Name a list's entries by number, as in `--datasets.0.path`."
    )


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """A checked copy, with settings that rlcli has chosen on the user's behalf. None unsets a key."""
    data = dict(config)
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if section:
            data[section] = dict(data[section]) | {name: value}
        else:
            data[name] = value
    chosen = Config.model_validate(data)
    chosen._origin = config._origin
    return chosen
