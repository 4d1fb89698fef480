"""Read YAML as people write it, remembering the line of every key."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rlcli.system.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000  # Counted with aliases expanded.

_LINE_START = re.compile(r"^\ufeff?[ \xa0]*(-[ \xa0]+)?([a-z0-9_]+\xa0?:\xa0)?", re.MULTILINE)

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Document:
    value: Any
    lines: dict[KeyPath, int]


class _Loader(yaml.SafeLoader):
    """Reads numbers and dates as YAML 1.2 does: `1e-5` is a float, `010` is ten and `1:30` is text."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _problem(f"nested more than {MAX_DEPTH} levels deep", parent.start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


_TAG = "tag:yaml.org,2002:"
_REPLACED = {f"{_TAG}{name}" for name in ("int", "float", "timestamp", "value")}
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?[0-9]+(_[0-9]+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"), list("-+.0123456789")
)
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


class Dumper(yaml.SafeDumper):
    """Quotes the strings that either YAML version would read as numbers."""


for _first, _resolvers in _Loader.yaml_implicit_resolvers.items():
    for _tag, _pattern in _resolvers:
        Dumper.add_implicit_resolver(_tag, _pattern, [_first])


def read_yaml(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Give the path of a YAML config.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path}: a config may have at most {MAX_BYTES // 1024} KiB. Is this the right file?")
    return parse_yaml(raw, str(path))


def parse_yaml(text: str | bytes, source: str) -> Document:
    try:
        loader = _Loader(text)  # PyYAML decodes UTF-8 and UTF-16 into `buffer`.
        # Text copied from a web page has no-break spaces where YAML needs plain ones: in indents and after keys.
        loader.buffer = _LINE_START.sub(lambda start: start[0].replace("\xa0", " "), loader.buffer)
        root = loader.get_single_node()
        if root is None:
            return Document(None, {})
        lines: dict[KeyPath, int] = {}
        _survey(root, (), lines, visits=iter(range(MAX_VALUES)))
        return Document(loader.construct_document(root), lines)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"{source}:{mark.line + 1}" if mark else source
        raise UserError(f"{place}: {error.problem}. {_advice(error)}".rstrip()) from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # Such as `!!int text`.
        if isinstance(cause := error.__context__, UnicodeDecodeError):
            line = cause.object.count(b"\n", 0, cause.start) + 1
            raise UserError(f"{source}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
        raise UserError(f"{source}: not valid YAML: {error}") from None


def _survey(node: yaml.Node, path: KeyPath, lines: dict[KeyPath, int], visits: Iterator[int]) -> None:
    """Record each key's line, and refuse conflicting keys and aliases that expand without bound."""
    if next(visits, None) is None or len(path) > MAX_DEPTH:
        raise _problem(f"more than {MAX_VALUES} values or {MAX_DEPTH} levels with aliases", node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            lines[(*path, index)] = item.start_mark.line + 1
            _survey(item, (*path, index), lines, visits)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _problem("a key must be plain text. Quote values that start with `{`", key.start_mark)
            here = (*path, key.value)
            _survey(value, here, lines, visits)
            if key.value in seen and _value_of(seen[key.value]) != _value_of(value):
                cause = f"`{key.value}` has another value on line {lines[here]}. Keep one"
                raise _problem(cause, key.start_mark)
            seen[key.value] = value
            lines[here] = key.start_mark.line + 1


def _value_of(node: yaml.Node) -> Any:
    return _Loader("").construct_document(node)


def _problem(cause: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=mark)


def _advice(error: yaml.MarkedYAMLError) -> str:
    if type(error) is yaml.MarkedYAMLError:
        return ""
    if "'`'" in str(error.problem):
        return "Remove any code fence, and quote a value that starts with a backtick."
    if "'\\t'" in str(error.problem):
        return "Indent with spaces, not tabs."
    return "Check the indentation, brackets and quotes here and on the line before."
