"""Load and check everything that a run needs besides weights."""

import logging
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase, set_seed

from rlcli.config.layout import Layout
from rlcli.config.origin import dotted
from rlcli.config.rules import broken_rules
from rlcli.config.schedule import Schedule, make_schedule
from rlcli.config.schema import Config
from rlcli.data.prompts import PromptSet, load_prompts
from rlcli.data.renderer import CompletionDecoder
from rlcli.data.sources import open_source
from rlcli.data.table import Table
from rlcli.data.tokenizer import load_tokenizer
from rlcli.data.tool_formats import ToolFormat, choose_format
from rlcli.models.loading import end_of_turn_ids, load_model_config
from rlcli.models.probe import is_hybrid
from rlcli.planning.model_size import ModelSize, measure_model
from rlcli.rewards.calls import Reward
from rlcli.rewards.probes import probe_rollouts
from rlcli.rewards.trial import Probe, check_rewards
from rlcli.storage.hub import check_hub_id
from rlcli.system.errors import Problems, UserError
from rlcli.system.secrets import hidden_keys
from rlcli.tools.toolbox import Schema, describe_tools
from rlcli.training.optimizer import learning_rate_schedule

log = logging.getLogger(__name__)

MOST_DATASETS_PROBED = 4


@dataclass(frozen=True)
class Inputs:
    model_config: PreTrainedConfig
    model_size: ModelSize | None  # None only if there are problems.
    tokenizer: PreTrainedTokenizerBase
    text: CompletionDecoder
    training: PromptSet
    evaluation: PromptSet | None
    plan: Schedule
    probes: list[Probe]
    rewards: list[Reward]
    tool_schemas: list[Schema]
    tool_format: ToolFormat | None

    @property
    def longest_prompt(self) -> int:
        return max(int(prompts.lengths.max()) for prompts in (self.training, self.evaluation) if prompts)


def load_inputs(config: Config, layout: Layout, scratch: Path, problems: Problems) -> Inputs | None:
    """Every check that can run does, and adds what it finds to `problems`. With no problems there are inputs."""
    set_seed(config.seed)  # Transforms may draw random numbers.
    problems.add(*broken_rules(config))
    for path in hidden_keys(config.as_written()):
        problems.add(f"`{dotted(path)}` is a secret that was left out when this config was written. Put it back.")
    problems.attempt(check_hub_id, config)
    model_config = problems.attempt(load_model_config, config)
    tokenizer = problems.attempt(load_tokenizer, config) if model_config or config.tokenizer_config else None
    model_size = None
    if model_config:
        problems.attempt(_check_context_size, model_config, layout.context)
        model_size = problems.attempt(measure_model, config, model_config)
    if not tokenizer:
        check_sources(config, problems)
    schemas = describe_tools(config, problems) if config.rollout.tools else []
    tools = choose_format(tokenizer, schemas, config.trl.chat_template_kwargs) if tokenizer and schemas else None
    context, encoder = context_length(config, model_config), tools.encoder if tools else None
    sets = tokenizer and problems.attempt(load_prompts, config, tokenizer, context, scratch, encoder)
    if not (model_config and tokenizer and sets):
        check_rewards(config, [], 0, problems)
        return None

    training, evaluation = sets
    if plan := problems.attempt(make_schedule, config, len(training), layout.data_parallel_size):
        problems.attempt(learning_rate_schedule, config, plan)
    stops = [*(tools.stops if tools else []), *config.rollout.stop]
    text = CompletionDecoder(tokenizer, end_of_turn_ids(config, model_config, tokenizer), stops)
    probes = [
        Probe(key, prompt, probe_rollouts(prompt, tokenizer, text, config.trl))
        for key, prompts in (("datasets", training), ("test_datasets", evaluation if config.test_datasets else None))
        for prompt in (prompts.first_of_each_dataset()[:MOST_DATASETS_PROBED] if prompts else [])
    ]
    rewards = check_rewards(config, probes, plan.steps if plan else 1, problems)
    _warn_of_blanks([*training.tables, *(evaluation.tables if evaluation else [])], rewards)
    if not plan:
        return None
    return Inputs(
        model_config, model_size, tokenizer, text, training, evaluation, plan, probes, rewards, schemas, tools
    )


def context_length(config: Config, model_config: PreTrainedConfig | None) -> int | None:
    limits = [model_config and getattr(model_config.get_text_config(), "max_position_embeddings", None)]
    limits += [config.vllm.max_model_len] if config.trl.use_vllm else []
    return min((limit for limit in limits if limit), default=None)


def _warn_of_blanks(tables: list[Table], rewards: list[Reward]) -> None:
    needed = {name: reward.name for reward in rewards for name in reward.required}
    for table in dict.fromkeys(tables):
        for name, reward in needed.items():
            place = f"`{name}`, which the reward `{reward}` needs,"
            if name in table.first_blank:
                log.warning(
                    f"{place} is empty in {table.blanks[name]:,} of {len(table.lengths):,} rows. "
                    f"The first is {table.first_blank[name]}. Fill them in or remove them."
                )
            elif name not in table.columns and any(name in other.columns for other in tables):
                log.warning(
                    f"{place} is not in `{table.reader.source.path}`, so there it is None. "
                    "Rename the column, or have the reward return None for such rows."
                )


def check_sources(config: Config, problems: Problems) -> None:
    """Without a tokenizer, all that can be said of the data is whether it opens."""
    for key in ("datasets", "test_datasets"):
        for index, source in enumerate(getattr(config, key)):
            with problems.collecting():
                next(open_source(source, f"{key}[{index}]", config, for_evaluation=key == "test_datasets"), None)


def _check_context_size(model_config: PreTrainedConfig, size: int) -> None:
    heads = getattr(model_config.get_text_config(), "num_attention_heads", None)
    if size > 1 and (is_hybrid(model_config) or not heads):
        raise UserError("`context_parallel_size`: this model has layers that cannot split a row. Set it to 1.")
    if heads and size > heads:
        best = ", ".join(str(divisor) for divisor in range(1, heads + 1) if heads % divisor == 0)
        raise UserError(
            f"`context_parallel_size` is {size}, but the model has only {heads} attention heads to share out. "
            f"Any size up to {heads} works, and {best} waste nothing."
        )
