"""From a Config to a ready Trainer. The only place that chooses implementations."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from rich.console import Console

from rlcli.commands.choices import as_used, with_adapters_own_settings, with_sampler_chosen
from rlcli.commands.devices import plan_here
from rlcli.commands.machine import check_machine
from rlcli.commands.prepare import Inputs, load_inputs
from rlcli.config.notes import log_notes
from rlcli.config.schedule import Schedule
from rlcli.config.schema import Config
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.gathered import GatheredPolicy
from rlcli.models.hardware import Hardware, naming_lack_of_memory, select_hardware
from rlcli.models.loading import load_policy
from rlcli.parallel.shared_folder import check_shared_folder
from rlcli.parallel.world import World, join_world
from rlcli.planning.plan import DevicePlan
from rlcli.reporting.display import Display, silence_this_process, without_library_bars
from rlcli.reporting.preview import device_lines
from rlcli.reporting.reporter import Reporter
from rlcli.reporting.terminal import showing_notes
from rlcli.rewards.scoring import open_scorer
from rlcli.rollout.episodes import Episodes
from rlcli.rollout.evaluation import Evaluator
from rlcli.rollout.loader import RolloutLoader
from rlcli.rollout.turns import ToolTurns
from rlcli.sampling.builtin.batch import BuiltinSampler
from rlcli.sampling.fleet import Fleet
from rlcli.sampling.protocol import Sampler
from rlcli.sampling.spread import SpreadSampler
from rlcli.sampling.vllm.addresses import one_per_server
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.launch import ServedModel, server_for_run
from rlcli.sampling.vllm.sampler import VllmSampler
from rlcli.storage import checkpoints
from rlcli.storage.checkpoints import Checkpoint
from rlcli.storage.export import Exporter
from rlcli.storage.run_folder import RunFolder, claim_folder
from rlcli.system import interrupts
from rlcli.system.errors import Problems
from rlcli.tools.toolbox import open_toolbox
from rlcli.trainer import Trainer
from rlcli.training.checkpointer import Checkpointer
from rlcli.training.learner import Learner
from rlcli.training.optimizer import Optimizer
from rlcli.training.resuming import find_checkpoint, report_changes, with_stored_step_size
from rlcli.training.tensor_store import TensorStore


@dataclass(frozen=True)
class Job:
    """What the leader tells the other processes, once the inputs have passed their checks."""

    config: Config
    plan: Schedule
    devices: DevicePlan
    text: CompletionDecoder
    vocabulary_size: int
    is_frozen: bool = False


@dataclass(frozen=True)
class Engine:
    """The parts that every process has. A call on the leader's is repeated on all the others'."""

    whole: GatheredPolicy
    learner: Learner
    tensors: TensorStore
    builtin_sampler: Sampler


def run_process(config: Config) -> None:
    """Play this process's part in a run."""
    with interrupts.handling(), join_world(config) as world:
        if world.is_leader:
            with open_trainer(config, world) as trainer:
                trainer.run()
            world.dismiss()
        else:
            silence_this_process()
            with interrupts.deferred():  # The leader decides when to stop.
                job = world.share(cast(Job, None))
                build_engine(job, select_hardware(job.config), world)
                world.follow()


def build_engine(job: Job, hardware: Hardware, world: World) -> Engine:
    config = job.config
    assert config.pack_length
    check_shared_folder(world, Path(config.output_dir).expanduser())
    with naming_lack_of_memory("loading the model", "Use `adapter: lora` or `qlora`, or `fsdp_config` on more GPUs"):
        policy = load_policy(config, job.vocabulary_size, hardware, world, job.is_frozen)
        learner = Learner(policy, Optimizer(policy, config, job.plan), config, config.pack_length)
    sampler: Sampler = BuiltinSampler(policy, config.trl, job.text, job.devices.wave_bytes)
    if world.size > 1:
        sampler = SpreadSampler(sampler, policy, config.fsdp)
    mirrored = world.mirrored
    return Engine(
        mirrored(GatheredPolicy(policy)), mirrored(learner), mirrored(TensorStore(learner)), mirrored(sampler)
    )


@contextmanager
def open_trainer(config: Config, world: World | None = None) -> Iterator[Trainer]:
    """Build the leader's trainer, and release all that it holds afterwards."""
    world = world or World()
    with ExitStack() as stack:
        console = Console()
        stack.enter_context(showing_notes(console))
        stack.enter_context(without_library_bars(console))
        config, inputs, folder, checkpoint = _check_everything(config, world, stack)
        hardware = select_hardware(config)
        devices = plan_here(config, inputs, world)
        config = as_used(config, inputs, devices)
        if checkpoint:
            report_changes(checkpoint, config, inputs.training.fingerprint)

        display = Display(console, inputs.plan.steps)
        if devices.gpus:
            display.say("\n".join(device_lines(devices.as_facts())))
        job = Job(config, inputs.plan, devices, inputs.text, len(inputs.tokenizer))
        engine, episodes = start_episodes(job, inputs, hardware, world, folder.path, stack)
        if _may_run_out_of_memory(devices, hardware, world):
            engine.learner.rehearse(int(inputs.training.lengths.max()), inputs.plan.prompts_per_step)
        trainer = _assemble(config, inputs, engine, episodes, folder, display)
        _begin(trainer, checkpoint)
        display.say(_describe(config, inputs, engine, world))
        with trainer.reporter.started():
            yield trainer


def _check_everything(
    config: Config, world: World, stack: ExitStack
) -> tuple[Config, Inputs, RunFolder, Checkpoint | None]:
    """The checks of `rlcli validate`. One error lists all that they find."""
    config = with_sampler_chosen(config)
    log_notes(config, world.size)
    problems, checkpoint = Problems(config._origin.locate), None
    with problems.collecting():
        folder = stack.enter_context(claim_folder(config))
        checkpoint = find_checkpoint(config, folder.path)
        folder.check_free(config, checkpoint.path if checkpoint else None)
        config = with_stored_step_size(config, checkpoint) if checkpoint else config
    config = problems.attempt(with_adapters_own_settings, config) or config
    check_machine(config, problems)
    scratch = Path(stack.enter_context(TemporaryDirectory(prefix="rlcli-")))
    inputs = load_inputs(config, world.layout, scratch, problems)
    problems.raise_any()
    assert inputs
    return config, inputs, folder, checkpoint


def _may_run_out_of_memory(devices: DevicePlan, hardware: Hardware, world: World) -> bool:
    """On a CPU a rehearsal takes as long as a step, so it is left out where memory is plentiful."""
    if hardware.device.type != "cpu":
        return True
    return world.processes_per_node * sum(devices.trainer_memory.values()) > hardware.memory_bytes / 4


def start_episodes(
    job: Job, inputs: Inputs, hardware: Hardware, world: World, folder: Path, stack: ExitStack
) -> tuple[Engine, Episodes]:
    """Start vLLM, the rewards and the tools, and load the weights. vLLM is first, as it measures its GPUs."""
    config = job.config
    connections = _connect_to_servers(job, inputs, folder, stack)
    scorer = stack.enter_context(open_scorer(config, inputs.rewards, inputs.plan))
    engine = build_engine(world.share(job), hardware, world)
    servers = [
        stack.enter_context(closing(VllmSampler(connection, engine.whole, config.trl, inputs.text)))
        for connection in connections
    ]
    sampler = servers[0] if servers else engine.builtin_sampler
    if len(servers) > 1:
        sampler = Fleet(servers, config.trl.max_completion_length)
    return engine, Episodes(sampler, inputs.text, _open_tools(config, inputs, stack), scorer, config.trl.weights)


def _connect_to_servers(job: Job, inputs: Inputs, folder: Path, stack: ExitStack) -> list[Connection]:
    config = job.config
    if not config.trl.use_vllm:
        return []
    assert inputs.model_size
    longest_rollout = inputs.longest_prompt + config.trl.max_completion_length
    served = ServedModel(inputs.model_config, inputs.tokenizer, inputs.model_size.sent, longest_rollout)
    return [stack.enter_context(server_for_run(one, served, job.devices, folder)) for one in one_per_server(config)]


def _open_tools(config: Config, inputs: Inputs, stack: ExitStack) -> ToolTurns | None:
    if not inputs.tool_format:
        return None
    toolbox = stack.enter_context(open_toolbox(config, inputs.tool_schemas))
    return ToolTurns(toolbox, inputs.tool_format, inputs.text, config)


def _assemble(
    config: Config, inputs: Inputs, engine: Engine, episodes: Episodes, folder: RunFolder, display: Display
) -> Trainer:
    base_vocabulary = inputs.model_config.get_text_config().vocab_size
    exporter = Exporter(engine.whole, inputs.tokenizer, inputs.text.end_ids, base_vocabulary)
    return Trainer(
        config=config,
        plan=inputs.plan,
        sampler=episodes.sampler,
        loader=RolloutLoader(inputs.training, episodes, config, inputs.plan),
        learner=engine.learner,
        evaluator=Evaluator(inputs.evaluation, episodes, config) if inputs.evaluation else None,
        checkpointer=Checkpointer(folder.path, engine.tensors, exporter, config, inputs.training.fingerprint),
        exporter=exporter,
        folder=folder,
        reporter=Reporter(folder, display, config, inputs.plan),
    )


def _begin(trainer: Trainer, checkpoint: Checkpoint | None) -> None:
    """Restore the checkpoint, if any, and only then touch the folder."""
    trainer.sampler.sync(version=0)  # The noise floor comes from weights that no sync can have got wrong.
    if checkpoint:
        trainer.restore(checkpoint)
    is_continued = trainer.folder.holds(checkpoint.path if checkpoint else None)
    if is_continued:
        checkpoints.set_aside_later(trainer.folder.path, trainer.step)
    trainer.folder.start(trainer.config, resumed_step=trainer.step if is_continued else None)


def _describe(config: Config, inputs: Inputs, engine: Engine, world: World) -> str:
    policy, plan = engine.whole.policy, inputs.plan
    trained = sum(parameter.numel() for parameter in policy.trained_parameters().values())
    what = {None: "all weights", "lora": "LoRA", "qlora": "QLoRA"}[config.adapter]
    where = f"{policy.hardware} ({world.layout})" if world.size > 1 else policy.hardware
    held_out = f", {len(inputs.evaluation):,} held out" if inputs.evaluation else ""
    return (
        f"Training {config.base_model} with {'GDPO' if config.is_gdpo else 'GRPO'} on {where}: "
        f"{what}, {trained:,} parameters\n"
        f"{plan.steps:,} steps of {plan.prompts_per_step} prompts x {config.trl.num_generations} completions, "
        f"from {len(inputs.training):,} prompts{held_out}"
    )
