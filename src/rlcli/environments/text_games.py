"""TextArena's games for one player."""

import inspect
import logging
import pkgutil
from collections.abc import Sequence
from typing import Any

from rlcli.environments.adapting import as_list, refuse_unknown, without_thinking
from rlcli.system.errors import UserError, did_you_mean, first_line
from rlcli.system.extras import needing_extra

log = logging.getLogger(__name__)

REWARDS = ("won", "score", "finished")
PLAYER = 0


def textarena(name: str, rewards: str | Sequence[str] = "won", **settings: Any) -> "Game":
    """`name` is a game's id, such as `GuessTheNumber-v0`, and the settings go to its constructor."""
    with needing_extra("textarena"):
        from textarena import make
        from textarena.envs.registration import ENV_REGISTRY

    if not isinstance(name, str) or name not in ENV_REGISTRY:
        advice = did_you_mean(str(name), ENV_REGISTRY) or " Give an id such as `GuessTheNumber-v0`."
        raise UserError(f"TextArena has no game `{name}`.{advice}")
    rewards = as_list(rewards, "rewards")
    refuse_unknown(rewards, REWARDS, "`textarena`", "reward")
    try:
        _check_settings(name, ENV_REGISTRY[name].entry_point, settings)
        return Game(name, make(name, **settings), rewards)
    except UserError:
        raise
    except Exception as error:  # Games share no exception for a bad setting, and some do not even import.
        _refuse_missing_nltk_data(name, error)
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"TextArena cannot load `{name}` ({cause}). Check `kwargs`, or choose another game.") from None


def _check_settings(name: str, entry_point: Any, settings: dict[str, Any]) -> None:
    if isinstance(entry_point, str):
        entry_point = pkgutil.resolve_name(entry_point)
    parameters = inspect.signature(entry_point).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        refuse_unknown(settings, parameters, f"TextArena's `{name}`", "setting")


def _refuse_missing_nltk_data(name: str, error: Exception) -> None:
    if isinstance(error, LookupError) and "NLTK" in str(error):
        raise UserError(
            f"TextArena's `{name}` needs NLTK's data, which is not here. Run `python -m nltk.downloader words "
            "averaged_perceptron_tagger_eng`. Without a network, copy the data here and set NLTK_DATA to its folder."
        ) from None


class Game:
    def __init__(self, name: str, game: Any, rewards: list[str]) -> None:
        from textarena import Wrapper

        self._name = name
        self._rewards = rewards
        # Moves go through the wrappers, which add missing brackets. Messages are read from below them, because the
        # wrappers repeat the whole history each turn.
        self._wrapped = game
        while isinstance(game, Wrapper):
            game = game.env
        self._game = game

    def reset(self, seed: int) -> str:
        from textarena import SinglePlayerState

        try:
            self._wrapped.reset(num_players=1, seed=seed)
        except Exception as error:
            _refuse_missing_nltk_data(self._name, error)
            if isinstance(error, AssertionError | ValueError) and "player" in str(error).lower():
                raise self._needs_more_players() from None
            raise
        if not isinstance(self._game.state, SinglePlayerState):  # Not every game checks the number.
            raise self._needs_more_players()
        return "\n".join(self._new_messages())

    def step(self, reply: str) -> tuple[str, dict[str, float], bool]:
        try:
            is_done, _ = self._wrapped.step(action=without_thinking(reply))
        except Exception as error:  # Games parse moves loosely, and some fail on one that they did not foresee.
            _refuse_missing_nltk_data(self._name, error)
            log.warning(f"TextArena's `{self._name}` failed on a move, which counts as invalid: {error!r:.200}")
            return "The game cannot play this move, and is over.", self._paid(), True
        messages = self._new_messages()
        if not is_done:
            return "\n".join(messages) or "Make your next move.", self._paid(), False
        scores, details = self._wrapped.close()
        if reason := details[PLAYER].get("reason"):
            messages.append(str(reason))
        return "\n".join(messages), self._final_rewards(scores, details[PLAYER]["invalid_move"]), True

    def _new_messages(self) -> list[str]:
        from textarena import GAME_ID, ObservationType

        _, observations = self._game.get_observation()
        # The echo of a move is marked by its sender in some games, and by its kind in others.
        return [
            str(message)
            for sender, message, kind in observations
            if sender == GAME_ID and kind is not ObservationType.PLAYER_ACTION
        ]

    def _final_rewards(self, scores: dict[int, Any] | None, was_invalid: bool) -> dict[str, float]:
        score = (scores or {}).get(PLAYER)
        if not isinstance(score, int | float):  # After an invalid move, some games put their message here.
            score = 0.0
        if was_invalid:
            # The library pays for the progress so far, so a model would learn to quit while it is ahead. A penalty
            # stays, or quitting would beat losing in games that pay less than 0.
            return self._paid(score=min(score, 0))
        return self._paid(won=score >= 1, score=score, finished=1)

    def _paid(self, **earned: float) -> dict[str, float]:
        return {name: float(earned.get(name, 0)) for name in self._rewards}

    def _needs_more_players(self) -> UserError:
        return UserError(
            f"TextArena's `{self._name}` needs more than one player, and rlcli plays only single-player games. "
            "Choose one such as `GuessTheNumber-v0`."
        )
