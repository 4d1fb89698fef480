"""A reward as it lives in a worker: made from its entry in the config, and called as TRL calls it."""

import asyncio
import inspect
import json
import math
import numbers
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from rlcli.config.code_paths import is_model_path
from rlcli.config.specs import FunctionSpec, RewardsSpec
from rlcli.system.errors import UserError, user_traceback
from rlcli.system.pictures import opened
from rlcli.system.text import counted
from rlcli.types import Image, Observations
from rlcli.workers.host import then
from rlcli.workers.importing import import_callable, with_variables

SIGNS_OF_A_REWARD = {"prompts", "completions", "completion_ids", "environments"}
LARGEST_VALUE = 1e100  # Sums of the squares of these still fit in a float.


@dataclass(frozen=True)
class Reward:
    """What the trainer knows of a reward. The function itself stays where it was imported."""

    index: int
    name: str
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    settled: tuple[str, ...] = ()  # Given in `kwargs`, so that no column may replace them.
    takes_any: bool = False
    is_model: bool = False
    takes_environments: bool = False  # It runs beside each of TRL's environments, and not in a reward worker.
    takes_text: bool = False  # It gets strings although the prompts are chats.
    probe_scores: tuple[float, ...] = ()
    context_length: int | None = None  # The most tokens that a reward model reads.
    is_built_in: bool = False  # It treats each group alone, so its scores do not depend on what else is in a call.
    per_group: bool = False  # The user has asked for a call for each group.

    def asks_for(self, argument: str) -> bool:
        return argument not in self.settled and (self.takes_any or argument in (*self.required, *self.optional))


@dataclass(frozen=True)
class Call:
    reward: Reward
    arguments: dict[str, Any]
    origins: list[str]  # Of each completion's row.
    seed: int


@dataclass
class Answer:
    scores: list[float | None] = field(default_factory=list)
    observations: Observations = field(default_factory=dict)  # From `log_metric`.
    extra: dict[str, list[Any]] = field(default_factory=dict)  # From `log_extra`.


class RewardFunction:
    def __init__(self, spec: RewardsSpec, index: int, with_weights: bool) -> None:
        self._entry = entry = spec.functions[index]
        seed_libraries(spec.seed)
        self._function: Callable[..., Any]
        if is_model_path(entry.path, entry.search):
            from rlcli.rewards.model import RewardModel  # Most workers never need torch.

            name = entry.name or entry.path.rstrip("/").rpartition("/")[2]
            self._function = model = RewardModel(entry, spec.trust_remote_code, with_weights)
            arguments = "prompts", "completions"
            self._reward = Reward(
                index, name, arguments, is_model=True, is_built_in=True, context_length=model.context_length
            )
        else:
            self._reward, self._function = _load_function(entry, index)

    def describe(self, _: None) -> Reward:
        return self._reward

    def source(self, _: None) -> str:
        """The reward's `kwargs` and code, from which the audit learns the tags and labels that it looks for."""
        code = ""
        if not self._reward.is_model and not self._entry.path.startswith("rlcli."):
            with suppress(OSError, TypeError):
                function = import_callable(self._entry)
                if self._entry.in_memory:  # A notebook's cell is no file.
                    code = inspect.getsource(function)
                else:
                    code = Path(inspect.getfile(function)).read_text(errors="replace")
        return f"{self._entry.kwargs or ''}\n{code}"

    def score(self, call: Call) -> Any:
        """An `Answer`, or a coroutine that gives one."""
        answer = Answer()
        given_order = _order_of_completions(call)
        too_large: list[str] = []  # Raised afterwards, where no `except` of the reward's can swallow it.

        def log_metric(name: str, value: float) -> None:
            number = value if isinstance(value, int) else float(value)
            if abs(number) > LARGEST_VALUE:
                too_large.append(f"{_shown(number)} as `{name}`")
            elif not math.isnan(number):  # As with scores, NaN is no value.
                answer.observations.setdefault(str(name), []).append(float(number))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            answer.extra[str(column)] = logged = json.loads(json.dumps(list(values), default=str))
            if len(logged) != len(call.origins):
                raise ValueError(f"log_extra needs one value for each of {len(call.origins)} completions")

        def finish(result: Any) -> Answer:
            if too_large:
                advice = f"Log numbers within {LARGEST_VALUE:g} of 0"
                raise UserError(f"`{call.reward.name}` gave `log_metric` {too_large[0]}. {advice}.")
            _check_order(given_order, call)
            answer.scores = _checked(result, call)
            return answer

        loggers = {log.__name__: log for log in (log_metric, log_extra) if call.reward.asks_for(log.__name__)}
        seed_libraries(call.seed)
        arguments = {name: with_pillow_images(values) for name, values in call.arguments.items()}
        return then(self._function(**arguments | loggers), finish)

    def score_each(self, calls: list[Call]) -> Any:
        """An `Answer` for each call, or a coroutine that gives them. The calls of an async reward run side by side."""
        answers = list(map(self.score, calls))
        return _all_of(answers, calls) if any(map(inspect.iscoroutine, answers)) else answers


async def _all_of(answers: list[Any], calls: list[Call]) -> list[Any]:
    async def finish(answer: Any, call: Call) -> Any:
        seed_libraries(call.seed)  # Only now does the reward's code begin.
        return await answer if inspect.iscoroutine(answer) else answer

    tasks = [asyncio.create_task(finish(*pair)) for pair in zip(answers, calls, strict=True)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def with_pillow_images(values: Any) -> Any:
    """As `datasets` would give them. An argument without any stays the same list, whose order is checked later."""

    def holds_image(value: Any) -> bool:
        return isinstance(value, Image) or (isinstance(value, list) and bool(value) and isinstance(value[0], Image))

    if isinstance(values, Image):
        return opened(values.data)
    if isinstance(values, list) and any(map(holds_image, values)):
        return list(map(with_pillow_images, values))
    return values


def _load_function(entry: FunctionSpec, index: int) -> tuple[Reward, Callable[..., Any]]:
    named, kwargs = import_callable(entry), with_variables(entry)
    try:
        function = _made_from(named, kwargs)
        parameters = inspect.signature(function).parameters.values()
    except UserError as error:
        raise UserError(f"`{entry.key}`: {error}") from None
    except Exception as error:
        raise UserError(
            f"`{entry.key}`: cannot make a reward of `{entry.path}`. Check its `kwargs`.\n{user_traceback(error)}"
        ) from None
    by_name = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    # A wrapper may copy the name and module of a built-in reward, but not its globals.
    is_built_in = getattr(function, "__globals__", {}).get("__name__", "").startswith("rlcli.rewards.")
    reward = Reward(
        index,
        name=entry.name or _name_of(function, named),
        required=tuple(p.name for p in by_name if p.default is p.empty),
        optional=tuple(p.name for p in by_name if p.default is not p.empty),
        settled=tuple(function.keywords) if isinstance(function, partial) else (),
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
        takes_environments=_takes_environments(function),
        is_built_in=is_built_in,
        per_group=bool(entry.per_group) and not is_built_in,
    )
    return reward, function


def _takes_environments(function: Callable[..., Any]) -> bool:
    """By name, or out of its `**kwargs`."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return "environments" in (*inspect.signature(function).parameters, *(code.co_consts if code else ()))


def _made_from(named: Callable[..., Any], kwargs: dict[str, Any] | None) -> Callable[..., Any]:
    """A class or a factory is called with `kwargs`. A reward has them bound to it."""
    signature = inspect.signature(named)
    if not inspect.isclass(named) and SIGNS_OF_A_REWARD & signature.parameters.keys():
        signature.bind_partial(**kwargs or {})
        return partial(named, **kwargs) if kwargs else named
    if kwargs is None and not inspect.isclass(named) and "Callable" not in str(signature.return_annotation):
        return named
    made: Callable[..., Any] = named(**kwargs or {})
    if not callable(made):
        raise UserError(f"it was called with its `kwargs` and returned a {type(made).__name__}, not a reward function.")
    return made


def _name_of(function: Any, factory: Any) -> str:
    """A factory's inner function is often called just `reward`, so then the factory's name says more."""
    for candidate in (function, factory):
        unwrapped = getattr(candidate, "func", candidate)  # It may be a functools.partial.
        if (name := getattr(unwrapped, "__name__", "reward")) not in ("reward", "<lambda>"):
            return str(name)
    return str(getattr(factory, "__name__", type(factory).__name__)).strip("<>")


def seed_libraries(seed: int) -> None:
    """So that a reward that draws random numbers gives the same scores after a resume."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _checked(result: Any, call: Call) -> list[float | None]:
    """Anything but one number or None for each completion is refused."""

    def refuse(what: str) -> UserError:
        return UserError(
            f"`{call.reward.name}` returned {what}. "
            f"It must return a list of {len(call.origins)} finite numbers, one per completion, or None for no score."
        )

    result = _without_arrays(result)
    if callable(result):
        raise refuse("a function (a factory needs `kwargs: {}` in its entry)")
    if not isinstance(result, Sequence) or isinstance(result, str | bytes | Mapping):
        raise refuse(f"a {type(result).__name__} ({result!r:.60})")
    if len(result) != len(call.origins):
        raise refuse(counted(len(result), "value"))
    scores: list[float | None] = []
    for value, origin in zip(map(_without_arrays, result), call.origins, strict=True):
        if value is not None and (not isinstance(value, numbers.Real) or value in (math.inf, -math.inf)):
            raise refuse(f"{value!r:.60} for {origin}")
        if isinstance(value, int | float) and abs(value) > LARGEST_VALUE:
            raise UserError(
                f"`{call.reward.name}` returned {_shown(value)} for {origin}, which would overflow the advantages. "
                f"Keep scores within {LARGEST_VALUE:g} of 0."
            )
        scores.append(None if value is None or math.isnan(value) else float(value))  # NaN is no score, as in TRL.
    return scores


def _order_of_completions(call: Call) -> list[list[int]]:
    return [list(map(id, call.arguments.get(name, ()))) for name in ("completions", "completion_ids")]


def _check_order(given: list[list[int]], call: Call) -> None:
    """Scores that follow a sorted or shuffled list would go to the wrong completions."""
    for before, after in zip(given, _order_of_completions(call), strict=True):
        if before != after and sorted(before) == sorted(after):
            raise UserError(
                f"`{call.reward.name}` changed the order of its completions, so its scores would go to the wrong "
                "ones. Sort or shuffle a copy, and return the scores in the order given."
            )


def _shown(number: Any) -> str:
    """An integer may be too large for a float."""
    return format(Decimal(number), ".3g") if isinstance(number, int) else repr(number)


def _without_arrays(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
