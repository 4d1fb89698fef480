"""Call a plain or an async function of the user's."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlcli.system.errors import UserError, user_traceback


class CallFailed(Exception):
    """The user's function raised, crashed or hung. The message says how."""


class CallTimedOut(CallFailed):
    pass


class Caller:
    def __init__(self) -> None:
        self._runner = asyncio.Runner()  # One loop for the whole run, as clients bind to it.
        self._thread = ThreadPoolExecutor(max_workers=1)

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        try:
            result = function(**arguments)
            return self._await(result) if inspect.iscoroutine(result) else result
        except UserError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise CallFailed(user_traceback(error)) from None

    def close(self) -> None:
        self._thread.submit(self._runner.close)
        self._thread.shutdown(wait=False)

    def _await(self, coroutine: Any) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # A notebook's loop has this thread.
            return self._thread.submit(self._runner.run, coroutine).result()
        return self._runner.get_loop().run_until_complete(coroutine)  # Here, where signals work.
