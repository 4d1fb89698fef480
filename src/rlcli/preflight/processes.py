"""How many training processes a command starts when it is not told."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from rlcli.config.layout import fewest_processes, make_layout
from rlcli.config.plan import prompts_per_step
from rlcli.config.schema import Config
from rlcli.errors import UserError
from rlcli.planning.gpus import Gpu, visible_gpus
from rlcli.sampling.vllm.addresses import find_server, one_per_server
from rlcli.sampling.vllm.installation import find_executable

log = logging.getLogger(__name__)

BATCH_KEYS = ("micro_batch_size", "gradient_accumulation_steps")


def with_default_processes(config: Config, described: Sequence[Gpu] = (), nodes: int = 1) -> tuple[Config, int]:
    """One process for each GPU that is not vLLM's alone, as far as the layout allows.

    `described` stand in for this machine's GPUs. The config comes back with its step size fixed, so that a command
    learns the same on any machine.
    """
    fewest = fewest_processes(config)
    is_fixed = config.dp_shard_size and config.dp_replicate_size
    gpus = described or ([] if config.launcher == "ray" else visible_gpus())
    if not gpus:
        return config, 1
    if is_fixed:
        return config, fewest
    # Every node must reach the same number, and only the first knows of vLLM.
    free = nodes * len(gpus) if nodes > 1 else len(gpus) - _left_to_vllm(config, gpus, is_here=not described)
    processes = max(fewest, free // fewest * fewest)
    if processes == fewest or config.prompts_per_step or config.trl.generation_batch_size:
        return config, processes
    prompts = prompts_per_step(config, make_layout(config, fewest).rows_at_once)
    log.info(
        f"Using {processes} GPUs for steps of {prompts} prompts. "
        f"With `--num-processes {processes}`, `micro_batch_size` counts for each of them."
    )
    defaults = {key: Config.model_fields[key].default for key in BATCH_KEYS}
    return config.model_copy(update=defaults | {"prompts_per_step": prompts}), processes


def _left_to_vllm(config: Config, gpus: Sequence[Gpu], is_here: bool) -> int:
    """How many of the last GPUs get no trainer."""
    trl, vllm = config.trl, config.vllm
    if trl.use_vllm is False or trl.vllm_mode == "colocate":
        return 0
    with suppress(UserError):  # The run's own checks report it.
        if is_here and (listing := find_server(one_per_server(config)[0])):
            taken = [index for index, gpu in enumerate(gpus) if gpu.name in (listing.gpus or ())]
            return len(gpus) - taken[0] if taken and not listing.sleeps else 0
    if config.chooses_servers or (is_here and not find_executable(config)):
        return 0
    if trl.vllm_mode != "server" and not config.rollout.async_steps:
        return 0
    return vllm.gpu_count if vllm.tensor_parallel_size or vllm.data_parallel_size else len(gpus) // 2
