"""`rlcli train`: from a Config to a ready Trainer on the first process, which the others follow."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import cast

from rich.console import Console

from rlcli.commands import build
from rlcli.commands.choices import as_used
from rlcli.commands.devices import plan_here
from rlcli.commands.prepare import prepare
from rlcli.commands.run import Run
from rlcli.commands.stages import Stages
from rlcli.commands.warm_start import warm_start_config
from rlcli.config import resolve
from rlcli.config.schedule import make_layout
from rlcli.config.schema import Config
from rlcli.config.specs import SEEDS, Schedule
from rlcli.data.prompts import opening_of
from rlcli.models.policy import Policy
from rlcli.parallel.world import World, join_world
from rlcli.planning.plan import DevicePlan
from rlcli.reporting.display import silence_this_process, without_library_bars
from rlcli.reporting.logs import WARM_START, writing_to
from rlcli.reporting.preview import device_lines
from rlcli.reporting.terminal import say, showing_notes
from rlcli.storage import run_folder
from rlcli.storage.checkpoints import Checkpoint, newest_whole, report_changes, report_replaced_inputs
from rlcli.storage.claim import Claim
from rlcli.storage.fingerprints import fingerprint_inputs
from rlcli.storage.ownership import Record
from rlcli.storage.run_prompts import write_run_prompts
from rlcli.system import heap, interrupts
from rlcli.system.errors import Problems
from rlcli.system.scratch import clear_abandoned
from rlcli.system.secrets import Secrets, remember_keys
from rlcli.system.streams import surviving_lost_output
from rlcli.system.text import counted
from rlcli.trainer import Trainer
from rlcli.training.tensor_store import stored_kinds
from rlcli.types import OnStep

log = logging.getLogger(__name__)


def run_process(config: Config, on_step: OnStep | None = None) -> None:
    """Play this process's part in a run."""
    layout = make_layout(config, int(os.environ.get("WORLD_SIZE", "1")))
    with interrupts.handling(), surviving_lost_output(), join_world(layout, config.ddp_timeout) as world:
        if world.is_leader:
            with open_trainer(config, world, on_step=on_step) as trainer:
                trainer.run()
            world.dismiss()
        else:
            silence_this_process()
            with interrupts.deferred():  # The leader decides when to stop.
                engine = build.build_engine(world.share(cast(build.EngineSpec, None)), world)
                with _heap_for(engine.policy.policy):
                    world.follow()


@contextmanager
def open_trainer(
    config: Config,
    world: World | None = None,
    wrap_sampler: build.WrapSampler | None = None,
    on_step: OnStep | None = None,
) -> Iterator[Trainer]:
    """Build the leader's trainer, take it through any warm start, and release all that it holds afterwards."""
    world, console = world or World(), Console()
    remember_keys(config.as_written())
    clear_abandoned()
    with showing_notes(console), without_library_bars(console), ExitStack() as stack:
        run, devices, claim = _checked_run(config, world, stack)
        checkpoint, output = run.checkpoint, resolve.output_spec(run.config)
        _report_changes(run)
        if devices.gpus:
            say(console, "\n".join(device_lines(devices.as_facts())))

        parts = build.start(run, devices, world, output.folder, stack, wrap_sampler)
        policy = parts.engine.policy.policy
        stack.enter_context(_heap_for(policy))
        if policy.is_compiled or _may_run_out_of_memory(devices, policy):
            _rehearse(run, parts.engine)
        # vLLM's noise floor comes from weights that no sync can have got wrong.
        parts.sampler.sync(_first_version(run))
        functions = resolve.rewards_spec(run.config).functions + resolve.tools_spec(run.config).functions
        functions += [player.function for player in resolve.player_specs(run.config).values()]
        teacher = run.teacher.model if run.teacher else None
        inputs = fingerprint_inputs(run.model, functions, teacher)  # After loading, which may download the weights.
        if checkpoint:
            report_replaced_inputs(checkpoint, inputs)

        stages = Stages(run, parts, inputs, console, on_step)
        trainer = stages.rl(claim)
        if checkpoint and not checkpoint.is_warm_start:
            _begin_from_stored_warm_start(run, parts.engine, checkpoint)
            trainer.restore(checkpoint)
        if run.warm_start and (not checkpoint or checkpoint.is_warm_start):
            _run_warm_start(stages, claim)
        else:
            claim.check()  # The folder is taken over last, when nothing more can keep the run from starting.
            if not _take_over_folder(run, run.config, trainer.schedule, trainer.steps_done):
                run_folder.set_warm_start_aside(output)
        if trainer.schedule.steps:
            say(console, _describe(run, run.config, trainer))
        with trainer.reporter.started():
            yield trainer


def _heap_for(policy: Policy) -> AbstractContextManager[None]:
    return heap.keeping_freed_memory() if policy.hardware.device.type == "cpu" else nullcontext()


def _run_warm_start(stages: Stages, claim: Claim) -> None:
    run, own, rl = stages.run, warm_start_config(stages.run.config), stages.parts.engine.rl
    assert run.schedule
    claim.check()
    with run_folder.claim_folder(resolve.output_spec(own)) as own_claim:
        trainer = stages.warm_start(own_claim)
        if run.checkpoint:
            trainer.restore(run.checkpoint)
        is_all_done = trainer.steps_done == trainer.schedule.steps and not run.config.has_rl
        _take_over_folder(run, run.config, run.schedule, 0 if is_all_done else run_folder.BEFORE_THE_START)
        _take_over_folder(run, own, trainer.schedule, trainer.steps_done)
        say(stages.console, _describe(run, own, trainer))
        with trainer.reporter.started():
            trainer.run()
    trainer.learner.release()
    if rl:
        rl.learner.begin_from_current_weights()


def _first_version(run: Run) -> int:
    """Of the weights as they are loaded. Version 0 is what RL begins from, which may be other weights."""
    if run.warm_start:
        return -run.warm_start.schedule.steps
    return -1 if run.checkpoint and run.checkpoint.step == 0 else 0


def _report_changes(run: Run) -> None:
    if not (checkpoint := run.checkpoint):
        return
    config, tasks, schedule = run.config, run.training, run.schedule
    if checkpoint.is_warm_start and run.warm_start:
        config, tasks, schedule = warm_start_config(config), run.warm_start.examples.tasks, run.warm_start.schedule
        if run.config.has_rl and checkpoint.config["load_best_model_at_end"]:
            log.warning(
                "RL begins from the warm start's last step, and not from the best one that it had kept. To begin from "
                "step N, pass --warm-start.max-steps N, and that step's checkpoint as --resume-from-checkpoint."
            )
    assert schedule
    report_changes(checkpoint, resolve.report_spec(config).settings, tasks.fingerprint, schedule.steps)


def _rehearse(run: Run, engine: build.Engine) -> None:
    if engine.warm_start and run.warm_start:
        longest = int(run.warm_start.examples.lengths.max())
        engine.warm_start.learner.rehearse(1, run.warm_start.schedule.prompts_per_step, 1, longest)
    if engine.rl and run.schedule:
        trl = run.config.trl
        step_size = run.schedule.prompts_per_step, trl.num_generations, trl.max_completion_length
        engine.rl.learner.rehearse(run.longest_prompt if run.trials else int(run.training.lengths.max()), *step_size)
        if engine.teacher and run.teacher:
            engine.teacher.rehearse(run.teacher.longest_prompt, *step_size)


def _begin_from_stored_warm_start(run: Run, engine: build.Engine, checkpoint: Checkpoint) -> None:
    """A reference that is turned on at a resume is not in the checkpoint. It is the warm start's result."""
    assert engine.rl
    if not run.warm_start or engine.rl.learner.snapshots.keys() <= stored_kinds(checkpoint.path):
        return
    if last := newest_whole(checkpoint.path.parent / WARM_START):
        engine.tensors.load(last.path, last.format, with_optimizer=False)
        engine.rl.learner.begin_from_current_weights()
    else:
        log.warning("The warm start's checkpoint is gone, so the reference is the model from before the warm start.")


def _take_over_folder(run: Run, config: Config, schedule: Schedule, step: int) -> bool:
    """`config` is the run's or its warm start's. Returns whether that folder's own run goes on, from `step`."""
    output, settings = resolve.output_spec(config), config.as_written()
    resumed_from = run.checkpoint.path if run.checkpoint else None
    if goes_on := run_folder.holds(output.folder, resumed_from):
        run_folder.resume_run(output, settings, run.started_at, step, schedule.steps)
    else:
        run_folder.start_run(output, settings, run.started_at, resumed_from)
    with writing_to(output.folder):
        write_run_prompts(output.folder, run.prompts)
        opening = Secrets.known().without_keys(opening_of(run.first_prompt))
        replace(Record.read(output.folder), opening=opening).write(output.folder)
    return goes_on


def _checked_run(config: Config, world: World, stack: ExitStack) -> tuple[Run, DevicePlan, Claim]:
    """The checks of `rlcli validate`, with one error for all that they find, and then the plan for the devices."""
    problems = Problems(config._origin.locate)
    with problems.collecting():
        claim = stack.enter_context(run_folder.claim_folder(resolve.output_spec(config)))
    run = prepare(config, world.layout, problems, here=problems)
    problems.raise_any()
    assert run and run.schedule
    devices = plan_here(run, world)
    config = as_used(run.config, run.schedule, run.warm_start.schedule if run.warm_start else None, devices)
    model = replace(run.model, gradient_checkpointing=resolve.model_spec(config).gradient_checkpointing)
    return replace(run, config=config, model=model), devices, claim


def _may_run_out_of_memory(devices: DevicePlan, policy: Policy) -> bool:
    """On a CPU a rehearsal takes as long as a step, so it is left out where memory is plentiful."""
    if policy.hardware.device.type != "cpu":
        return True
    return policy.world.processes_per_node * sum(devices.trainer_memory.values()) > policy.hardware.memory_bytes / 4


def _describe(run: Run, config: Config, trainer: Trainer) -> str:
    policy, report, schedule = trainer.exporter.policy.policy, resolve.report_spec(config), trainer.schedule
    trained = sum(parameter.numel() for parameter in policy.trained_parameters().values())
    where = f"{policy.hardware} ({policy.world.layout})" if policy.world.size > 1 else policy.hardware
    size, group_size = schedule.prompts_per_step, config.trl.num_generations
    batch = f"{counted(size, 'prompt')} x {group_size} completions, from {counted(len(run.training), 'prompt')}"
    if config.datasets[0].path == SEEDS:
        batch = f"{counted(size, 'seed')} x {group_size} episodes"
    if run.warm_start and not config.has_rl:
        batch = f"{counted(size, 'example')}, from {len(run.warm_start.examples):,}"
    held_out = f", {len(run.evaluation):,} held out" if run.evaluation else ""
    teacher = f"\nThe teacher is {run.teacher.name}" if run.teacher and config.has_rl else ""
    return (
        f"Training {report.base_model} with {report.algorithm} on {where}: {report.tuning}, {trained:,} parameters\n"
        f"{counted(schedule.steps, 'step')} of {batch}{held_out}{teacher}"
    )
