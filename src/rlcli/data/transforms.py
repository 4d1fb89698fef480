"""A dataset's `type:`, called as Axolotl calls it. It runs anew each time, so an edit always takes effect."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlcli.config.code_paths import is_function_path, transform_path
from rlcli.config.resolve import search_path
from rlcli.config.rules import impossible_paths
from rlcli.config.schema import Config
from rlcli.config.specs import FunctionSpec
from rlcli.data.records import Record, Records
from rlcli.system.errors import UserError, user_traceback
from rlcli.workers.importing import import_callable

# Options of `Dataset.map` that decide only how it caches and spreads its work.
PRACTICAL_OPTIONS = {"num_proc", "desc", "load_from_cache_file", "keep_in_memory", "writer_batch_size"}
PRACTICAL_OPTIONS |= {"cache_file_name", "new_fingerprint", "features"}
OPTIONS = {"remove_columns", "batched", "batch_size", "fn_kwargs", "with_indices", "input_columns"}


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
    return [_as_settings(item) for item in value] if isinstance(value, list) else value


@dataclass(frozen=True)
class Transform:
    """What `Dataset.map` does, but keeping each row's line and each value's type."""

    function: Callable[..., Any]
    options: dict[str, Any]
    place: str

    def __call__(self, records: Records) -> Records:
        if not self.options.get("batched"):
            for index, (origin, row) in enumerate(records):
                yield Record(origin, self._map(row, index, origin))
            return
        start, size = 0, self.options.get("batch_size", 1000)
        while batch := list(islice(records, size if size and size > 0 else None)):
            yield from self._map_batch(batch, start)
            start += len(batch)

    def _map_batch(self, batch: list[Record], start: int) -> Iterator[Record]:
        span = f"{batch[0].origin} to {batch[-1].origin}"
        columns = {name: [record.row.get(name) for record in batch] for name in batch[0].row}
        mapped = self._map(columns, list(range(start, start + len(batch))), span)
        try:
            rows = [dict(zip(mapped, values, strict=True)) for values in zip(*mapped.values(), strict=True)]
        except (TypeError, ValueError):
            raise UserError(f"{self.place} made columns of unequal length from {span}. Remove the old ones.") from None
        origins = [record.origin for record in batch] if len(rows) == len(batch) else [span] * len(rows)
        return map(Record, origins, rows)

    def _map(self, given: dict[str, Any], index: int | list[int], origin: str) -> dict[str, Any]:
        options = self.options
        try:
            arguments = [given[name] for name in _names(options.get("input_columns"))] or [given]
            made = self.function(*arguments, *([index] if options.get("with_indices") else []))
        except (Exception, SystemExit) as error:
            raise UserError(f"{self.place} failed on {origin}.\n{user_traceback(error)}") from None
        if made is not None and not isinstance(made, Mapping):
            raise UserError(f"{self.place} returned a {type(made).__name__} for {origin}. Return a dict of columns.")
        removed = list(given) if options.get("remove_columns") == "__all__" else _names(options.get("remove_columns"))
        kept = {name: value for name, value in given.items() if name not in removed}
        return kept | {name: v.tolist() if hasattr(v, "tolist") else v for name, v in (made or {}).items()}


def _names(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or [])


def load_transform(name: str, key: str, index: int, config: Config, tokenizer: PreTrainedTokenizerBase) -> Transform:
    """Call `name(cfg, dataset_idx=index)` for a row function and options for `Dataset.map`."""
    path = transform_path(name)
    if not is_function_path(path):
        raise UserError(*impossible_paths(config))
    factory = import_callable(FunctionSpec(path, key, search_path(config)))
    try:
        takes_index = any(
            parameter.name == "dataset_idx" or parameter.kind is parameter.VAR_KEYWORD
            for parameter in inspect.signature(factory).parameters.values()
        )
        made = factory(_as_settings(config.as_written()), **({"dataset_idx": index} if takes_index else {}))
    except (Exception, SystemExit) as error:
        raise UserError(
            f"`{key}`: `{path}(cfg)` failed. It gets the config, and returns a function of one row.\n"
            f"{user_traceback(error)}"
        ) from None
    function, options = made if isinstance(made, tuple) and len(made) == 2 else (made, {})
    if not callable(function) or not isinstance(options, dict):
        raise UserError(
            f"`{key}`: `{path}(cfg)` returned a {type(made).__name__}. "
            "It should return a function of one row, or that function and a dict of options for `Dataset.map`."
        )
    if unknown := sorted(map(str, options.keys() - OPTIONS - PRACTICAL_OPTIONS)):
        raise UserError(f"`{key}`: `{path}` gives the option `{unknown[0]}`. Use only {', '.join(sorted(OPTIONS))}.")
    extra = {"tokenizer": tokenizer} if "tokenizer" in inspect.signature(function).parameters else {}
    return Transform(partial(function, **extra | (options.get("fn_kwargs") or {})), options, f"`{key}`: `{path}`")
