"""`rlcli eval`: score a model, an adapter or a checkpoint on a config's evaluation set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from huggingface_hub import file_exists

from rlcli.commands import build
from rlcli.commands.devices import plan_here
from rlcli.commands.prepare import Run, prepare
from rlcli.config import resolve
from rlcli.config.schema import Config
from rlcli.config.specs import ModelSpec
from rlcli.data.identity import RunPrompts
from rlcli.models.lora import stored_lora
from rlcli.parallel.world import World
from rlcli.rollout.stream import GroupRunner
from rlcli.storage.checkpoint_folders import STATE_FILE
from rlcli.storage.checkpoints import Checkpoint, open_checkpoint
from rlcli.system.errors import Problems, UserError, first_line
from rlcli.system.scratch import clear_abandoned, scratch_folder
from rlcli.types import Batch

ADAPTER_FILE = "adapter_config.json"


def evaluate(config: Config, name: str | None, run_prompts: RunPrompts | None) -> Batch:
    """With no name, the config's base model. The same prompts get the same random numbers with every model."""
    with ready_to_score(config, name, run_prompts) as (run, runner):
        assert run.evaluation
        spec = resolve.stream_spec(config)
        batch = runner.evaluate(run.evaluation, spec.evaluation_group_size, spec.seed, steps_done=0)
    if run.evaluation.is_trained_on:
        batch.metrics["trained_on"] = 1
    return batch


@contextmanager
def ready_to_score(
    config: Config, name: str | None, run_prompts: RunPrompts | None = None
) -> Iterator[tuple[Run, GroupRunner]]:
    """Start the sampler with this model's weights, and the rewards, for a command that trains nothing."""
    clear_abandoned()
    model, checkpoint = _model_named(config, name)
    world, problems = World(), Problems(config._origin.locate)
    run = prepare(config, world.layout, problems, here=problems, evaluated=model, run_prompts=run_prompts)
    problems.raise_any()
    assert run
    with scratch_folder() as scratch, ExitStack() as stack:
        engine, sampler, runner = build.start(run, plan_here(run, world), world, scratch, stack)
        sampler.sync(version=0)
        if checkpoint:
            engine.tensors.load(checkpoint.path, checkpoint.format, with_optimizer=False)
            sampler.sync(version=1)
        yield run, runner


def _model_named(config: Config, name: str | None) -> tuple[ModelSpec, Checkpoint | None]:
    """The model to load, and the checkpoint whose weights then replace its own."""
    # Under QLoRA the base stays in 4 bits, so that the difference from it is what the adapter has learned.
    base = replace(resolve.model_spec(config), lora=None, is_frozen=True)
    if name is None:
        return base, None
    folder, source = config.find(name), config.locate(name)
    if name == config.lora_model_dir or _is_adapter(name, folder):
        return replace(base, lora=stored_lora(source)), None
    if folder and (folder / STATE_FILE).exists():
        return replace(base, is_quantised=False, is_frozen=False), open_checkpoint(folder)
    if folder and not (folder / "config.json").exists():
        raise UserError(f"--model: {folder} holds no model, adapter or checkpoint. Give one, or train first.")
    tokenizer = replace(base.tokenizer, name=source, key="base_model", revision=None)
    return replace(base, name=source, source=source, revision=None, tokenizer=tokenizer, is_quantised=False), None


def _is_adapter(name: str, folder: Path | None) -> bool:
    if folder:
        return (folder / ADAPTER_FILE).exists()
    try:
        return file_exists(name, ADAPTER_FILE)
    except Exception as error:  # The Hub's client raises its own errors and those of its HTTP library.
        raise UserError(f"--model: there is no folder `{name}`, and the Hub says: {first_line(error)}.") from None
