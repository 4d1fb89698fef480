"""Open one entry of `datasets:`, be it a local file, a folder, a URL or a Hub id."""

import glob
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import datasets
import httpx
from datasets import Dataset

from rlcli.config.schema import Config
from rlcli.config.sections import DatasetConfig
from rlcli.data.csv_files import read_csv
from rlcli.data.json_files import read_json
from rlcli.data.records import Media, Record, Records
from rlcli.data.splits import Split, select
from rlcli.data.text_files import COMPRESSIONS, read_lines
from rlcli.system.errors import UserError, first_line

log = logging.getLogger(__name__)

FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
FORMATS |= {".parquet": "parquet", ".arrow": "arrow"}
TEXT_READERS = {"json": read_json, "csv": read_csv, "text": read_lines}
UNREADABLE = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".pdf", ".png", ".jpg", ".jpeg", ".wav", ".mp3", ".mp4")
ANY_SPLIT = ""

Splits = dict[str, Callable[[], Split]]


def open_source(source: DatasetConfig, key: str, config: Config, for_evaluation: bool) -> Records:
    with _explaining(source, key), ExitStack() as cleanup:
        splits = _find_splits(source, key, config, cleanup)
        names = [name for name in splits if name != ANY_SPLIT]
        wanted = ["test", "validation"] if for_evaluation else ["train"]
        default = next((name for name in wanted if name in names), names[0] if len(names) == 1 else wanted[0])
        open_split = cache(lambda name: splits[name if names else ANY_SPLIT]())
        parts = list(select(source.split or default, names, open_split, f"`{key}.split`: `{source.path}`"))
        if not any(rows for _, rows in parts):
            raise UserError(f"`{key}`: `{source.path}` has no rows. Check the file and `split`.")
        for split, rows in parts:
            yield from split.read(rows)


@contextmanager
def _explaining(source: DatasetConfig, key: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Arrow and the Hub each have exceptions of their own.
        raise UserError(
            f"`{key}`: cannot read `{source.path}`: {first_line(error.__cause__ or error)}. "
            "Check the path and the format, or the Hub id and its `name`."
        ) from None


def _find_splits(source: DatasetConfig, key: str, config: Config, cleanup: ExitStack) -> Splits:
    local = config.find(source.path)
    names_a_format = source.path in FORMATS.values() and bool(source.data_files)  # As in `load_dataset("json", ...)`.
    if local or names_a_format:
        return _local_splits(local, source, key, config)
    if re.match("https?://", source.path):
        file = _download(source.path, Path(cleanup.enter_context(TemporaryDirectory(prefix="rlcli-"))))
        return {ANY_SPLIT: lambda: Split.of(lambda: _read_file(file, source.path, source.ds_type or _format_of(file)))}
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) or _suffix(Path(source.path)) in FORMATS:
        folders = " or ".join(map(str, config.folders))
        raise UserError(f"`{key}.path`: there is no `{source.path}` in {folders}.")
    loaded = datasets.load_dataset(source.path, source.name, data_files=source.data_files, revision=source.revision)
    return {name: partial(_arrow_split, table, f"{source.path} {name}") for name, table in loaded.items()}


def _download(url: str, folder: Path) -> Path:
    file = folder / f"data{''.join(Path(urlsplit(url).path).suffixes)}"
    with httpx.stream("GET", url, follow_redirects=True, timeout=60) as response, file.open("wb") as output:
        output.writelines(response.raise_for_status().iter_bytes())
    return file


def _local_splits(local: Path | None, source: DatasetConfig, key: str, config: Config) -> Splits:
    is_file, has_subsets = local and local.is_file(), local and (local / "README.md").exists()
    unused = ["revision", *([] if has_subsets else ["name"]), *(["data_files"] if is_file else [])]
    if ignored := [f"{key}.{name}" for name in unused if getattr(source, name)]:
        log.info(f"No effect on the local `{source.path}`: {', '.join(ignored)}.")

    def of_files(files: list[Path]) -> Split:
        format_name = source.ds_type or (None if local else source.path)
        names = [source.path] if is_file else [_shown(file, config) for file in files]
        readers = [
            partial(_read_file, f, name, format_name or _format_of(f)) for f, name in zip(files, names, strict=True)
        ]
        return Split.of(lambda: (record for read in readers for record in read()))

    if local and is_file:
        return {ANY_SPLIT: partial(of_files, [local])}
    if not local or source.data_files:
        folders = [*([local] if local else []), *config.folders]
        return {ANY_SPLIT: partial(of_files, [f for one in source.data_files or [] for f in _matching(one, folders)])}
    if (local / "state.json").exists():
        return {ANY_SPLIT: partial(_arrow_split, datasets.load_from_disk(str(local)), source.path)}
    if (local / "dataset_dict.json").exists():
        tables = datasets.load_from_disk(str(local))
        return {name: partial(_arrow_split, table, f"{source.path} {name}") for name, table in tables.items()}
    by_split = datasets.load_dataset_builder(str(local), source.name if has_subsets else None).config.data_files
    return {str(name): partial(of_files, list(map(Path, files))) for name, files in by_split.items()}


def _matching(pattern: str, folders: list[Path]) -> list[Path]:
    for folder in folders:
        if found := sorted(glob.glob(pattern, root_dir=folder, recursive=True)):  # noqa: PTH207 (it may be absolute)
            return [folder / name for name in found]
    raise FileNotFoundError(f"nothing matches `{pattern}` in `data_files`")


def _shown(file: Path, config: Config) -> str:
    return str(next((file.relative_to(folder) for folder in config.folders if file.is_relative_to(folder)), file))


def _suffix(file: Path) -> str:
    return (file.with_suffix("") if file.suffix in COMPRESSIONS else file).suffix.lower()


def _format_of(file: Path) -> str:
    if _suffix(file) in UNREADABLE:
        raise UserError(
            f"{file}: rlcli reads text rows from JSONL, JSON, CSV, TSV or Parquet. Save it as one of those."
        )
    return FORMATS.get(_suffix(file), "json")


def _read_file(file: Path, name: str, format_name: str) -> Records:
    if format_name in TEXT_READERS:
        return TEXT_READERS[format_name](file, name)
    split = _arrow_split(datasets.load_dataset(format_name, data_files=glob.escape(str(file)), split="train"), name)
    return split.read(range(split.size))


def _arrow_split(table: Dataset, name: str) -> Split:
    media = [c for c, kind in table.features.items() if re.search(r"\b(Image|Audio|Video|Pdf)\(", repr(kind))]

    def read(rows: range) -> Records:
        picked = table.remove_columns(media).select(rows) if rows else []
        for number, row in zip(rows, picked, strict=True):
            yield Record(f"{name} row {number + 1}", row | dict.fromkeys(media, Media()))

    return Split(len(table), read)
