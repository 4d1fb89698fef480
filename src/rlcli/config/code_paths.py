"""What a reward's or a transform's path names, judged from its text and without running anything."""

import re
from importlib.util import find_spec

from rlcli.config.axolotl.tables import SUPERVISED_FORMATS
from rlcli.config.in_memory import stands_for_an_object
from rlcli.config.specs import SearchPath

FUNCTION_FORMS = "Write it as `module.function` or `file.py:function`"

_DOTTED = re.compile(r"[\w-]+(\.[\w-]+)*[.:][^\W\d]\w*")
_IN_FILE = re.compile(r".+\.py:[^\W\d]\w*")
_HUB_ID_OR_FOLDER = re.compile(r"[\w.-]+/[\w.-]+|[\w.~-]*(/[\w.=-]+)+/?")


def is_function_path(path: str) -> bool:
    if stands_for_an_object(path):
        return True
    return bool(_IN_FILE.fullmatch(path) or (_DOTTED.fullmatch(path) and not path.endswith(".py")))


def is_model_path(path: str, search: SearchPath) -> bool:
    """A dotted path is never taken for a model, so a slip in one never reaches the network."""
    if found := search.find(path):
        return found.is_dir() and (not is_function_path(path) or (found / "config.json").exists())
    means_a_file = path.endswith(".py") or meant_function(path, search)
    return bool(_HUB_ID_OR_FOLDER.fullmatch(path)) and not means_a_file


def meant_function(path: str, search: SearchPath) -> str | None:
    """The right spelling of a slip such as `folder/file.py.score`, `folder/file.score` or `folder/file:score`."""
    found = re.fullmatch(r"(.+)[.:]([^\W\d]\w*)", path)
    if not found or path.endswith(".py"):
        return None
    source, name = found.groups()
    if source.endswith(".py"):
        return f"{source}:{name}"
    if search.find(f"{source}.py"):
        return f"{source}.py:{name}"
    return None


def function_advice(path: str, search: SearchPath) -> str:
    meant = meant_function(path, search)
    return f"Write it as `{meant}`" if meant else FUNCTION_FORMS


def transform_problem(path: str, search: SearchPath) -> str | None:
    """Why a path from `transform_path` cannot be imported, if that is plain without trying."""
    written = path.removesuffix(".default")
    if not is_function_path(path):
        return f"`{written}` cannot name a transform. {function_advice(written, search)}."
    module = re.split("[.:]", path)[0]
    if module in SUPERVISED_FORMATS and not (search.find(f"{module}.py") or search.find(module) or find_spec(module)):
        return (
            f"`{written}` is one of Axolotl's formats for supervised data, which rlcli does not have. Remove `type`, "
            "and name the prompt's column in `prompt_field`. To train on its answers, add `warm_start`. To join "
            "columns, write a transform as in docs/data.md."
        )
    return None


def transform_path(name: str) -> str:
    """As in Axolotl, a module alone means its `default`."""
    return name if "." in name or ":" in name or stands_for_an_object(name) else f"{name}.default"
