"""Where rewards run: in a worker process that is replaced if it hangs or dies, or in this one."""

import copy
import io
import math
from contextlib import AbstractContextManager, ExitStack, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, Protocol

from rlcli.config.code_paths import is_model_path
from rlcli.config.resolve import search_path
from rlcli.config.schema import Config
from rlcli.rewards.calls import Answer, Call, Reward
from rlcli.rewards.host import Host
from rlcli.system.errors import UserError
from rlcli.workers.calling import CallFailed
from rlcli.workers.remote import IMPORT_SECONDS, Remote


class Runner(Protocol):
    def load(self, index: int) -> Reward: ...

    def call(self, call: Call) -> Answer: ...

    def close(self) -> None: ...


def make_runner(config: Config, is_trial: bool) -> Runner:
    """A trial loads no reward model's weights, and hides what rewards print."""
    return (Worker if config.rewards.workers else InProcess)(config, is_trial)


class InProcess:
    def __init__(self, config: Config, is_trial: bool) -> None:
        self._host = Host(config, with_weights=not is_trial)
        self._is_trial = is_trial

    def load(self, index: int) -> Reward:
        with self._output():
            return self._host.load(index)

    def call(self, call: Call) -> Answer:
        with self._output():  # With a copy, so that a function that edits its arguments changes no rollout.
            return self._host.call(copy.deepcopy(call))

    def close(self) -> None:
        self._host.close()

    def _output(self) -> AbstractContextManager[Any]:
        stack = ExitStack()
        if self._is_trial:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        return stack


class Worker:
    def __init__(self, config: Config, is_trial: bool) -> None:
        self._config = config
        self._remote = Remote(partial(Host, config, with_weights=not is_trial), is_quiet=is_trial)

    def load(self, index: int) -> Reward:
        path = self._config.trl.reward_funcs[index].path
        place = f"`trl.reward_funcs[{index}]`: cannot load `{path}`"
        if path.startswith("__main__"):
            raise UserError(f"{place} in a worker process. Move it to a file, or set `rewards.workers: 0`.")
        may_download = is_model_path(path, search_path(self._config))
        try:
            reward: Reward = self._remote.load(index, math.inf if may_download else IMPORT_SECONDS)
        except CallFailed as failure:
            raise UserError(f"{place}. {failure}") from None
        return reward

    def call(self, call: Call) -> Answer:
        self.load(call.reward.index)  # Again, if the process is new.
        answer: Answer = self._remote.call(call, self._config.rewards.timeout)
        return answer

    def close(self) -> None:
        self._remote.close()
