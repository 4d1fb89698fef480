"""What each dataset of a run is called, and which rewards score it.

A run has one list of rewards: those of `trl.reward_funcs`, and then any others that datasets name. Each dataset has a
weight for every one of them, which is None for a reward that it does not list.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from rlcli.config import in_memory
from rlcli.config.schema import Config
from rlcli.config.sections import DatasetConfig
from rlcli.config.specs import SEEDS
from rlcli.config.trl_section import RewardConfig

_EXTENSIONS = re.compile(r"(\.[a-z]+\d?)+$", re.IGNORECASE)

Weights = tuple[float | None, ...]


def labels_of(entries: Sequence[DatasetConfig]) -> list[str]:
    """For each entry, the shortest of its possible names that no other one has."""
    choices = [list(_possible_labels(entry, number)) for number, entry in enumerate(entries, 1)]
    users = Counter(label for own in choices for label in set(own))
    return [next((label for label in own if users[label] == 1), own[-1]) for own in choices]


def _possible_labels(entry: DatasetConfig, number: int) -> Iterator[str]:
    if entry.label:
        yield entry.label
        return
    if entry.path == SEEDS:
        yield "seeds"
        return
    path = PurePosixPath(urlsplit(entry.path).path if "://" in entry.path else entry.path)
    stem = _EXTENSIONS.sub("", path.name) or "data"
    stem = stem.removeprefix(in_memory.PREFIX).removesuffix(">")
    yield stem
    files = [PurePosixPath(name).stem for name in entry.data_files or []]
    for detail in filter(None, [entry.name, *files[:1], entry.split]):
        yield f"{stem}-{detail}".replace("/", "-")
    if path.parent.name:
        yield f"{path.parent.name}-{stem}"
    yield f"{stem}-{number}"


@dataclass(frozen=True)
class RewardTable:
    rewards: dict[str, RewardConfig]  # By the key that first names each.
    weights: dict[str, Weights]  # By the dataset's key.

    @property
    def usual_weights(self) -> list[float]:
        """Each reward's weight in the first training dataset that gives it one, or else 0."""
        training = [weights for key, weights in self.weights.items() if key.startswith("datasets")]
        return [next(filter(None, by_dataset), 0.0) for by_dataset in zip(*training, strict=True)]


def reward_table(config: Config) -> RewardTable:
    rewards: dict[str, RewardConfig] = {}
    by_dataset: dict[str, dict[str, float]] = {}
    # The run's own rewards come first, whichever dataset is the first to use them.
    lists = sorted(reward_lists(config).items(), key=lambda item: item[1].key != "trl")
    for dataset, listed in lists:
        by_dataset[dataset] = own = {}
        for index, entry in enumerate(listed.rewards):
            known = (key for key, reward in rewards.items() if reward == entry and key not in own)
            key = next(known, f"{listed.key}.reward_funcs[{index}]")
            rewards[key] = entry
            own[key] = dict(enumerate(listed.weights)).get(index, 1.0)
    in_order = (key for key in config.all_datasets if key in by_dataset)
    return RewardTable(rewards, {dataset: tuple(map(by_dataset[dataset].get, rewards)) for dataset in in_order})


@dataclass(frozen=True)
class RewardList:
    key: str  # Of the section or entry that names the rewards.
    rewards: list[RewardConfig]
    weights: list[float]


def reward_lists(config: Config) -> dict[str, RewardList]:
    """By the dataset's key. An evaluation set is scored like the training set of the same label, if there is one."""
    of_run = RewardList("trl", config.trl.reward_funcs, config.trl.weights)
    lists: dict[str, RewardList] = {}
    by_label: dict[str, RewardList] = {}
    for name, entries in (("datasets", config.datasets), ("test_datasets", config.test_datasets)):
        for index, (entry, label) in enumerate(zip(entries, labels_of(entries), strict=True)):
            key, listed = f"{name}[{index}]", by_label.get(label, of_run)
            if entry.reward_funcs is not None:
                listed = RewardList(key, entry.reward_funcs, [1.0] * len(entry.reward_funcs))
            if entry.reward_weights is not None:
                listed = RewardList(listed.key, listed.rewards, entry.reward_weights)
            lists[key] = by_label[label] = listed
    return lists
