"""Open one entry of `datasets:`, be it a local file, a folder, a URL or a Hub id, and pick the rows of its `split`."""

import glob
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile
from urllib.parse import urlsplit

import datasets
import httpx

from rlcli.config.in_memory import no_longer_here, stands_for_an_object
from rlcli.config.specs import DatasetSpec
from rlcli.data.files import FORMATS, ROWS_PER_BATCH, format_suffix, read_arrow, read_file
from rlcli.data.table import Record, Table
from rlcli.system.errors import UserError, first_line

log = logging.getLogger(__name__)

ANY_SPLIT = ""  # The name of the only split of a source that names none, such as a file.
_MIXED_UNITS = re.compile(r"\[-?[1-9]\d*:-?\d+%|%:-?\d+\]")  # `datasets` would take both bounds as percentages.


class ArrowSplit:
    """A split that `datasets` has loaded. It is read like a Table, without a copy."""

    def __init__(self, dataset: datasets.Dataset, name: str) -> None:
        self.size = len(dataset)
        self._dataset = dataset.with_format("arrow")
        self._name = name

    def read(self, start: int, stop: int) -> Iterator[Record]:
        batches = self._dataset[start:stop].to_batches(ROWS_PER_BATCH)
        return read_arrow(batches, self._dataset.features.arrow_schema, self._name, start)


Splits = dict[str, Callable[[], Table | ArrowSplit]]  # A split is read only if it is wanted.


def read_source(source: DatasetSpec) -> Iterator[Record]:
    with _explaining(source):
        splits: Splits = {name: cache(open_split) for name, open_split in _find_splits(source).items()}
        expression = (source.split or _default_split(source, splits)).replace(" ", "")
        words = re.findall(r"[\w.]+", expression)
        known = [name or "train" for name in splits]
        if ANY_SPLIT in splits:
            splits = dict.fromkeys(words, splits[ANY_SPLIT])
        sizes = {name: splits[name]().size for name in words if name in splits}
        try:
            slices = datasets.ReadInstruction.from_spec(expression).to_absolute(sizes)
        except ValueError:
            slices = []
        if not slices or _MIXED_UNITS.search(expression):
            raise UserError(
                f"`{source.key}.split`: `{source.path}` has no split `{expression}`. Use one of {known}, "
                "or a slice in either rows or percent, such as `train[:1000]` or `train[10%:20%]`."
            )
        if not any(part.from_ < part.to for part in slices):
            raise UserError(f"`{source.key}`: `{source.path}` has no rows. Check the file and `split`.")
        for part in slices:
            yield from splits[part.splitname]().read(part.from_, part.to)


def _default_split(source: DatasetSpec, splits: Splits) -> str:
    if len(splits) == 1:
        return next(iter(splits)) or "train"
    if not source.is_for_evaluation:
        return "train"
    return next((name for name in ("test", "validation") if name in splits), "test")


def _find_splits(source: DatasetSpec) -> Splits:
    if source.in_memory:
        return _given_splits(source, source.in_memory.get())
    if stands_for_an_object(source.path):
        raise no_longer_here(source.key, source.path)
    if local := source.search.find(source.path):
        return _local_splits(source, local)
    if source.path in FORMATS.values() and source.data_files:  # As in `load_dataset("json", data_files=...)`.
        files = _matching(source.data_files, source.search.folders)
        return {ANY_SPLIT: lambda: Table(_read_files(source, files, source.ds_type or source.path), source.key)}
    if re.match("https?://", source.path):
        return {ANY_SPLIT: lambda: Table(_read_url(source), source.key)}
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) or format_suffix(Path(source.path)) in FORMATS:
        folders = " or ".join(map(str, source.search.folders))
        raise UserError(f"`{source.key}.path`: there is no `{source.path}` in {folders}.")
    loaded = datasets.load_dataset(source.path, source.name, data_files=source.data_files, revision=source.revision)
    return {name: partial(ArrowSplit, split, f"{source.path} {name}") for name, split in loaded.items()}


def _given_splits(source: DatasetSpec, given: datasets.Dataset | datasets.DatasetDict) -> Splits:
    splits = given if isinstance(given, datasets.DatasetDict) else {ANY_SPLIT: given}
    if any(split.format["type"] == "custom" for split in splits.values()):
        raise UserError(f"`{source.key}` has a transform from `with_transform`, which would be lost. Use `map` for it.")
    return {name: partial(ArrowSplit, split, f"{source.label} {name}".strip()) for name, split in splits.items()}


def _local_splits(source: DatasetSpec, local: Path) -> Splits:
    has_subsets = (local / "README.md").exists()
    applies = {"revision": False, "name": has_subsets, "data_files": local.is_dir()}
    if ignored := [f"{source.key}.{key}" for key in applies if getattr(source, key) and not applies[key]]:
        log.info(f"No effect on the local `{source.path}`: {', '.join(ignored)}.")

    def table_of(files: list[Path]) -> Table:
        return Table(_read_files(source, files, source.ds_type), source.key)

    if local.is_file():
        return {ANY_SPLIT: partial(table_of, [local])}
    if source.data_files:
        return {ANY_SPLIT: partial(table_of, _matching(source.data_files, [local, *source.search.folders]))}
    if (local / "state.json").exists():
        return {ANY_SPLIT: partial(ArrowSplit, datasets.load_from_disk(str(local)), source.path)}
    if (local / "dataset_dict.json").exists():
        loaded = datasets.load_from_disk(str(local))
        return {name: partial(ArrowSplit, split, f"{source.path} {name}") for name, split in loaded.items()}
    builder = datasets.load_dataset_builder(str(local), source.name if has_subsets else None)
    return {str(name): partial(table_of, list(map(Path, files))) for name, files in builder.config.data_files.items()}


def _matching(patterns: list[str], folders: list[Path]) -> list[Path]:
    files = []
    for pattern in patterns:
        for folder in folders:
            if found := glob.glob(pattern, root_dir=folder, recursive=True):  # noqa: PTH207 (it may be absolute)
                files += [folder / name for name in sorted(found)]
                break
        else:
            raise FileNotFoundError(f"nothing matches `{pattern}` in `data_files`")
    return files


def _read_files(source: DatasetSpec, paths: list[Path], format_name: str | None) -> Iterator[Record]:
    for path in paths:
        shortened = (path.relative_to(folder) for folder in source.search.folders if path.is_relative_to(folder))
        name = str(next(shortened, path))
        if path == source.search.find(source.path):
            name = source.path
        with _explaining(source), path.open("rb") as file:
            yield from read_file(file, path, name, format_name)


def _read_url(source: DatasetSpec) -> Iterator[Record]:
    with _explaining(source), TemporaryFile() as file:
        with httpx.stream("GET", source.path, follow_redirects=True, timeout=60) as response:
            file.writelines(response.raise_for_status().iter_bytes())
        file.seek(0)
        yield from read_file(file, Path(urlsplit(source.path).path), source.path, source.ds_type)


@contextmanager
def _explaining(source: DatasetSpec) -> Iterator[None]:
    """The readers use this too, because a Table would take their OSError for a failure of its own file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Arrow and the Hub each have exceptions of their own.
        raise UserError(
            f"`{source.key}`: cannot read `{source.path}`: {first_line(error.__cause__ or error)}. "
            "Check the path and the format, or the Hub id and its `name`."
        ) from None
