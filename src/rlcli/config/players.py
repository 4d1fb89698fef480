"""Which environment or agent each dataset is played with. Each goes by the key that names it in the config."""

from collections.abc import Iterator
from typing import NamedTuple

from rlcli.config.code_paths import function_advice, is_function_path
from rlcli.config.mix import labels_of, reward_table
from rlcli.config.schema import Config
from rlcli.config.sections import PlayerConfig
from rlcli.config.specs import AGENT, ENVIRONMENT, FACTORY, SEEDS, PlayerKind
from rlcli.config.trl_section import FactoryConfig


class Player(NamedTuple):
    kind: PlayerKind
    entry: PlayerConfig | FactoryConfig


def _of_the_run(config: Config) -> list[str]:
    named = {ENVIRONMENT: config.rollout.environment, AGENT: config.rollout.agent}
    return [key for key, entry in (named | {FACTORY: config.trl.environment_factory}).items() if entry]


def player_keys(config: Config) -> dict[str, str]:
    """By the dataset's key. An evaluation set is played like the training set of the same label, if there is one."""
    keys: dict[str, str] = {}
    by_label: dict[str, str] = {}
    usual = next(iter(_of_the_run(config)), "")
    for name, entries in (("datasets", config.datasets), ("test_datasets", config.test_datasets)):
        for index, (entry, label) in enumerate(zip(entries, labels_of(entries), strict=True)):
            dataset = f"{name}[{index}]"
            by_label[label] = f"{dataset}.environment" if entry.environment else by_label.get(label, usual)
            if by_label[label]:
                keys[dataset] = by_label[label]
    return keys


def routes(config: Config) -> tuple[str, ...]:
    factories = config.trl.environment_factory
    return tuple(factories) if isinstance(factories, dict) else ()


def players(config: Config) -> dict[str, Player]:
    """Those that some dataset is played with."""
    found: dict[str, Player] = {}
    rollout, factories = config.rollout, config.trl.environment_factory
    for dataset, key in player_keys(config).items():
        if own := config.all_datasets[dataset].environment:
            found[key] = Player("environment", own)
        elif key == ENVIRONMENT and rollout.environment:
            found[key] = Player("environment", rollout.environment)
        elif key == AGENT and rollout.agent:
            found[key] = Player("agent", rollout.agent)
        elif key == FACTORY and isinstance(factories, dict):
            found |= {f"{key}.{name}": Player("factory", entry) for name, entry in factories.items()}
        elif key == FACTORY and isinstance(factories, FactoryConfig):
            found[key] = Player("factory", factories)
    return found


def has_rewards(config: Config) -> bool:
    return bool(reward_table(config).rewards or player_keys(config))


def brings_own_tools(config: Config) -> bool:
    return any(player.kind != "environment" for player in players(config).values())


def broken_player_rules(config: Config) -> Iterator[str]:
    first, *others = _of_the_run(config) or [""]
    if others:
        yield f"`{others[0]}` and `{first}` are two ways to play an episode. Keep one."
    if config.rollout.agent and config.rollout.tools:
        yield "`rollout.tools`: an agent offers and runs its own tools. Give them to the agent, and remove this key."
    if brings_own_tools(config) and config.teacher and config.teacher.context_field:
        yield f"`teacher.context_field` cannot be added to the prompts that `{first}` writes. Remove it."
    if config.datasets[0].path == SEEDS:
        if config.max_steps is None:
            yield "`max_steps` is missing. Without `datasets` there are no epochs, so give the number of steps."
        if routes(config):
            yield f"`{FACTORY}` has several environments, so it needs `datasets` with a column `environment`."
    for key, player in players(config).items():
        if not is_function_path(path := player.entry.path):
            yield f"`{key}`: `{path}` cannot name a class or a function. {function_advice(path, config.search)}."
