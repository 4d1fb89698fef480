"""What a reward's or a transform's path names, judged from its text and without running anything."""

import re

from rlcli.config.specs import SearchPath

_DOTTED = re.compile(r"[\w-]+(\.[\w-]+)*[.:][^\W\d]\w*")
_IN_FILE = re.compile(r".+\.py:[^\W\d]\w*")
_HUB_ID_OR_FOLDER = re.compile(r"[\w.-]+/[\w.-]+|[\w.~-]*(/[\w.=-]+)+/?")


def is_function_path(path: str) -> bool:
    return bool(_IN_FILE.fullmatch(path) or (_DOTTED.fullmatch(path) and not path.endswith(".py")))


def is_model_path(path: str, search: SearchPath) -> bool:
    """A dotted path is never taken for a model, so a slip in one never reaches the network."""
    if found := search.find(path):
        return found.is_dir() and (not is_function_path(path) or (found / "config.json").exists())
    means_a_file = path.endswith(".py") or search.find(f"{path.rpartition('.')[0]}.py")  # As in `folder/file.score`.
    return bool(_HUB_ID_OR_FOLDER.fullmatch(path)) and not means_a_file


def transform_path(name: str) -> str:
    """As in Axolotl, a module alone means its `default`."""
    return name if "." in name or ":" in name else f"{name}.default"
