"""Build the parts that `train` and `eval` share: the model on every process, a sampler, tools, rewards and teacher."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from rlcli.commands import servers
from rlcli.commands.run import Run
from rlcli.commands.teacher import CheckedTeacher, served_teacher
from rlcli.commands.warm_start import warm_start_config
from rlcli.config import resolve
from rlcli.config.schedule import prompts_per_step
from rlcli.config.specs import LearnerSpec, ModelSpec, OptimizerSpec, SamplingSpec, Schedule, StreamSpec
from rlcli.data.renderer import CompletionDecoder
from rlcli.data.task_set import TaskSet
from rlcli.models.hardware import naming_lack_of_memory, select_hardware
from rlcli.models.loading import load_policy
from rlcli.models.weights import GatheredPolicy
from rlcli.parallel.world import World
from rlcli.planning.plan import DevicePlan
from rlcli.rewards.named import NamedRewards
from rlcli.rewards.scoring import Scorer
from rlcli.rollout.evaluation import Evaluator
from rlcli.rollout.runner import GroupRunner
from rlcli.rollout.teacher import Teacher
from rlcli.sampling.builtin.sampler import BatchSampler, BuiltinSampler
from rlcli.sampling.protocol import Sampler
from rlcli.sampling.vllm.sampler import SyncedServer, VllmSampler
from rlcli.system.event_loop import EventLoop
from rlcli.training.learner import Learner
from rlcli.training.logprobs import TokenScorer
from rlcli.training.optimizer import Optimizer
from rlcli.training.tensor_store import TensorStore

WrapSampler = Callable[[Sampler], Sampler]


class StageSpec(NamedTuple):
    """Of the warm start, or of RL."""

    learner: LearnerSpec
    optimizer: OptimizerSpec
    schedule: Schedule


@dataclass(frozen=True)
class EngineSpec:
    """What the leader tells the other processes, once the run has passed its checks."""

    model: ModelSpec
    vocabulary_size: int
    sampling: SamplingSpec
    decoder: CompletionDecoder
    folder: Path
    pack_length: int = 0
    wave_bytes: int | None = None
    rl: StageSpec | None = None
    warm_start: StageSpec | None = None
    teacher: CheckedTeacher | None = None


class Stage(NamedTuple):
    learner: Learner
    tensors: TensorStore


@dataclass(frozen=True)
class Engine:
    """The parts that every process has. A call on the leader's is repeated on all the others'."""

    policy: GatheredPolicy
    batches: BatchSampler
    tensors: TensorStore  # Of the weights alone.
    scorer: TokenScorer
    teacher: TokenScorer | None
    # Both stages train the one policy, each with an optimiser of its own.
    warm_start: Stage | None
    rl: Stage | None


def build_engine(spec: EngineSpec, world: World) -> Engine:
    world.check_shared_folder(spec.folder)
    hardware = select_hardware(spec.model)

    def stage(own: StageSpec) -> Stage:
        learner = Learner(policy, Optimizer(policy, own.optimizer, own.schedule), own.learner)
        return Stage(world.mirrored(learner), world.mirrored(TensorStore(policy, learner)))

    with naming_lack_of_memory("loading the model", "Use `adapter: lora` or `qlora`, or `fsdp_config` on more GPUs"):
        policy = load_policy(spec.model, spec.vocabulary_size, hardware, world)
        warm_start = stage(spec.warm_start) if spec.warm_start else None
        rl = stage(spec.rl) if spec.rl else None
    teacher = None
    if spec.teacher and spec.teacher.model:
        with naming_lack_of_memory("loading the teacher", "Use `fsdp_config` on more GPUs, or `teacher.server`"):
            model = load_policy(spec.teacher.model, spec.teacher.vocabulary_size, hardware, world)
        teacher = world.mirrored(TokenScorer(model, spec.pack_length))
    elif rl and rl.learner.first_weights:
        teacher = world.mirrored(TokenScorer(policy, spec.pack_length, rl.learner.first_weights))
    return Engine(
        policy=world.mirrored(GatheredPolicy(policy)),
        batches=world.mirrored(BatchSampler(policy, spec.sampling, spec.decoder, spec.model.sharding, spec.wave_bytes)),
        tensors=world.mirrored(TensorStore(policy, None)),
        scorer=world.mirrored(TokenScorer(policy, spec.pack_length)),
        teacher=teacher,
        warm_start=warm_start,
        rl=rl,
    )


@dataclass(frozen=True)
class Parts:
    engine: Engine
    sampler: Sampler
    runner: GroupRunner
    teacher: Teacher | None

    def evaluator(self, run: Run, tasks: TaskSet, spec: StreamSpec) -> Evaluator:
        return Evaluator(
            tasks=tasks,
            spec=spec,
            sampler=self.sampler,
            runner=self.runner,
            policy=self.engine.scorer,
            has_rewards=run.has_rewards,
            teacher=self.teacher,
            examples=run.held_out_examples,
        )


def start(
    run: Run, devices: DevicePlan, world: World, folder: Path, stack: ExitStack, wrap_sampler: WrapSampler | None = None
) -> Parts:
    """vLLM starts first, as it measures its GPUs. Closing `stack` stops everything."""
    config, sampling = run.config, resolve.sampling_spec(run.config)
    groups_per_step = prompts_per_step(config, world.layout.data_parallel_size)
    loop = stack.enter_context(closing(EventLoop()))
    connections = servers.connect(run, devices, folder, loop, stack) if devices.uses_vllm else []

    total_steps = run.schedule.steps if run.schedule else 1
    scorer = Scorer(resolve.rewards_spec(config), run.rewards, loop, groups_per_step, total_steps)
    stack.callback(lambda: loop.run(scorer.close()))
    loop.wait_for(scorer.load())

    engine = build_engine(world.share(_engine_spec(run, devices, folder)), world)
    sampler: Sampler = BuiltinSampler(engine.batches, loop)
    if connections:
        synced = [
            stack.enter_context(closing(SyncedServer(c, engine.policy, sampling, run.decoder))) for c in connections
        ]
        sampler = VllmSampler(synced, loop, sampling.max_completion_length, groups_per_step)
    if wrap_sampler:
        sampler = wrap_sampler(sampler)
    plays, named = run.playing.start(run.trials, loop, stack), NamedRewards(resolve.player_specs(config), run.rewards)
    named.learn({key: list(trial.episode.own_rewards or {}) for key, trial in run.trials.items()})
    runner = GroupRunner(loop, run.renderer, sampler, plays, scorer, named, config.rollout.max_concurrent_episodes)
    stack.callback(loop.cancel_all)
    return Parts(engine, sampler, runner, _teacher(run, engine, loop))


def _engine_spec(run: Run, devices: DevicePlan, folder: Path) -> EngineSpec:
    config, pack_length = run.config, devices.rows.pack_length
    rl = warm_start = None
    if run.warm_start:
        own = warm_start_config(config)
        learner = resolve.supervised_learner_spec(own, pack_length)
        warm_start = StageSpec(learner, resolve.optimizer_spec(own), run.warm_start.schedule)
    if run.schedule and run.schedule.steps:
        rl = StageSpec(resolve.learner_spec(config, pack_length), resolve.optimizer_spec(config), run.schedule)
    return EngineSpec(
        model=replace(run.model, sharding=replace(run.model.sharding, kept=devices.kept)),
        vocabulary_size=len(run.renderer.tokenizer),
        sampling=resolve.sampling_spec(config),
        decoder=run.decoder,
        folder=folder,
        pack_length=pack_length,
        wave_bytes=devices.wave_bytes,
        rl=rl,
        warm_start=warm_start,
        teacher=run.teacher,
    )


def _teacher(run: Run, engine: Engine, loop: EventLoop) -> Teacher | None:
    config = run.config
    if not (run.teacher and config.teacher):
        return None
    model = engine.teacher or served_teacher(config, run.renderer.tokenizer, loop)
    return Teacher(model, run.renderer, config.teacher.context_field, config.trl.temperature)
