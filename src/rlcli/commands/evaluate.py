"""`rlcli eval`: score a model, an adapter or a checkpoint on a config's evaluation set."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from rlcli.commands import build
from rlcli.commands.devices import plan_here
from rlcli.commands.named_model import model_named
from rlcli.commands.prepare import prepare
from rlcli.commands.results import starting_checkpoint, stored_config, trained_model
from rlcli.commands.run import Run
from rlcli.config import resolve
from rlcli.config.players import has_rewards
from rlcli.config.schema import Config
from rlcli.data.identity import RunPrompts
from rlcli.parallel.world import World
from rlcli.reporting.display import without_library_bars
from rlcli.reporting.estimates import difference, summarise
from rlcli.reporting.metrics import batch_metrics, by_dataset, episode_facts
from rlcli.reporting.terminal import say
from rlcli.storage.run_prompts import read_run_prompts
from rlcli.system.errors import Problems, UserError
from rlcli.system.scratch import clear_abandoned, scratch_folder
from rlcli.types import Batch

log = logging.getLogger(__name__)

Results = dict[str, Any]


def compare(config: Config, model: str | None, with_base: bool, pass_score: float, console: Console) -> Results:
    """What `rlcli eval --json` prints. Without a `model`, it is the run's result."""
    model = model or trained_model(config, "scored")
    results: Results = {"pass_score": pass_score}
    batches, run_prompts = {}, prompts_of_run(config, model)
    for role, name in _models_to_score(config, model, with_base).items():
        say(console, f"Scoring {name or config.base_model}")
        with without_library_bars(console):
            batches[role] = evaluate(config, name, run_prompts)
        results[role] = {"name": name or config.base_model} | _scores(batches[role], pass_score)
    results["trained_on"] = any(batch.metrics.get("trained_on") for batch in batches.values())
    if len({tuple(group.task.origin for group in batch.groups) for batch in batches.values()}) > 1:
        log.warning("The two models' tokenizers or limits keep different prompts, so they are not compared.")
    elif len(batches) == 2:
        results["difference"] = difference(batches["model"], batches["base"])
    return results


def prompts_of_run(config: Config, model: str | None) -> RunPrompts | None:
    """What the model's run trained on and held out. For any other model, the config's own run says so."""
    output = Path(config.output_dir).expanduser()
    own = config.find(model) if model else None
    prompts = read_run_prompts(own) or read_run_prompts(output)
    run = stored_config(output)
    if run and config.val_set_size and (run.seed, run.val_set_size) != (config.seed, config.val_set_size):
        settings = f"It had `seed: {run.seed}` and `val_set_size: {run.val_set_size:g}`."
        if prompts is None:
            log.warning(f"The run held out other rows, so some of these were trained on. {settings}")
        elif len(prompts.held_out):
            log.info(f"The prompts that the run held out are scored, since it trained on the others. {settings}")
    return prompts


def _models_to_score(config: Config, model: str | None, with_base: bool) -> dict[str, str | None]:
    """By role. `base` is the model that the run began from, and None stands for the config's `base_model`."""
    checkpoint = starting_checkpoint(config)
    start = str(checkpoint) if checkpoint else config.lora_model_dir
    if model is None or model == (start or config.base_model):
        return {"base": start}
    if with_base and checkpoint and not checkpoint.exists():
        log.warning(f"The run began from {checkpoint}, which is gone, so there is nothing to compare with.")
        with_base = False
    return {"model": model, "base": start} if with_base else {"model": model}


def _scores(batch: Batch, pass_score: float) -> Results:
    metrics = batch_metrics(batch)
    scores = {
        "prompts": metrics["groups"],
        "samples": len(batch.groups[0].episodes) if batch.groups else 0,
        "mean_length": metrics.get("completions/mean_length"),
        "clipped_ratio": metrics.get("completions/clipped_ratio"),
        "rewards": summarise(batch, pass_score),
        "datasets": {
            label: {"prompts": len(groups), "rewards": summarise(Batch(groups), pass_score)}
            for label, groups in by_dataset(batch).items()
        },
    }
    scores |= episode_facts(metrics)
    return scores | {key.replace("/", "_"): metrics[key] for key in ("loss", "teacher/kl") if key in metrics}


def evaluate(config: Config, name: str | None, run_prompts: RunPrompts | None) -> Batch:
    """With no name, the config's base model. The same prompts get the same random numbers with every model."""
    is_rewarded = has_rewards(config)  # Then a large teacher is not worth loading.
    with ready_to_score(config, name, run_prompts, with_teacher=not is_rewarded) as (run, parts, version):
        assert run.evaluation
        evaluator = parts.evaluator(run, run.evaluation, resolve.stream_spec(config))
        if config.has_rl:
            return evaluator.of_rl(steps_done=0, version=version)
        if not is_rewarded and not run.held_out_examples:
            raise UserError("No held-out row has a response, and there are no rewards. Add one or the other.")
        return evaluator.of_warm_start(version)


@contextmanager
def ready_to_score(
    config: Config, name: str | None, run_prompts: RunPrompts | None = None, with_teacher: bool = True
) -> Iterator[tuple[Run, build.Parts, int]]:
    """Start the sampler and the rewards for a command that trains nothing. Also gives this model's version."""
    clear_abandoned()
    model, checkpoint = model_named(config, name)
    world, problems = World(), Problems(config._origin.locate)
    run = prepare(config, world.layout, problems, problems, model, run_prompts=run_prompts, with_teacher=with_teacher)
    problems.raise_any()
    assert run
    with scratch_folder() as scratch, ExitStack() as stack:
        parts = build.start(run, plan_here(run, world), world, scratch, stack)
        parts.sampler.sync(version=0)
        if checkpoint:
            parts.engine.tensors.load(checkpoint.path, checkpoint.format, with_optimizer=False)
        yield run, parts, 1 if checkpoint else 0
