"""Batch arithmetic: how the processes are arranged, how many steps a run has, and what happens at which."""

import logging
import math

from rlcli.config.schema import Config
from rlcli.config.specs import Layout, Schedule
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_SAVE_STEPS = 500
SHARE_BETWEEN_EVALUATIONS = 0.1  # Of a run that chooses its best model.


def fewest_processes(config: Config) -> int:
    return config.context_parallel_size * (config.dp_shard_size or 1) * (config.dp_replicate_size or 1)


def make_layout(config: Config, processes: int) -> Layout:
    context, shard, replicate = config.context_parallel_size, config.dp_shard_size, config.dp_replicate_size
    unit = fewest_processes(config)
    if processes % unit or (shard and replicate and processes != unit):
        raise UserError(config._origin.locate(_explain(config, processes, unit)))
    has_fsdp = config.fsdp_config is not None
    if shard is None:
        shard = processes // unit if has_fsdp or replicate else 1
    # Processes that share a row need the same weights at the same time, so they may as well shard them.
    return Layout(processes, shard * context if has_fsdp or shard > 1 else 1, context)


def _explain(config: Config, processes: int, unit: int) -> str:
    keys = ("context_parallel_size", "dp_shard_size", "dp_replicate_size")
    given = [f"`{key}: {value}`" for key in keys if (value := getattr(config, key)) and value > 1]
    if config.dp_shard_size and config.dp_replicate_size:
        counts, product = str(unit), str(processes)
    else:
        counts = f"{unit}, {2 * unit}, {3 * unit} and so on"
        product = "one of " + ", ".join(str(size) for size in range(1, processes + 1) if processes % size == 0)
    return (
        f"{' with '.join(given) or 'This layout'} does not fit {processes} process{'es' if processes > 1 else ''}. "
        f"Use --num-processes {counts}, or sizes whose product is {product}."
    )


def make_schedule(config: Config, rows: int, data_parallel_size: int = 1) -> Schedule:
    prompts, group = prompts_per_step(config, data_parallel_size), config.trl.num_generations
    if not config.has_rl:
        return _schedule(config, prompts, 0, rows)
    if (asked := _batch_size(config, data_parallel_size)) % group:
        log.info(
            f"A batch of {asked} is not a whole number of groups of {group}, so a step has "
            f"{prompts * group} completions. Set `prompts_per_step` to choose."
        )
    steps = config.max_steps or _share_of(rows // prompts, config.num_epochs)
    if steps == 0:
        raise UserError(
            f"`datasets`: the training data has {rows} rows, but one step takes {prompts}. "
            "Lower `prompts_per_step`, or set `max_steps` to repeat the rows."
        )
    if config.objective.n_minibatches > prompts * group:
        raise UserError(
            f"`objective.n_minibatches` is more than the {prompts * group} completions of a step. Lower it."
        )
    if config.trl.loss_type == "cispo" and (cap := config.trl.upper_epsilon) < 1:
        log.warning(f"`cispo` caps the ratio at `trl.epsilon_high`, so {cap} scales every gradient down. 5 is usual.")
    return _schedule(config, prompts, steps, rows)


def warm_start_schedule(config: Config, examples: int) -> Schedule:
    """`config` is the warm start's own."""
    assert config.warm_start
    per_step = config.warm_start.examples_per_step
    steps = config.warm_start.max_steps or math.ceil(examples / per_step)
    return _schedule(config, per_step, steps, examples, "The warm start")


def _schedule(config: Config, prompts: int, steps: int, rows: int, subject: str = "The run") -> Schedule:
    warmup = _warmup_steps(config, steps)
    if warmup >= steps > 0:
        log.info(f"{subject} ends after {steps} steps, within its {warmup} of warm-up, below the full learning rate.")

    def from_count_per_epoch(count: int | None) -> int | None:
        return count and _share_of(steps, 1 / (count * config.num_epochs))  # With `max_steps`, of the whole run.

    usual_eval_steps = SHARE_BETWEEN_EVALUATIONS if config.tracks_best else steps
    eval_steps = config.eval_steps or from_count_per_epoch(config.evals_per_epoch) or usual_eval_steps
    by_strategy = max(1, rows // prompts) if config.save_strategy == "epoch" else DEFAULT_SAVE_STEPS
    save_steps = config.save_steps or from_count_per_epoch(config.saves_per_epoch) or by_strategy
    return Schedule(
        prompts_per_step=prompts,
        steps=steps,
        warmup_steps=warmup,
        eval_interval=_interval(eval_steps, steps),
        print_interval=_interval(config.logging_steps, steps),
        save_interval=None if config.save_strategy == "no" else _interval(save_steps, steps),
        save_first_step=config.save_first_step,
        save_minutes=0 if config.save_strategy == "no" else config.save_minutes,
        eval_on_start=config.eval_on_start,
    )


def prompts_per_step(config: Config, data_parallel_size: int) -> int:
    return math.ceil(_batch_size(config, data_parallel_size) / config.trl.num_generations)


def _batch_size(config: Config, data_parallel_size: int) -> int:
    """In completions."""
    if config.prompts_per_step:
        return config.prompts_per_step * config.trl.num_generations
    per_process = config.micro_batch_size * config.gradient_accumulation_steps
    return config.trl.generation_batch_size or per_process * data_parallel_size


def _warmup_steps(config: Config, steps: int) -> int:
    if config.lr_scheduler == "constant":
        return 0
    if config.warmup_ratio:
        return _share_of(steps, config.warmup_ratio)
    if config.warmup_steps is None and config.warmup_ratio is None:
        return min(int(0.03 * steps), 100)
    return config.warmup_steps or 0


def _interval(share_or_count: float, steps: int) -> int:
    return max(1, _share_of(steps, share_or_count)) if share_or_count < 1 else int(share_or_count)


def _share_of(steps: int, share: float) -> int:
    return math.ceil(round(steps * share, 9))  # 100 x 0.07 is 7.000000000000001.
