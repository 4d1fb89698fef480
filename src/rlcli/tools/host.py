"""Hold tools in a worker process, describe them, and call them."""

import inspect
import json
from collections.abc import Callable
from typing import Any

from rlcli.config.resolve import search_path
from rlcli.config.schema import Config
from rlcli.config.specs import FunctionSpec
from rlcli.system.errors import UserError, first_line, user_traceback
from rlcli.workers.calling import Caller
from rlcli.workers.importing import import_callable


class ToolHost:
    def __init__(self, config: Config, describes: bool) -> None:
        self._config = config
        self._describes = describes
        self._functions: dict[int, Callable[..., Any]] = {}
        self._caller = Caller()

    def load(self, index: int) -> dict[str, Any] | None:
        entry, key = self._config.rollout.tools[index], f"rollout.tools[{index}]"
        function = import_callable(FunctionSpec(entry.path, key, search_path(self._config)))
        try:
            if entry.kwargs is not None or "Callable" in str(inspect.signature(function).return_annotation):
                function = function(**entry.kwargs or {})
        except UserError as error:
            raise UserError(f"`{key}`: {error}") from None
        except Exception as error:
            raise UserError(f"`{key}`: `{entry.path}` failed. Check its `kwargs`.\n{user_traceback(error)}") from None
        self._functions[index] = function
        return _schema(function, key) if self._describes else None

    def call(self, request: tuple[int, dict[str, Any]]) -> str:
        index, arguments = request
        result = self._caller.call(self._functions[index], arguments)
        text = result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False, skipkeys=True)
        return shortened(text, self._config.rollout.max_tool_output)

    def close(self) -> None:
        self._caller.close()


def shortened(text: str, limit: int) -> str:
    """Both ends stay, as an error is usually at the last."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}[...]{text[len(text) - limit // 2 :]}"
    return text.encode(errors="replace").decode()


def _schema(function: Callable[..., Any], key: str) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema  # Slow, and only needed once.

    try:
        return get_json_schema(function)
    except Exception as error:  # It has several exceptions, none of them public.
        raise UserError(
            f"`{key}`: {first_line(error)}. A tool needs a type hint on each argument, and a docstring that "
            "describes each under `Args:`."
        ) from None
