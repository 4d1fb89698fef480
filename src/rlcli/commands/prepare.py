"""Load and check all that a run needs besides weights, so that a mistake costs seconds. Every command starts here."""

import os
import shutil
import sysconfig
from dataclasses import dataclass, replace
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from transformers import PreTrainedConfig, set_seed

from rlcli.commands.choices import (
    with_adapters_own_settings,
    with_sampler_chosen,
    with_stored_step_size,
    with_stored_targets,
)
from rlcli.config import resolve
from rlcli.config.notes import log_notes, note_without_images
from rlcli.config.origin import dotted
from rlcli.config.rules import broken_rules
from rlcli.config.schedule import make_schedule
from rlcli.config.schema import Config
from rlcli.config.specs import Layout, ModelSpec, Schedule
from rlcli.data.identity import RunPrompts
from rlcli.data.prompt_checks import warn_of_unread_variables
from rlcli.data.renderer import CompletionDecoder, Renderer, load_tokenizer
from rlcli.data.tasks import TaskSet, check_sources, load_tasks, trained_prompts, warn_of_blanks
from rlcli.data.tool_formats import ToolFormat, choose_format
from rlcli.data.turn_end import with_end_of_template
from rlcli.models.loading import end_of_turn_ids, load_model_config, processor_for
from rlcli.models.probe import recurrent_layers
from rlcli.models.quantised import as_stored
from rlcli.planning.plan import visible_gpus
from rlcli.planning.workload import ModelSize, measure_model
from rlcli.rewards.function import Reward
from rlcli.rewards.probes import Probes, probe_group
from rlcli.rewards.trial import check_rewards, warn_of_short_contexts
from rlcli.sampling.vllm.command import require_executable
from rlcli.sampling.vllm.registry import find_servers
from rlcli.storage.checkpoints import Checkpoint, find_checkpoint
from rlcli.storage.export import check_hub_id, check_hub_token
from rlcli.storage.run_folder import check_free, check_writable
from rlcli.storage.run_prompts import read_run_prompts
from rlcli.system.errors import Problems, UserError
from rlcli.system.secrets import hidden_keys
from rlcli.tools.toolbox import Tool, describe_tools
from rlcli.training.optimizer import learning_rate_schedule

MOST_DATASETS_PROBED = 4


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

    @property
    def trains(self) -> bool:
        return self.schedule is not None

    @property
    def prompts(self) -> RunPrompts:
        held_out = np.empty(0, np.uint64)
        if self.evaluation and not self.config.test_datasets:
            held_out = self.evaluation.identities
        return RunPrompts(trained_prompts(self.training, self.earlier_runs), held_out)

    @property
    def longest_prompt(self) -> int:
        return max(int(tasks.lengths.max()) for tasks in (self.training, self.evaluation) if tasks)


def prepare(
    config: Config,
    layout: Layout,
    problems: Problems,
    here: Problems,
    evaluated: ModelSpec | None = None,
    runs_here: bool = True,
    run_prompts: RunPrompts | None = None,
) -> Run | None:
    """Every check that can run does. If none finds a problem, there is a run.

    `here` gets the problems that only this machine has. With `evaluated`, that model is scored and none is trained.
    `run_prompts` then says which prompts its run trained on and held out.
    """
    config, checkpoint = with_sampler_chosen(config, assumes_vllm=not runs_here), None
    if not evaluated:
        config, checkpoint = check_training(config, layout, problems, here)
    model = evaluated or resolve.model_spec(config)
    set_seed(config.seed)  # Transforms may draw random numbers.

    model_config, model_size = check_model(config, model, layout, problems)
    if model_size and model_size.is_stored_in_four_bits:
        model = replace(model, is_quantised=True)
    if runs_here:
        check_machine(config, model, here)
    tokenizer = None
    if model_config or config.tokenizer_config:
        tokenizer = problems.attempt(load_tokenizer, model.tokenizer)
    tools = describe_tools(resolve.tools_spec(config), problems) if config.rollout.tools else []
    if tokenizer is None:
        check_without_tokenizer(config, problems)
        return None

    started_at = checkpoint.started_at if checkpoint else datetime.now()
    variables = config.trl.chat_template_kwargs
    tool_format = choose_format(tokenizer, [tool.schema for tool in tools], variables) if tools else None
    renderer = tool_format.renderer if tool_format else Renderer(tokenizer, variables)
    renderer.fix_date(started_at)
    renderer.processor = processor_for(model, model_config, tokenizer) if model_config else None
    context = context_length(config, model_config)
    earlier = _earlier_runs(config, checkpoint)
    sets = problems.attempt(load_tasks, resolve.data_spec(config), renderer, context, run_prompts, earlier)
    if sets is None or model_config is None:
        _check_rewards(config, {}, None, problems)
        return None
    training, evaluation = sets
    has_chats = any(tasks.has_chats for tasks in sets if tasks)
    warn_of_unread_variables(variables, renderer, has_chats)
    model = replace(model, most_images=max(tasks.most_images for tasks in sets if tasks))
    if not model.most_images:
        note_without_images(config)

    schedule = None
    if not evaluated and (
        schedule := problems.attempt(make_schedule, config, len(training), layout.data_parallel_size)
    ):
        problems.attempt(learning_rate_schedule, resolve.optimizer_spec(config), schedule)
    stops = [*(tool_format.stops if tool_format else []), *config.rollout.stop]
    end_ids = end_of_turn_ids(model, model_config, tokenizer)
    if has_chats:
        end_ids = with_end_of_template(end_ids, renderer, stops)
    decoder = CompletionDecoder(tokenizer, end_ids, stops, kept=config.tokens)
    probes = _make_probes(config, training, evaluation, renderer, decoder)
    rewards = _check_rewards(config, probes, schedule, problems)
    warn_of_blanks([tasks for tasks in sets if tasks], {name: r.name for r in rewards for name in r.required})
    warn_of_short_contexts(rewards, int(training.lengths.max()) + config.trl.max_completion_length)
    if model_size is None or not (evaluated or schedule):
        return None
    parts = renderer, decoder, training, evaluation, earlier, rewards, probes, tools, tool_format
    return Run(config, model, model_config, model_size, *parts, schedule, checkpoint, started_at)


def check_training(
    config: Config, layout: Layout, problems: Problems, here: Problems
) -> tuple[Config, Checkpoint | None]:
    """Check where the run writes, and take over the settings of a checkpoint or an adapter that it goes on from."""
    log_notes(config, layout.processes)
    output, checkpoint = resolve.output_spec(config), None
    with problems.collecting():
        check_writable(output)
        if checkpoint := find_checkpoint(output):
            config = with_stored_targets(with_stored_step_size(config, checkpoint), checkpoint)
        here.attempt(check_free, output, checkpoint.path if checkpoint else None)
    problems.attempt(check_hub_id, output)
    here.attempt(check_hub_token, output)
    return problems.attempt(with_adapters_own_settings, config) or config, checkpoint


def check_model(
    config: Config, model: ModelSpec, layout: Layout, problems: Problems
) -> tuple[PreTrainedConfig | None, ModelSize | None]:
    # A Config that was made in Python has not been through the loader's checks.
    problems.add(*broken_rules(config))
    for path in hidden_keys(config.as_written()):
        problems.add(f"`{dotted(path)}` is a secret that was left out when this config was written. Put it back.")
    if (model_config := problems.attempt(load_model_config, model)) is None:
        return None, None
    problems.attempt(as_stored, model, model_config)
    problems.attempt(_check_context_size, model_config, layout.context)
    return model_config, problems.attempt(measure_model, model, model_config, config.trl.router_aux_loss_coef)


def check_without_tokenizer(config: Config, problems: Problems) -> None:
    """All that can then be said is whether the data opens and the rewards load."""
    check_sources(resolve.data_spec(config), problems)
    _check_rewards(config, {}, None, problems)


def context_length(config: Config, model_config: PreTrainedConfig | None) -> int | None:
    limits = []
    if model_config:
        limits.append(getattr(model_config.get_text_config(), "max_position_embeddings", None))
    if config.trl.use_vllm:
        limits.append(config.vllm.max_model_len)
    return min(filter(None, limits), default=None)


def _earlier_runs(config: Config, checkpoint: Checkpoint | None) -> list[RunPrompts]:
    folders = [config.find(name) for name in (config.base_model, config.lora_model_dir) if name]
    if checkpoint:
        folders.append(checkpoint.path)
    return list(filter(None, map(read_run_prompts, folders)))


def _make_probes(
    config: Config, training: TaskSet, evaluation: TaskSet | None, renderer: Renderer, decoder: CompletionDecoder
) -> Probes:
    sets = {"datasets": training}
    if evaluation and config.test_datasets:
        sets["test_datasets"] = evaluation
    firsts = {key: tasks.first_of_each_dataset()[:MOST_DATASETS_PROBED] for key, tasks in sets.items()}
    length = config.trl.max_completion_length
    return {key: [probe_group(task, renderer, decoder, length) for task in tasks] for key, tasks in firsts.items()}


def _check_rewards(config: Config, probes: Probes, schedule: Schedule | None, problems: Problems) -> list[Reward]:
    steps = schedule.steps if schedule else 1
    return check_rewards(resolve.rewards_spec(config), probes, config.trl.num_generations, steps, problems)


def _check_context_size(model_config: PreTrainedConfig, size: int) -> None:
    heads = getattr(model_config.get_text_config(), "num_attention_heads", None)
    if size > 1 and (recurrent_layers(model_config) or not heads):
        raise UserError("`context_parallel_size`: this model has layers that cannot split a row. Set it to 1.")
    if heads and size > heads:
        best = ", ".join(str(divisor) for divisor in range(1, heads + 1) if heads % divisor == 0)
        raise UserError(
            f"`context_parallel_size` is {size}, but the model has only {heads} attention heads to share out. "
            f"Any size up to {heads} works, and {best} waste nothing."
        )


def check_machine(config: Config, model: ModelSpec, problems: Problems) -> None:
    if model.is_quantised and not find_spec("bitsandbytes"):
        problems.add("`adapter: qlora` needs bitsandbytes. Run `pip install bitsandbytes`.")
    if visible_gpus():
        problems.attempt(check_compiler)
    server = resolve.server_spec(config, model)
    with problems.collecting():
        if config.trl.use_vllm is not False and not find_servers(server):
            require_executable(server)


def check_compiler() -> None:
    """Triton, which computes the log-probs on a GPU, compiles a little C against Python's headers at first use."""
    if not find_spec("triton"):
        return
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        raise UserError("Triton's GPU kernels need a C compiler. Run `apt-get install gcc`, or name one in CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UserError("Triton's GPU kernels need Python's headers. Run `apt-get install python3-dev`.")
