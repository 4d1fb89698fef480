"""Hold reward functions and call them. Anything but one number or None per completion is refused."""

import json
import math
import numbers
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rlcli.config.schema import Config
from rlcli.rewards.calls import Answer, Call, Reward
from rlcli.rewards.loading import load_reward
from rlcli.system.errors import UserError
from rlcli.workers.calling import Caller


class Host:
    def __init__(self, config: Config, with_weights: bool) -> None:
        self._config = config
        self._with_weights = with_weights
        self._functions: dict[int, Callable[..., Any]] = {}
        self._caller = Caller()

    def load(self, index: int) -> Reward:
        _seed_libraries(self._config.seed)
        reward, self._functions[index] = load_reward(self._config, index, self._with_weights)
        return reward

    def call(self, call: Call) -> Answer:
        answer, reward = Answer(), call.reward

        def log_metric(name: str, value: float) -> None:
            answer.metrics.setdefault(str(name), []).append(float(value))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            answer.extra[str(column)] = logged = json.loads(json.dumps(list(values), default=str))
            if len(logged) != len(call.origins):
                raise ValueError(f"log_extra needs one value for each of {len(call.origins)} completions")

        loggers = {logger.__name__: logger for logger in (log_metric, log_extra) if reward.asks_for(logger.__name__)}
        _seed_libraries(call.seed)
        try:
            result = self._caller.call(self._functions[reward.index], call.arguments | loggers)
        except UserError as error:
            raise UserError(f"`trl.reward_funcs[{reward.index}]`: {error}") from None
        answer.scores = _checked(result, call)
        return answer

    def close(self) -> None:
        self._caller.close()


def _seed_libraries(seed: int) -> None:
    """So that a reward that draws random numbers gives the same scores after a resume."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _checked(result: Any, call: Call) -> list[float | None]:
    def refuse(what: str) -> UserError:
        return UserError(
            f"`trl.reward_funcs[{call.reward.index}]`: `{call.reward.name}` returned {what}. "
            f"It must return a list of {len(call.origins)} finite numbers, one per completion, or None for no score."
        )

    result = result.tolist() if hasattr(result, "tolist") else result
    if callable(result):
        raise refuse("a function (a factory needs `kwargs: {}` in its entry)")
    if not isinstance(result, Sequence) or isinstance(result, str | bytes | Mapping):
        raise refuse(f"a {type(result).__name__} ({result!r:.60})")
    if len(result) != len(call.origins):
        raise refuse(f"{len(result)} value{'' if len(result) == 1 else 's'}")
    scores: list[float | None] = []
    for value, origin in zip(result, call.origins, strict=True):
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is not None and (not isinstance(value, numbers.Real) or abs(float(value)) == math.inf):
            raise refuse(f"{value!r:.60} for {origin}")
        scores.append(None if value is None or math.isnan(value) else float(value))  # NaN is missing, as in TRL.
    return scores
