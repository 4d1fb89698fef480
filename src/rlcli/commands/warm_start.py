"""Check a warm start's examples before the weights load, and give it the config of its own run folder."""

import logging
from dataclasses import dataclass
from pathlib import Path

from rlcli.config import resolve
from rlcli.config.keys import with_settings
from rlcli.config.schedule import warm_start_schedule
from rlcli.config.schema import Config
from rlcli.config.specs import Schedule
from rlcli.data.example_set import ExampleSet, training_examples
from rlcli.data.examples import ExampleWriter
from rlcli.data.prompts import opening_of
from rlcli.data.task_set import TaskSet
from rlcli.reporting.logs import WARM_START
from rlcli.training.optimizer import learning_rate_schedule
from rlcli.types import Message

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmStart:
    examples: ExampleSet
    schedule: Schedule


def warm_start_config(config: Config) -> Config:
    """The supervised steps as a run of their own, which is what `warm-start/` holds."""
    assert config.warm_start
    settings: dict[str, object] = {
        "max_steps": 0,
        "output_dir": str(Path(config.output_dir, WARM_START)),
        "hub_model_id": None,
    }
    if config.warm_start.learning_rate is not None:
        settings["learning_rate"] = config.warm_start.learning_rate
    if config.has_rl:  # The best model is chosen among the steps of RL.
        settings |= {"load_best_model_at_end": None, "early_stopping_patience": None}
        for key in ("wandb_name", "wandb_run_id"):
            if name := getattr(config, key):
                settings[key] = f"{name}-{WARM_START}"
    return with_settings(config, settings)


def check_warm_start(config: Config, tasks: TaskSet, writer: ExampleWriter, context_length: int | None) -> WarmStart:
    examples, own = training_examples(tasks, writer, context_length), warm_start_config(config)
    schedule = warm_start_schedule(own, len(examples))
    learning_rate_schedule(resolve.optimizer_spec(own), schedule)
    limit = config.trl.max_completion_length
    if config.has_rl and (too_long := (examples.response_lengths > limit).sum()):
        log.warning(
            f"{too_long:,} of the warm start's {len(examples):,} responses have more than {limit} tokens, where RL "
            f"cuts a completion off. Raise `trl.max_completion_length` to {examples.response_lengths.max()}."
        )
    return WarmStart(examples, schedule)


def warn_of_other_renderings(examples: TaskSet, training: TaskSet) -> None:
    """What a model learns after one kind of prompt may not carry over to another."""
    of_rl = [opening_of(task.prompt) for task in training.first_of_each_dataset()]
    for task in examples.first_of_each_dataset():
        if opening_of(task.prompt) not in of_rl:
            log.warning(
                f"`warm_start.datasets`: {task.origin} is {_described(opening_of(task.prompt))}, "
                f"but RL's first prompt is {_described(of_rl[0])}. "
                "Unless that is meant, give both the same `system_prompt` and `prompt_field`."
            )


def _described(opening: str | list[Message]) -> str:
    if isinstance(opening, str):
        return "plain text"
    return f"a chat with the system prompt {opening[0]['content']!r:.60}" if opening else "a chat with no system prompt"
