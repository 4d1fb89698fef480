"""Fingerprints of the code and the weights that a run reads, by which a resumed run notices that they were replaced."""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from rlcli.config.code_paths import is_model_path
from rlcli.config.specs import FunctionSpec, ModelSpec, SearchPath
from rlcli.workers.importing import home_folder

SAMPLES, SAMPLE_BYTES = 64, 2**14


def fingerprint_inputs(
    model: ModelSpec, functions: Iterable[FunctionSpec], teacher: ModelSpec | None = None
) -> dict[str, str]:
    """By what a message calls each input. No name holds a full path, so a project may move."""
    found = {"the weights of `base_model`": _weights(model.source, "config.json", model.revision)}
    if model.lora and model.lora.source:
        found["the adapter in `lora_model_dir`"] = _weights(model.lora.source, "adapter_config.json")
    if teacher:
        found["the weights of `teacher.model`"] = _weights(teacher.source, "config.json", teacher.revision)
    for function in functions:
        if is_model_path(function.path, function.search):
            found[f"the weights of `{function.key}`"] = _weights(function.search.locate(function.path), "config.json")
        else:
            found |= _code(function)
    return {name: fingerprint for name, fingerprint in found.items() if fingerprint}


def _weights(source: str, config_file: str, revision: str | None = None) -> str | None:
    """By content, so that neither a copy nor a new commit of the same weights counts as a change."""
    folder = Path(source)
    if not folder.is_dir():
        cached = try_to_load_from_cache(source, config_file, revision=revision)
        if not isinstance(cached, str):
            return None
        folder = Path(cached).parent
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*model*.bin")):
        with suppress(OSError), path.open("rb") as file:
            size = path.stat().st_size
            # Training changes weights throughout, so a megabyte from all over a file tells it from another.
            for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                file.seek(start)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def _code(function: FunctionSpec) -> dict[str, str]:
    """The function's file, and those of the user's that it imports. Installed packages are left out."""
    home = home_folder(function.path, function.search)
    if home is None:
        return {}
    source = function.path.rpartition(":" if ":" in function.path else ".")[0]
    search = SearchPath([home, *function.search.folders])
    waiting = [home / Path(source).name] if source.endswith(".py") else list(_module_files(source, search))
    found: dict[Path, str] = {}
    while waiting:
        if (file := waiting.pop()) not in found:
            with suppress(OSError, SyntaxError, ValueError):
                content = file.read_bytes()
                found[file] = hashlib.sha256(content).hexdigest()
                waiting += _imported_files(ast.parse(content), file, search)
    return {_name_of(file, search): fingerprint for file, fingerprint in found.items()}


def _imported_files(tree: ast.Module, file: Path, search: SearchPath) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, search)
        elif isinstance(node, ast.ImportFrom):
            within = SearchPath(list(file.parents)[node.level - 1 : node.level]) if node.level else search
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), within)


def _module_files(module: str, search: SearchPath) -> Iterator[Path]:
    """Importing `a.b` runs `a` too."""
    parts = module.split(".")
    for length in range(1, len(parts) + 1):
        stem = "/".join(parts[:length])
        if file := search.find(f"{stem}/__init__.py") or search.find(f"{stem}.py"):
            yield file


def _name_of(file: Path, search: SearchPath) -> str:
    return next((str(file.relative_to(folder)) for folder in search.folders if file.is_relative_to(folder)), file.name)
