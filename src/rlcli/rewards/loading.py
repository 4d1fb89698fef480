"""From an entry of `trl.reward_funcs` to something that can be called."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from rlcli.config.code_paths import is_model_path
from rlcli.config.resolve import search_path
from rlcli.config.schema import Config
from rlcli.config.specs import FunctionSpec
from rlcli.rewards.calls import Reward
from rlcli.system.errors import UserError, user_traceback
from rlcli.workers.importing import import_callable

SIGNS_OF_A_REWARD = {"prompts", "completions", "completion_ids"}


def load_reward(config: Config, index: int, with_weights: bool) -> tuple[Reward, Callable[..., Any]]:
    entry, key = config.trl.reward_funcs[index], f"trl.reward_funcs[{index}]"
    if is_model_path(entry.path, search_path(config)):
        from rlcli.rewards.model import RewardModel  # Most workers never need torch.

        name = entry.name or entry.path.rstrip("/").rpartition("/")[2]
        return Reward(index, name, ("prompts", "completions"), is_model=True), RewardModel(config, index, with_weights)

    named = import_callable(FunctionSpec(entry.path, key, search_path(config)))
    try:
        function = _made_from(named, entry.kwargs)
        parameters = inspect.signature(function).parameters.values()
    except UserError as error:
        raise UserError(f"`{key}`: {error}") from None
    except Exception as error:
        raise UserError(
            f"`{key}`: cannot make a reward of `{entry.path}`. Check its `kwargs`.\n{user_traceback(error)}"
        ) from None
    settled = tuple(function.keywords) if isinstance(function, partial) else ()
    by_name = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    reward = Reward(
        index,
        name=entry.name or _name_of(function, named),
        required=tuple(p.name for p in by_name if p.default is p.empty),
        optional=tuple(p.name for p in by_name if p.default is not p.empty),
        settled=settled,
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )
    return reward, function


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


def _name_of(*candidates: Any) -> str:
    """A factory's inner function is often called just `reward`, so then the factory's name says more."""
    for candidate in (getattr(one, "func", one) for one in candidates):  # Within a functools.partial.
        if (name := getattr(candidate, "__name__", "reward")) not in ("reward", "<lambda>"):
            return str(name)
    return str(getattr(candidates[-1], "__name__", type(candidates[-1]).__name__)).strip("<>")
