"""The rewards that environments and agents give. Their names are known only once they have been given.

Credit and the logs want one table, so every episode of a batch gets the same names in the same order: the reward
functions', and then these, sorted. A name that an episode lacks is 0 if its environment has ever given it, as a sum
over no turns is. If only other environments give it, it is missing.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rlcli.config.specs import PlayerSpec
from rlcli.rewards.function import Reward
from rlcli.system.errors import did_you_mean
from rlcli.types import Episode, Group

log = logging.getLogger(__name__)


class NamedRewards:
    def __init__(self, players: Mapping[str, PlayerSpec], functions: Sequence[Reward]) -> None:
        self.known: dict[str, list[str]] = {key: [] for key in players}  # By environment. Checkpoints keep this.
        self._players = players
        self._functions = [reward.name for reward in functions]
        self._live = {reward.name for reward in functions if reward.takes_environments}
        self._has_checked: set[str] = set()

    def learn(self, known: Mapping[str, Sequence[str]]) -> None:
        for key in self.known.keys() & known.keys():
            self.known[key] = sorted({*self.known[key], *known[key]} - self._live)

    def join(self, groups: Sequence[Group]) -> None:
        """Add them to each episode's rewards and total, and their weights to each task. This may be repeated."""
        if not self._players:
            return
        for group in groups:
            self.learn({group.task.player: [name for one in group.episodes for name in one.own_rewards or {}]})
        names = sorted({name for own in self.known.values() for name in own})
        for group in groups:
            key = group.task.player
            own = {name: self._players[key].weights.get(name, 1.0) for name in self.known.get(key, [])}
            weights = (*group.task.reward_weights[: len(self._functions)], *map(own.get, names))
            group.task = replace(group.task, reward_weights=weights)
            for episode in group.episodes:
                episode.rewards = {name: episode.rewards[name] for name in self._functions}
                episode.rewards |= {
                    self._logged_as(name): _score(episode, name) if name in own else None for name in names
                }
                episode.total_reward = weighted_total(episode, group.task.weights_or([]))

    def warn_of_missing_names(self, groups: Sequence[Group]) -> None:
        """Once for each environment. A misspelt name in its `weights` would leave the real one at weight 1."""
        for key in {group.task.player for group in groups if group.task.player} - self._has_checked:
            self._has_checked.add(key)
            known = self.known[key]
            if not known and not self._functions:
                log.warning(f"`{key}` has given no reward so far. Return one, or add `trl.reward_funcs`.")
            for name in self._players[key].weights.keys() - known:
                log.warning(
                    f"`{key}.weights` names `{name}`, but the rewards so far are {known}.{did_you_mean(name, known)} "
                    "If it is only seldom earned, give it as 0 in the other episodes."
                )

    def _logged_as(self, name: str) -> str:
        if name not in self._functions:
            return name
        taken = {*self._functions, *(other for own in self.known.values() for other in own)}
        while name in taken:
            name += "_own"
        return name


def _score(episode: Episode, name: str) -> float | None:
    return None if episode.own_rewards is None else episode.own_rewards.get(name, 0.0)


def weighted_total(episode: Episode, weights: list[float]) -> float | None:
    pairs = zip(weights, episode.rewards.values(), strict=True)
    terms = [weight * score for weight, score in pairs if score is not None]
    return sum(terms) if terms else None
