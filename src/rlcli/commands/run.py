"""A run that has passed its checks: all that `prepare` has loaded for it, which is everything but weights."""

from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
from transformers import PreTrainedConfig

from rlcli.commands.players import Playing, Trial
from rlcli.commands.teacher import CheckedTeacher
from rlcli.commands.warm_start import WarmStart
from rlcli.config import resolve
from rlcli.config.players import players
from rlcli.config.schema import Config
from rlcli.config.specs import ModelSpec, Schedule
from rlcli.data.example_set import ExampleSet
from rlcli.data.identity import RunPrompts
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.data.task_set import TaskSet
from rlcli.data.tasks import prompt_limit, trained_prompts
from rlcli.data.tool_formats import ToolFormat
from rlcli.planning.workload import ModelSize
from rlcli.rewards.function import Reward
from rlcli.rewards.probes import Probes
from rlcli.storage.checkpoints import Checkpoint
from rlcli.tools.toolbox import Tool
from rlcli.types import Message

ROOM_FOR_AN_OPENING = 2048  # Tokens that an environment or an agent may add to a row's prompt, unless it is told more.


@dataclass(frozen=True)
class Run:
    config: Config  # With what rlcli has chosen so far.
    model: ModelSpec
    model_config: PreTrainedConfig
    model_size: ModelSize
    renderer: Renderer
    decoder: CompletionDecoder
    training: TaskSet
    evaluation: TaskSet | None
    earlier_runs: list[RunPrompts]  # Of the weights that it starts from.
    rewards: list[Reward]
    probes: Probes
    tools: list[Tool]
    tool_format: ToolFormat | None
    schedule: Schedule | None  # None if a model is only evaluated.
    checkpoint: Checkpoint | None
    started_at: datetime
    warm_start: WarmStart | None = None
    held_out_examples: ExampleSet | None = None  # For the held-out loss.
    teacher: CheckedTeacher | None = None
    trials: dict[str, Trial] = field(default_factory=dict)  # Of each environment and agent, by its key.

    @property
    def trains(self) -> bool:
        return self.schedule is not None

    @property
    def prompts(self) -> RunPrompts:
        held_out = np.empty(0, np.uint64)
        if self.evaluation and not self.config.test_datasets:
            held_out = self.evaluation.identities
        trained = trained_prompts(self.training, self.earlier_runs)
        if self.warm_start:
            trained = np.union1d(trained, self.warm_start.examples.tasks.identities)
        return RunPrompts(trained, held_out)

    @property
    def longest_prompt(self) -> int:
        """Of the rows, or the longest that an environment or an agent may write."""
        config = self.config
        longest = max(int(tasks.lengths.max()) for tasks in (self.training, self.evaluation) if tasks)
        if not players(config):
            return longest
        limit = prompt_limit(resolve.data_spec(config), context_length(config, self.model_config))
        wanted = config.sequence_len or longest + ROOM_FOR_AN_OPENING
        return min(wanted, limit[0]) if limit else wanted

    @property
    def first_prompt(self) -> str | list[Message]:
        task = self.training[0]
        return self.trials[task.player].episode.prompt or "" if task.player else task.prompt

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards or self.trials)

    @property
    def playing(self) -> Playing:
        steps = self.schedule.steps if self.schedule else 1
        return Playing(
            self.config, self.decoder, self.tools, self.tool_format, self.longest_prompt, self.rewards, steps
        )


def context_length(config: Config, model_config: PreTrainedConfig | None) -> int | None:
    limits = []
    if model_config:
        limits.append(getattr(model_config.get_text_config(), "max_position_embeddings", None))
    if config.trl.use_vllm:
        limits.append(config.vllm.max_model_len)
    return min(filter(None, limits), default=None)
