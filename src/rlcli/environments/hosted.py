"""An environment or an agent as it lives in a worker: loaded once, and then forked for the episodes that run at once.

A process plays one episode at a time. So an episode may block, may seed the global generators and may crash, all
without touching another.
"""

import gc
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rlcli.config.specs import PlayerSpec, RewardsSpec
from rlcli.environments.replies import as_text, read_opening, read_outcome, read_rewards
from rlcli.rewards.function import Call, RewardFunction, seed_libraries, with_pillow_images
from rlcli.system.errors import UserError, did_you_mean, first_line
from rlcli.system.network import LOOPBACK
from rlcli.types import Message
from rlcli.workers.host import then
from rlcli.workers.importing import import_callable, with_variables

NOT_TOOLS = ("reset", "get_reward")


class Start(NamedTuple):
    seed: int
    row: dict[str, Any]  # With `prompt`.
    endpoint: dict[str, str]  # An agent's `base_url`, `api_key` and `model`.


class Hosted:
    def __init__(self, spec: PlayerSpec, modules: Sequence[str]) -> None:
        """`modules` are those that an episode is known to import. Loaded here, they are shared by all the forks."""
        self._function = import_callable(spec.function)
        self._kwargs = with_variables(spec.function) or {}
        for name in modules:
            with suppress(Exception):  # An episode that needs it will report the cause.
                importlib.import_module(name)
        self._known_modules = set(sys.modules)
        self._instance: Any = None

    def new_modules(self, _: None) -> list[str]:
        """The user's own are left out, since importing them may start what a fork cannot inherit."""
        files = {
            name: getattr(sys.modules[name], "__file__", None) for name in sys.modules.keys() - self._known_modules
        }
        installed = sys.prefix, sys.base_prefix
        return [name for name in sys.modules if str(files.get(name)).startswith(installed)]

    def end(self, _: None) -> Any:
        if not _has_close(self._instance):
            return _free_garbage()
        instance, self._instance = self._instance, None
        return then(instance.close(), lambda _: _free_garbage())

    def _check_kwargs(self) -> None:
        try:
            inspect.signature(self._function).bind(**self._kwargs)
        except TypeError as error:
            raise UserError(f"it cannot be made from its `kwargs`: {error}. Change them.") from None

    def _make_environment(self) -> None:
        self._check_kwargs()
        made = self._function(**self._kwargs)
        if callable(made) and (inspect.isclass(made) or not hasattr(made, "reset")):  # It was a factory of factories.
            made = made()
        if not callable(getattr(made, "reset", None)):
            raise UserError(f"it made a `{type(made).__name__}`, which has no method `reset`. Add one.")
        self._instance = made


class HostedEnvironment(Hosted):
    def reset(self, start: Start) -> Any:
        seed_libraries(start.seed)
        self._instance = None
        self._make_environment()
        if not hasattr(self._instance, "step"):
            raise UserError("it has no method `step`. If its methods are tools, name it in `trl.environment_factory`.")
        seed_libraries(start.seed)  # Making it may have imported NumPy, or drawn numbers only the first time.
        row = {
            name: value for name, value in start.row.items() if name != "prompt" or _names(self._instance.reset, name)
        }
        return then(_called_with(self._instance.reset, _with_seed(row, start.seed)), read_opening)

    def step(self, reply: str) -> Any:
        return then(self._instance.step(reply), read_outcome)


class HostedFactory(Hosted):
    """As in TRL, an instance serves one episode after another. One that has `close` is closed, and made anew."""

    def __init__(self, spec: PlayerSpec, modules: Sequence[str], rewards: RewardsSpec, live: Sequence[int]) -> None:
        """`live` are the rewards that take `environments`."""
        self._rewards = {index: RewardFunction(rewards, index, with_weights=False) for index in live}
        super().__init__(spec, modules)

    def reset(self, start: Start) -> Any:
        seed_libraries(start.seed)
        if self._instance is None:
            self._make_environment()
        seed_libraries(start.seed)
        row = _with_seed(start.row, start.seed) if _names(self._instance.reset, "seed") else start.row
        return then(_called_with(self._instance.reset, row), partial(_as_users_words, source="reset"))

    def schemas(self, _: None) -> list[dict[str, Any]]:
        before = set(sys.modules)
        from transformers.utils.chat_template_utils import get_json_schema  # Slow, and only needed once.

        self._known_modules |= sys.modules.keys() - before  # No episode needs these.
        schemas = []
        for name, method in self._tools().items():
            try:
                schemas.append(get_json_schema(method))
            except Exception as error:  # It has several exceptions, none of them public.
                raise UserError(
                    f"its method `{name}` is a tool: {first_line(error)}. A tool needs a type hint on each argument, "
                    "and a docstring that describes each under `Args:`. If it is no tool, begin its name with `_`."
                ) from None
        return schemas

    def use(self, call: Message) -> Any:
        """The result as text, and whether it is an error. TRL shows an exception to the model in just this way."""

        def failed(error: Exception) -> tuple[str, bool]:
            return str({"error": str(error)}), True

        def succeeded(result: Any) -> tuple[str, bool]:
            return str(result) if result is None else as_text(result, call["name"]), False

        async def awaited(coroutine: Any) -> tuple[str, bool]:
            try:
                result = await coroutine
            except Exception as error:
                return failed(error)
            return succeeded(result)

        try:
            result = getattr(self._instance, call["name"])(**call["arguments"])
        except Exception as error:
            return failed(error)
        return awaited(result) if inspect.iscoroutine(result) else succeeded(result)

    def get_reward(self, _: None) -> Any:
        if not hasattr(self._instance, "get_reward"):
            return {}
        name = type(self._instance).__name__
        return then(
            self._instance.get_reward(), lambda result: read_rewards(result, name, "get_reward") or {name: None}
        )

    def score(self, call: Call) -> Any:
        call.arguments["environments"] = [self._instance]
        return self._rewards[call.reward.index].score(call)

    def _tools(self) -> dict[str, Callable[..., Any]]:
        """They are looked up on the class, so that no property is run."""
        names = [name for name, _ in inspect.getmembers(type(self._instance), inspect.isfunction)]
        methods = {name: getattr(self._instance, name) for name in names if not name.startswith("_")}
        hooks = [*NOT_TOOLS, "close"] if _has_close(self._instance) else NOT_TOOLS
        return {name: method for name, method in methods.items() if name not in hooks and inspect.ismethod(method)}


class HostedAgent(Hosted):
    def __init__(self, spec: PlayerSpec, modules: Sequence[str]) -> None:
        # A proxy from the environment must not get the agent's requests, nor its key.
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if exempt != "*":
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [exempt, LOOPBACK]))
        super().__init__(spec, modules)

    def run(self, start: Start) -> Any:
        seed_libraries(start.seed)
        agent, settings = self._function, self._kwargs
        if self._is_factory():
            self._check_kwargs()
            agent, settings = self._function(**self._kwargs), {}
            self._instance = agent
        if not callable(agent) or not _takes(agent, "base_url"):
            raise UserError("it takes no `base_url`, so it cannot reach the model. Add `base_url, api_key, model`.")
        if unknown := [name for name in settings if not _takes(agent, name)]:
            raise UserError(f"it has no argument `{unknown[0]}`. Remove that from its `kwargs`.")
        arguments = _with_seed(start.row, start.seed) | settings | start.endpoint
        return then(_called_with(agent, arguments), lambda result: read_rewards(result, "agent", "the agent") or None)

    def _is_factory(self) -> bool:
        """As with rewards, `kwargs` go to a class or a factory, or else to the function itself."""
        if inspect.isclass(self._function) or "Callable" in str(inspect.signature(self._function).return_annotation):
            return True
        return bool(self._kwargs) and not _takes(self._function, "base_url")


def _free_garbage() -> None:
    """Python would leave dozens of HTTP clients in each of hundreds of processes. What a fork inherited is skipped."""
    gc.collect()


def _as_users_words(result: Any, source: str) -> list[Message]:
    return [{"role": "user", "content": as_text(result, source)}]


def _with_seed(row: dict[str, Any], seed: int) -> dict[str, Any]:
    """A row's own `seed` wins, so that a file can list the tasks to hold out."""
    own = row.get("seed")
    if isinstance(own, str) and own.strip().isdecimal():
        own = int(own)
    return row | {"seed": seed if own in (None, "") else own}


def _names(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.name == name or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _called_with(function: Callable[..., Any], available: dict[str, Any]) -> Any:
    """Call it with the arguments that it names."""
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic and name not in available:
            raise UserError(
                f"`{getattr(function, '__name__', 'it')}` needs the argument `{name}`, but there is no such column."
                f"{did_you_mean(name, map(str, available))} It can have: {', '.join(map(str, available))}."
            )
    taken = {str(name): value for name, value in available.items() if _takes(function, str(name))}
    return function(**{name: with_pillow_images(value) for name, value in taken.items()})


def _has_close(instance: Any) -> bool:
    """A `close` that needs arguments is something else, such as a tool that shuts a door."""
    try:
        inspect.signature(instance.close).bind()
    except (AttributeError, TypeError):
        return False
    return True
