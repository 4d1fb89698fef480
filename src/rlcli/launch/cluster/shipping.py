"""Copy the user's code into a package that Ray's runtime environment takes to every node."""

import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlcli.config.code_paths import is_function_path, transform_path
from rlcli.config.mix import reward_table
from rlcli.config.players import players
from rlcli.config.schema import Config
from rlcli.reporting.logs import RESOLVED_CONFIG
from rlcli.system.errors import UserError
from rlcli.workers.importing import home_folder, shipped_copy

log = logging.getLogger(__name__)

PACKAGE = "rlcli_shipped"
MAX_FILE_BYTES, MAX_TOTAL_BYTES, MAX_FILES = 10**7, 2 * 10**8, 20_000
MARKS_OF_OTHER_FOLDERS = {"pyvenv.cfg", "conda-meta", "tokenizer_config.json", RESOLVED_CONFIG}


def pack_code(config: Config, scratch: Path) -> Path:
    """Whole folders, since code imports its neighbours and reads the files beside it."""
    package = scratch / PACKAGE
    package.mkdir()
    (package / "__init__.py").touch()
    sizes = {file: size for folder in _code_folders(config) for file, size in _within_limits(folder).items()}
    inputs = {config.find(path) for path in config.input_paths.values()}
    if large := [str(file) for file, size in sizes.items() if size > MAX_FILE_BYTES and file not in inputs]:
        log.info(f"Not sent to the nodes with your code, being over {MAX_FILE_BYTES // 10**6} MB: {', '.join(large)}.")
    for file in (file for file, size in sizes.items() if size <= MAX_FILE_BYTES):
        copy = shipped_copy(file, package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    return package


def _code_folders(config: Config) -> set[Path]:
    paths = [reward.path for reward in reward_table(config).rewards.values()]
    paths += [tool.path for tool in config.rollout.tools]
    paths += [player.entry.path for player in players(config).values()]
    paths += [transform_path(source.type) for source in config.all_datasets.values() if source.type]
    return {folder for path in paths if is_function_path(path) and (folder := home_folder(path, config.search))}


def _within_limits(folder: Path) -> dict[Path, int]:
    sizes, total = {}, 0
    for file in _files(folder):
        sizes[file] = size = file.stat().st_size
        total += size if size <= MAX_FILE_BYTES else 0
        if total > MAX_TOTAL_BYTES or len(sizes) > MAX_FILES:
            raise UserError(
                f"Your code's folder goes to every node, and {folder} holds over {MAX_TOTAL_BYTES // 10**6} MB or "
                f"{MAX_FILES:,} files. Move the code to a folder of its own, and name it as `folder/file.py:function`."
            )
    return sizes


def _files(root: Path) -> Iterator[Path]:
    """Without hidden files, which may hold secrets, and without environments, models and runs."""
    for folder, inner, names in os.walk(root, followlinks=True):
        if Path(folder) != root and MARKS_OF_OTHER_FOLDERS & {*names, *inner}:
            inner.clear()
            continue
        ancestors = {path.resolve() for path in (Path(folder), *Path(folder).parents)}  # Links may form a cycle.
        wanted = (name for name in inner if not name.startswith((".", "__pycache__")))
        inner[:] = [name for name in wanted if Path(folder, name).resolve() not in ancestors]
        files = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (file for file in files if file.is_file() and os.access(file, os.R_OK))
