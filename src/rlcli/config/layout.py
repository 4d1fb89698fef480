"""How a number of processes is arranged: replicas x shards x context."""

from rlcli.config.schema import Config
from rlcli.config.specs import Layout
from rlcli.system.errors import UserError


def fewest_processes(config: Config) -> int:
    return config.context_parallel_size * (config.dp_shard_size or 1) * (config.dp_replicate_size or 1)


def make_layout(config: Config, processes: int) -> Layout:
    context, shard, replicate = config.context_parallel_size, config.dp_shard_size, config.dp_replicate_size
    unit = fewest_processes(config)
    if processes % unit or (shard and replicate and processes != unit):
        raise UserError(config._origin.locate(_explain(config, processes, unit)))
    is_sharded = config.fsdp_config is not None or (shard or 1) > 1
    if shard is None:
        shard = processes // (context * (replicate or 1)) if is_sharded or replicate else 1
    # Processes that share a row need the same weights at the same time, so they may as well shard them.
    return Layout(processes, shard * context if is_sharded or shard > 1 else 1, context)


def _explain(config: Config, processes: int, unit: int) -> str:
    keys = ("context_parallel_size", "dp_shard_size", "dp_replicate_size")
    given = [f"`{key}: {value}`" for key in keys if (value := getattr(config, key)) and value > 1]
    is_fixed = config.dp_shard_size and config.dp_replicate_size
    counts = str(unit) if is_fixed else f"{unit}, {2 * unit}, {3 * unit} and so on"
    divisors = ", ".join(str(size) for size in range(1, processes + 1) if processes % size == 0)
    return (
        f"{' with '.join(given) or 'This layout'} does not fit {processes} process{'es' if processes > 1 else ''}. "
        f"Use --num-processes {counts}, or sizes whose product {'is' if is_fixed else 'is one of'} "
        f"{processes if is_fixed else divisors}."
    )
