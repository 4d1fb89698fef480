"""A dataset's `type:`, called as Axolotl calls it. `Dataset.map` would lose each row's line and each value's type."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from rlcli.config.code_paths import transform_problem
from rlcli.config.specs import FunctionSpec
from rlcli.data.table import Record, Table
from rlcli.system.errors import UserError, user_traceback
from rlcli.workers.importing import import_callable

log = logging.getLogger(__name__)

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


class _Result(NamedTuple):
    """Of one call, for a row or for a batch of rows."""

    records: list[Record]
    returned_none: bool


class Transform:
    """The user's function gets the config, and returns a function of one row with options for `Dataset.map`."""

    def __init__(self, spec: FunctionSpec, settings: dict[str, Any], index: int, tokenizer: PreTrainedTokenizerBase):
        if problem := transform_problem(spec.path, spec.search):  # The config's rules say the same, so the two merge.
            raise UserError(f"`{spec.key}`: {problem}")
        factory, call = import_callable(spec), f"`{spec.key}`: `{spec.path}(cfg)`"
        try:
            parameters = inspect.signature(factory).parameters.values()
            if any(p.name == "dataset_idx" or p.kind is p.VAR_KEYWORD for p in parameters):
                factory = partial(factory, dataset_idx=index)
            # A function object is mostly written for a row, as for `Dataset.map`. Axolotl's are written for a `cfg`.
            takes_row = spec.in_memory and next((p.name for p in parameters), None) not in ("cfg", "config")
            made = import_callable(spec) if takes_row else factory(_as_settings(settings))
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
        self._key = spec.key
        self._has_edited_a_row = False
        self._has_returned_columns = False

    def apply(self, records: Iterator[Record], prompt_field: str | None) -> Iterator[Record]:
        """None drops a row, unless the function returns None for every row: then it edits them in place."""
        results = self._results(records, prompt_field)
        first_returned: list[_Result] = []

        def until_first_return() -> Iterator[Record]:
            for result in results:
                if not result.returned_none:
                    first_returned.append(result)
                    return
                yield from result.records

        undecided = Table(until_first_return(), self._key)  # These may be all rows, so they wait on disk.
        if not first_returned:
            if not self._has_edited_a_row:
                log.warning(f"{self._place} returned None for every row and changed none. Does it lack a `return`?")
            yield from undecided.read_as_stored(0, undecided.size)
            return
        dropped = undecided.size
        first_dropped = next((record.origin for record in undecided.read(0, dropped)), None)
        for result in chain(first_returned, results):
            if result.returned_none:
                dropped += len(result.records)
                first_dropped = first_dropped or result.records[0].origin
            else:
                yield from result.records
        if dropped:
            log.info(f"{self._place} dropped {dropped:,} rows by returning None. The first is {first_dropped}.")

    def _results(self, records: Iterator[Record], prompt_field: str | None) -> Iterator[_Result]:
        if not self._options.get("batched"):
            for index, (origin, row) in enumerate(records):
                made, returned_none = self._call(row, index, origin, prompt_field)
                yield _Result([Record(origin, made)], returned_none)
            return
        start, size = 0, self._options.get("batch_size", 1000)
        while batch := list(islice(records, size if size and size > 0 else None)):
            origins = [record.origin for record in batch]
            span = f"{origins[0]} to {origins[-1]}"
            columns = {name: [record.row.get(name) for record in batch] for name in batch[0].row}
            made, returned_none = self._call(columns, list(range(start, start + len(batch))), span, prompt_field)
            try:
                rows = [dict(zip(made, values, strict=True)) for values in zip(*made.values(), strict=True)]
            except (TypeError, ValueError):
                raise UserError(
                    f"{self._place} made columns of unequal length from {span}. Remove the old ones."
                ) from None
            if len(rows) != len(batch):
                origins = [span] * len(rows)
            if rows:
                yield _Result(list(map(Record, origins, rows)), returned_none)
            start += len(batch)

    def _call(
        self, given: dict[str, Any], index: int | list[int], origin: str, prompt_field: str | None
    ) -> tuple[dict[str, Any], bool]:
        """The new columns, and whether the function returned None. It may edit `given`, so that is noted first."""
        watches_row = not self._has_edited_a_row and not self._has_returned_columns
        watches_prompt = prompt_field not in (None, "prompt")
        old_row = repr(given) if watches_row else None
        old_prompt = repr(given.get("prompt")) if watches_prompt else None
        made = self._run(given, index, origin)
        if made is not None:
            self._has_returned_columns = True
        elif watches_row and repr(given) != old_row:
            self._has_edited_a_row = True

        removed = self._columns("remove_columns")
        row = {name: value for name, value in given.items() if name not in removed and removed != ["__all__"]}
        for name, value in (made or {}).items():
            row[name] = value.tolist() if hasattr(value, "tolist") else value
        if watches_prompt and row.get("prompt") is not None and repr(row["prompt"]) != old_prompt:
            raise UserError(
                f"{self._place} makes a `prompt` for {origin}, but `prompt_field` says that the prompt is "
                f"`{prompt_field}`. Remove `prompt_field`, or have the transform return `{prompt_field}`."
            )
        return row, made is None

    def _run(self, given: dict[str, Any], index: int | list[int], origin: str) -> Mapping[str, Any] | None:
        try:
            arguments = [given[name] for name in self._columns("input_columns")] or [given]
            if self._options.get("with_indices"):
                arguments.append(index)
            made = self._function(*arguments)
        except (Exception, SystemExit) as error:
            raise UserError(f"{self._place} failed on {origin}.\n{user_traceback(error)}") from None
        if not isinstance(made, Mapping | None):
            raise UserError(f"{self._place} returned a {type(made).__name__} for {origin}. Return a dict of columns.")
        return made

    def _columns(self, option: str) -> list[str]:
        names = self._options.get(option) or []
        return [names] if isinstance(names, str) else list(names)
