"""Score the policy on held-out prompts."""

from rlcli.config.schema import Config
from rlcli.data.prompts import PromptSet
from rlcli.rollout.episodes import Episodes
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Batch


class Evaluator:
    """Every evaluation uses the same random numbers, so a change in the scores comes from the weights."""

    def __init__(self, prompts: PromptSet, episodes: Episodes, config: Config) -> None:
        self._prompts = prompts
        self._episodes = episodes
        self._count = config.trl.num_generations_eval or config.trl.num_generations
        self._seeds = [derive_seed(config.seed, Purpose.EVALUATION, index) for index in range(len(prompts))]

    def run(self, steps_done: int) -> Batch:
        prompts = [self._prompts[index] for index in range(len(self._prompts))]
        return self._episodes.run(prompts, self._seeds, self._count, steps_done)
