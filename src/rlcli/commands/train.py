"""`rlcli train`: from a Config to a ready Trainer on the first process, which the others follow."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import cast

from rich.console import Console

from rlcli.commands import build
from rlcli.commands.choices import as_used
from rlcli.commands.devices import plan_here
from rlcli.commands.prepare import Run, prepare
from rlcli.config import resolve
from rlcli.config.schedule import make_layout
from rlcli.config.schema import Config
from rlcli.config.specs import OutputSpec, ReportSpec, Schedule
from rlcli.models.policy import Policy
from rlcli.parallel.world import World, join_world
from rlcli.planning.plan import DevicePlan
from rlcli.reporting.display import Display, silence_this_process, without_library_bars
from rlcli.reporting.logs import writing_to
from rlcli.reporting.preview import device_lines
from rlcli.reporting.reporter import Reporter
from rlcli.reporting.terminal import showing_notes
from rlcli.rollout.stream import Stream
from rlcli.storage import run_folder
from rlcli.storage.checkpoints import Checkpointer, report_changes, report_replaced_inputs
from rlcli.storage.claim import Claim
from rlcli.storage.export import Exporter
from rlcli.storage.fingerprints import fingerprint_inputs
from rlcli.storage.run_prompts import write_run_prompts
from rlcli.system import interrupts
from rlcli.system.errors import Problems
from rlcli.system.scratch import clear_abandoned
from rlcli.system.secrets import remember_keys
from rlcli.system.streams import surviving_lost_output
from rlcli.trainer import Trainer


def run_process(config: Config) -> None:
    """Play this process's part in a run."""
    layout = make_layout(config, int(os.environ.get("WORLD_SIZE", "1")))
    with interrupts.handling(), surviving_lost_output(), join_world(layout, config.ddp_timeout) as world:
        if world.is_leader:
            with open_trainer(config, world) as trainer:
                trainer.run()
            world.dismiss()
        else:
            silence_this_process()
            with interrupts.deferred():  # The leader decides when to stop.
                build.build_engine(world.share(cast(build.EngineSpec, None)), world)
                world.follow()


@contextmanager
def open_trainer(
    config: Config, world: World | None = None, wrap_sampler: build.WrapSampler | None = None
) -> Iterator[Trainer]:
    """Build the leader's trainer, and release all that it holds afterwards."""
    world, console = world or World(), Console()
    remember_keys(config.as_written())
    clear_abandoned()
    with showing_notes(console), without_library_bars(console), ExitStack() as stack:
        run, devices, claim = _checked_run(config, world, stack)
        config, schedule, checkpoint = run.config, run.schedule, run.checkpoint
        assert schedule
        output, report, credit = resolve.output_spec(config), resolve.report_spec(config), resolve.credit_spec(config)
        if checkpoint:
            report_changes(checkpoint, report.settings, run.training.fingerprint)
        display = Display(console, schedule.steps)
        if devices.gpus:
            display.say("\n".join(device_lines(devices.as_facts())))

        engine, sampler, runner = build.start(run, devices, world, output.folder, stack, wrap_sampler)
        assert engine.learner
        if _may_run_out_of_memory(devices, engine.learner.policy):
            step_size = schedule.prompts_per_step, config.trl.num_generations, config.trl.max_completion_length
            engine.learner.rehearse(int(run.training.lengths.max()), *step_size)
        sampler.sync(version=0)  # vLLM's noise floor comes from weights that no sync can have got wrong.
        exporter = Exporter(
            output, run.model, engine.policy, run.renderer.tokenizer, run.decoder.end_ids, run.model_config
        )
        functions = resolve.rewards_spec(config).functions + resolve.tools_spec(config).functions
        inputs = fingerprint_inputs(run.model, functions)  # After loading, which may have downloaded the weights.
        origins = report.settings, run.training.fingerprint, run.started_at, inputs
        trainer = Trainer(
            schedule=schedule,
            credit=credit,
            sampler=sampler,
            stream=Stream(run.training, run.evaluation, runner, resolve.stream_spec(config), credit, schedule),
            learner=engine.learner,
            reporter=Reporter(output.folder, display, report, schedule),
            checkpointer=Checkpointer(output, engine.tensors, exporter, *origins),
            exporter=exporter,
            claim=claim,
        )

        if checkpoint:
            report_replaced_inputs(checkpoint, inputs)
            trainer.restore(checkpoint)
        claim.check()
        _take_over_folder(run, output)  # Only now can nothing more keep the run from starting.
        display.say(_describe(run, schedule, report, engine.learner.policy))
        with trainer.reporter.started():
            yield trainer


def _take_over_folder(run: Run, output: OutputSpec) -> None:
    settings, checkpoint = run.config.as_written(), run.checkpoint
    if checkpoint and run_folder.holds(output.folder, checkpoint.path):
        run_folder.resume_run(output, settings, run.started_at, checkpoint.step)
    else:
        run_folder.start_run(output, settings, run.started_at, checkpoint.path if checkpoint else None)
    with writing_to(output.folder):
        write_run_prompts(output.folder, run.prompts)


def _checked_run(config: Config, world: World, stack: ExitStack) -> tuple[Run, DevicePlan, Claim]:
    """The checks of `rlcli validate`, with one error for all that they find, and then the plan for the devices."""
    problems = Problems(config._origin.locate)
    with problems.collecting():
        claim = stack.enter_context(run_folder.claim_folder(resolve.output_spec(config)))
    run = prepare(config, world.layout, problems, here=problems)
    problems.raise_any()
    assert run and run.schedule
    devices = plan_here(run, world)
    config = as_used(run.config, run.schedule, devices)
    model = replace(run.model, gradient_checkpointing=resolve.model_spec(config).gradient_checkpointing)
    return replace(run, config=config, model=model), devices, claim


def _may_run_out_of_memory(devices: DevicePlan, policy: Policy) -> bool:
    """On a CPU a rehearsal takes as long as a step, so it is left out where memory is plentiful."""
    if policy.hardware.device.type != "cpu":
        return True
    return policy.world.processes_per_node * sum(devices.trainer_memory.values()) > policy.hardware.memory_bytes / 4


def _describe(run: Run, schedule: Schedule, report: ReportSpec, policy: Policy) -> str:
    trained = sum(parameter.numel() for parameter in policy.trained_parameters().values())
    where = f"{policy.hardware} ({policy.world.layout})" if policy.world.size > 1 else policy.hardware
    held_out = f", {len(run.evaluation):,} held out" if run.evaluation else ""
    return (
        f"Training {report.base_model} with {report.algorithm} on {where}: {report.tuning}, {trained:,} parameters\n"
        f"{schedule.steps:,} steps of {schedule.prompts_per_step} prompts x {run.config.trl.num_generations} "
        f"completions, from {len(run.training):,} prompts{held_out}"
    )
