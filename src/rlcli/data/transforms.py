"""A dataset's `type:`, called as Axolotl calls it. `Dataset.map` would lose each row's line and each value's type."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlcli.config.code_paths import is_function_path
from rlcli.config.specs import FunctionSpec
from rlcli.data.table import Record
from rlcli.system.errors import UserError, user_traceback
from rlcli.workers.importing import import_callable

OPTIONS = {"remove_columns", "batched", "batch_size", "fn_kwargs", "with_indices", "input_columns"}
# These options of `Dataset.map` decide only how it caches and spreads its work.
IGNORED_OPTIONS = {"num_proc", "desc", "load_from_cache_file", "keep_in_memory", "writer_batch_size"}
IGNORED_OPTIONS |= {"cache_file_name", "new_fingerprint", "features"}


class _Settings(dict[str, Any]):
    """The config as Axolotl's transforms expect it: attribute access, and None for missing keys."""

    def __missing__(self, key: str) -> None:
        return None

    def __getattr__(self, key: str) -> Any:
        if key.startswith("__"):
            raise AttributeError(key)
        return self[key]


def _as_settings(value: Any) -> Any:
    if isinstance(value, dict):
        return _Settings({key: _as_settings(item) for key, item in value.items()})
    if isinstance(value, list):
        return [_as_settings(item) for item in value]
    return value


class Transform:
    """The user's function gets the config, and returns a function of one row with options for `Dataset.map`."""

    def __init__(self, spec: FunctionSpec, settings: dict[str, Any], index: int, tokenizer: PreTrainedTokenizerBase):
        if not is_function_path(spec.path):  # These are the words of the config's rules, so the two messages merge.
            forms = "Write it as `module.function` or `file.py:function`"
            raise UserError(f"`{spec.key}`: `{spec.path.removesuffix('.default')}` cannot name a transform. {forms}.")
        factory, call = import_callable(spec), f"`{spec.key}`: `{spec.path}(cfg)`"
        try:
            parameters = inspect.signature(factory).parameters.values()
            if any(p.name == "dataset_idx" or p.kind is p.VAR_KEYWORD for p in parameters):
                factory = partial(factory, dataset_idx=index)
            made = factory(_as_settings(settings))
        except (Exception, SystemExit) as error:
            advice = "It gets the config, and returns a function of one row."
            raise UserError(f"{call} failed. {advice}\n{user_traceback(error)}") from None
        function, options = made if isinstance(made, tuple) and len(made) == 2 else (made, {})
        if not callable(function) or not isinstance(options, dict):
            raise UserError(
                f"{call} returned a {type(made).__name__}. "
                "It should return a function of one row, or that function and a dict of options for `Dataset.map`."
            )
        self._place = f"`{spec.key}`: `{spec.path}`"
        if unknown := sorted(map(str, options.keys() - OPTIONS - IGNORED_OPTIONS)):
            raise UserError(f"{self._place} gives the option `{unknown[0]}`. Use only {', '.join(sorted(OPTIONS))}.")
        if "tokenizer" in inspect.signature(function).parameters:
            function = partial(function, tokenizer=tokenizer)
        self._function: Callable[..., Any] = partial(function, **(options.get("fn_kwargs") or {}))
        self._options = options

    def apply(self, records: Iterator[Record]) -> Iterator[Record]:
        if not self._options.get("batched"):
            for index, (origin, row) in enumerate(records):
                yield Record(origin, self._call(row, index, origin))
            return
        start, size = 0, self._options.get("batch_size", 1000)
        while batch := list(islice(records, size if size and size > 0 else None)):
            origins = [record.origin for record in batch]
            span = f"{origins[0]} to {origins[-1]}"
            columns = {name: [record.row.get(name) for record in batch] for name in batch[0].row}
            made = self._call(columns, list(range(start, start + len(batch))), span)
            try:
                rows = [dict(zip(made, values, strict=True)) for values in zip(*made.values(), strict=True)]
            except (TypeError, ValueError):
                raise UserError(
                    f"{self._place} made columns of unequal length from {span}. Remove the old ones."
                ) from None
            if len(rows) != len(batch):
                origins = [span] * len(rows)
            yield from map(Record, origins, rows)
            start += len(batch)

    def _call(self, given: dict[str, Any], index: int | list[int], origin: str) -> dict[str, Any]:
        try:
            arguments = [given[name] for name in self._columns("input_columns")] or [given]
            if self._options.get("with_indices"):
                arguments.append(index)
            made = self._function(*arguments)
        except (Exception, SystemExit) as error:
            raise UserError(f"{self._place} failed on {origin}.\n{user_traceback(error)}") from None
        if not isinstance(made, Mapping | None):
            raise UserError(f"{self._place} returned a {type(made).__name__} for {origin}. Return a dict of columns.")
        removed = self._columns("remove_columns")
        row = {name: value for name, value in given.items() if name not in removed and removed != ["__all__"]}
        for name, value in (made or {}).items():
            row[name] = value.tolist() if hasattr(value, "tolist") else value
        return row

    def _columns(self, option: str) -> list[str]:
        names = self._options.get(option) or []
        return [names] if isinstance(names, str) else list(names)
