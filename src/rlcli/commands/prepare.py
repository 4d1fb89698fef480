"""Load and check all that a run needs besides weights, so that a mistake costs seconds. Every command starts here."""

from dataclasses import replace
from datetime import datetime

from transformers import set_seed

from rlcli.commands.choices import with_sampler_chosen
from rlcli.commands.early_checks import check_model, check_training
from rlcli.commands.machine import check_machine
from rlcli.commands.run import Run, context_length
from rlcli.commands.teacher import Student, check_teacher
from rlcli.commands.text import make_decoder, make_renderer
from rlcli.commands.warm_start import check_warm_start, warn_of_other_renderings
from rlcli.config import resolve
from rlcli.config.notes import note_without_images
from rlcli.config.players import players
from rlcli.config.schedule import make_schedule
from rlcli.config.schema import Config
from rlcli.config.specs import Layout, ModelSpec, Schedule
from rlcli.data.example_set import usable_examples
from rlcli.data.examples import ExampleWriter
from rlcli.data.identity import RunPrompts
from rlcli.data.prompt_checks import warn_of_unread_variables
from rlcli.data.renderer import CompletionDecoder, Renderer, load_tokenizer
from rlcli.data.task_set import TaskSet
from rlcli.data.tasks import check_sources, load_examples, load_tasks, warn_of_blanks
from rlcli.models.loading import end_of_turn_ids, processor_for
from rlcli.reporting.best import key_of
from rlcli.reporting.metrics import batch_metrics
from rlcli.rewards.function import Reward
from rlcli.rewards.probes import Probes, ProbeWriter, probe_group
from rlcli.rewards.trial import check_rewards, warn_of_short_contexts
from rlcli.storage.checkpoints import Checkpoint
from rlcli.storage.run_prompts import read_run_prompts
from rlcli.system.errors import Problems
from rlcli.tools.toolbox import describe_tools
from rlcli.training.optimizer import learning_rate_schedule
from rlcli.types import Batch, Group


def prepare(
    config: Config,
    layout: Layout,
    problems: Problems,
    here: Problems,
    evaluated: ModelSpec | None = None,
    runs_here: bool = True,
    run_prompts: RunPrompts | None = None,
    with_teacher: bool = True,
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
    has_tokenizer = model_config or config.tokenizer_config
    tokenizer = problems.attempt(load_tokenizer, model.tokenizer) if has_tokenizer else None
    tools = describe_tools(resolve.tools_spec(config), problems) if config.rollout.tools else []
    if tokenizer is None:
        check_without_tokenizer(config, problems)
        return None

    started_at = checkpoint.started_at if checkpoint else datetime.now()
    renderer, tool_format = make_renderer(config, tokenizer, tools, started_at)
    renderer.processor = processor_for(model, model_config, tokenizer) if model_config else None
    data, context = resolve.data_spec(config), context_length(config, model_config)
    earlier = _earlier_runs(config, checkpoint)
    loaded = problems.attempt(load_tasks, data, renderer, context, run_prompts, earlier)
    if loaded is None or model_config is None:
        _check_rewards(config, {}, None, problems)
        return None
    training, evaluation = loaded
    to_imitate: TaskSet | None = training
    if data.warm_start_datasets and not evaluated:
        to_imitate = problems.attempt(load_examples, data, renderer, context, evaluation)
    rendered = [tasks for tasks in (*loaded, to_imitate) if tasks]
    has_chats = any(tasks.has_chats for tasks in rendered)
    warn_of_unread_variables(config.trl.chat_template_kwargs, renderer, has_chats)
    model = _with_images_counted(config, model, rendered)

    schedule = None if evaluated else _checked_schedule(config, len(training), layout, problems)
    own_end_ids = end_of_turn_ids(model, model_config, tokenizer)
    decoder = make_decoder(config, renderer, tool_format, own_end_ids, has_chats)
    probes = _make_probes(config, training, evaluation, renderer, decoder)
    rewards = _check_rewards(config, probes, schedule, problems)
    _warn_of_what_rewards_miss(config, rewards, training, evaluation)

    if model_size is None or not (evaluated or schedule):
        return None
    run = Run(
        config=config,
        model=model,
        model_config=model_config,
        model_size=model_size,
        renderer=renderer,
        decoder=decoder,
        training=training,
        evaluation=evaluation,
        earlier_runs=earlier,
        rewards=rewards,
        probes=probes,
        tools=tools,
        tool_format=tool_format,
        schedule=schedule,
        checkpoint=checkpoint,
        started_at=started_at,
    )
    return _with_other_signals(run, to_imitate, own_end_ids, with_teacher, problems, here)


def _with_other_signals(
    run: Run, to_imitate: TaskSet | None, own_end_ids: list[int], with_teacher: bool, problems: Problems, here: Problems
) -> Run:
    """Besides reward functions: environments and agents, examples, and a teacher."""
    config, sets = run.config, [tasks for tasks in (run.training, run.evaluation) if tasks]
    if players(config):
        run = replace(run, trials=run.playing.try_out(sets, problems))
    if config.warm_start:
        run = _with_warm_start(run, to_imitate, problems)
    if config.teacher and config.has_rl and with_teacher:
        student = Student(run.model, run.renderer, run.decoder, own_end_ids, sets, run.longest_prompt)
        run = replace(run, teacher=problems.attempt(check_teacher, config, student, run.trains, here))
    if run.trains and not problems.found:
        problems.attempt(_check_best_metric, run)
    return run


def _with_images_counted(config: Config, model: ModelSpec, sets: list[TaskSet]) -> ModelSpec:
    most_images = max(tasks.most_images for tasks in sets)
    if not most_images:
        note_without_images(config)
    return replace(model, most_images=most_images)


def _checked_schedule(config: Config, prompts: int, layout: Layout, problems: Problems) -> Schedule | None:
    schedule = problems.attempt(make_schedule, config, prompts, layout.data_parallel_size)
    if schedule and schedule.steps:
        problems.attempt(learning_rate_schedule, resolve.optimizer_spec(config), schedule)
    return schedule


def _warn_of_what_rewards_miss(
    config: Config, rewards: list[Reward], training: TaskSet, evaluation: TaskSet | None
) -> None:
    sets = [tasks for tasks in (training, evaluation) if tasks]
    longest_rollout = int(training.lengths.max()) + config.trl.max_completion_length
    for reward in rewards:
        warn_of_blanks(sets, reward.index, reward.name, reward.required)
    warn_of_short_contexts(rewards, longest_rollout)


def _with_warm_start(run: Run, to_imitate: TaskSet | None, problems: Problems) -> Run:
    config = run.config
    assert config.warm_start
    renderer, tool_format = run.renderer, run.tool_format
    own_tools = [trial.schemas for trial in run.trials.values() if trial.schemas]
    if tool_format and len(own_tools) == 1:  # The examples offer the tools that RL's episodes will.
        tool_format = tool_format.offering([*(tool.schema for tool in run.tools), *own_tools[0]])
        renderer = tool_format.renderer
    writer = ExampleWriter(renderer, run.decoder, tool_format, config.warm_start.response_field)
    positions = getattr(run.model_config.get_text_config(), "max_position_embeddings", None)
    if to_imitate and run.trains:
        run = replace(run, warm_start=problems.attempt(check_warm_start, config, to_imitate, writer, positions))
    if run.warm_start and config.warm_start.datasets and config.has_rl and not run.trials:
        warn_of_other_renderings(run.warm_start.examples.tasks, run.training)
    if run.evaluation and (run.trains or not config.has_rl):
        run = replace(run, held_out_examples=problems.attempt(usable_examples, run.evaluation, writer, positions))
    return run


def _check_best_metric(run: Run) -> None:
    """Against the keys of a made-up evaluation. Those that a reward logs itself are known only at a real one."""
    best = resolve.best_spec(run.config)
    if not best or not run.evaluation or any(reward.asks_for("log_metric") for reward in run.rewards):
        return
    if run.trials:  # So are the names of an environment's rewards.
        return
    batch = Batch([], labels=run.evaluation.labels)
    if run.rewards or run.teacher:
        for task in run.evaluation.first_of_each_dataset():
            episode = ProbeWriter(task, run.renderer, run.decoder).episode("")
            episode.rewards = {reward.name: 0.0 for reward in run.rewards}
            batch.groups.append(Group(task, [episode]))
    others: dict[str, object] = {"teacher/kl": run.teacher, "loss": run.held_out_examples and not run.config.has_rl}
    others |= dict.fromkeys(["tools/call_frequency", "tools/failure_frequency"], run.tools)
    key_of(best.metric, batch_metrics(batch) | {key: 0.0 for key, is_there in others.items() if is_there})


def check_without_tokenizer(config: Config, problems: Problems) -> None:
    """All that can then be said is whether the data opens and the rewards load."""
    check_sources(resolve.data_spec(config), problems)
    _check_rewards(config, {}, None, problems)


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
    firsts = {key: tasks.first_of_each_dataset() for key, tasks in sets.items()}
    length = config.trl.max_completion_length
    return {key: [probe_group(task, renderer, decoder, length) for task in tasks] for key, tasks in firsts.items()}


def _check_rewards(config: Config, probes: Probes, schedule: Schedule | None, problems: Problems) -> list[Reward]:
    steps = schedule.steps if schedule else 1
    return check_rewards(resolve.rewards_spec(config), probes, config.trl.num_generations, steps, problems)
