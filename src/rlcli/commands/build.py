"""Build the parts that `train` and `eval` share: the model on every process, a sampler, the tools and the rewards."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from rlcli.commands import servers
from rlcli.commands.prepare import Run
from rlcli.config import resolve
from rlcli.config.schedule import prompts_per_step
from rlcli.config.specs import LearnerSpec, ModelSpec, OptimizerSpec, SamplingSpec, Schedule
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.hardware import naming_lack_of_memory, select_hardware
from rlcli.models.loading import load_policy
from rlcli.models.weights import GatheredPolicy
from rlcli.parallel.world import World
from rlcli.planning.plan import DevicePlan
from rlcli.rewards.scoring import Scorer
from rlcli.rollout.play import Play, SingleTurn, ToolUse
from rlcli.rollout.stream import GroupRunner
from rlcli.sampling.builtin.sampler import BatchSampler, BuiltinSampler
from rlcli.sampling.protocol import Sampler
from rlcli.sampling.vllm.sampler import SyncedServer, VllmSampler
from rlcli.system.event_loop import EventLoop
from rlcli.tools.toolbox import Toolbox
from rlcli.training.learner import Learner
from rlcli.training.optimizer import Optimizer
from rlcli.training.tensor_store import TensorStore

WrapSampler = Callable[[Sampler], Sampler]


@dataclass(frozen=True)
class EngineSpec:
    """What the leader tells the other processes, once the run has passed its checks."""

    model: ModelSpec
    vocabulary_size: int
    sampling: SamplingSpec
    decoder: CompletionDecoder
    wave_bytes: int | None
    folder: Path
    training: tuple[LearnerSpec, OptimizerSpec, Schedule] | None


@dataclass(frozen=True)
class Engine:
    """The parts that every process has. A call on the leader's is repeated on all the others'."""

    policy: GatheredPolicy
    batches: BatchSampler
    tensors: TensorStore
    learner: Learner | None


def build_engine(spec: EngineSpec, world: World) -> Engine:
    world.check_shared_folder(spec.folder)
    learner = None
    with naming_lack_of_memory("loading the model", "Use `adapter: lora` or `qlora`, or `fsdp_config` on more GPUs"):
        policy = load_policy(spec.model, spec.vocabulary_size, select_hardware(spec.model), world)
        if spec.training:
            learner_spec, optimizer_spec, schedule = spec.training
            learner = Learner(policy, Optimizer(policy, optimizer_spec, schedule), learner_spec)
    return Engine(
        policy=world.mirrored(GatheredPolicy(policy)),
        batches=world.mirrored(BatchSampler(policy, spec.sampling, spec.decoder, spec.model.sharding, spec.wave_bytes)),
        tensors=world.mirrored(TensorStore(policy, learner)),
        learner=learner and world.mirrored(learner),
    )


def start(
    run: Run, devices: DevicePlan, world: World, folder: Path, stack: ExitStack, wrap_sampler: WrapSampler | None = None
) -> tuple[Engine, Sampler, GroupRunner]:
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
    runner = GroupRunner(loop, run.renderer, sampler, _way_to_play(run, loop, stack), scorer)
    stack.callback(loop.cancel_all)
    return engine, sampler, runner


def _engine_spec(run: Run, devices: DevicePlan, folder: Path) -> EngineSpec:
    config, training = run.config, None
    if run.schedule:
        training = resolve.learner_spec(config, devices.rows.pack_length), resolve.optimizer_spec(config), run.schedule
    vocabulary_size, sampling = len(run.renderer.tokenizer), resolve.sampling_spec(config)
    return EngineSpec(run.model, vocabulary_size, sampling, run.decoder, devices.wave_bytes, folder, training)


def _way_to_play(run: Run, loop: EventLoop, stack: ExitStack) -> Play:
    if run.tool_format is None:
        return SingleTurn(run.decoder)
    spec = resolve.tools_spec(run.config)
    toolbox = Toolbox(spec, run.tools)
    stack.callback(lambda: loop.run(toolbox.close()))
    limits = spec.max_tool_calls, spec.max_tool_calling_iterations, run.config.trl.max_completion_length
    return ToolUse(run.decoder, toolbox, run.tool_format, *limits)
