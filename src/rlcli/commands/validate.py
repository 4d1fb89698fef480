"""Run a config's checks without starting it, and describe the run that it would make."""

import logging
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from rlcli.commands.choices import with_adapters_own_settings
from rlcli.commands.devices import as_placed_by_ray, check_host_memory, describe_run, on_this_machine, plan_run
from rlcli.commands.machine import check_machine
from rlcli.commands.prepare import Inputs, check_sources, context_length, load_inputs
from rlcli.config.layout import Layout, fewest_processes, make_layout
from rlcli.config.rules import broken_rules
from rlcli.config.schedule import prompts_per_step
from rlcli.config.schema import Config
from rlcli.data.prompts import PromptSet, prompt_limit
from rlcli.models.hardware import select_hardware
from rlcli.models.loading import load_model_config
from rlcli.planning import memory, training
from rlcli.planning.gpus import Gpu, copies_of, parse_gpus, visible_gpus
from rlcli.planning.model_size import ModelSize, measure_model
from rlcli.planning.plan import NO_PLAN, DevicePlan
from rlcli.planning.workload import Workload
from rlcli.rewards.arguments import STANDARD_ARGUMENTS, make_call, trainer_state
from rlcli.rewards.calls import Reward
from rlcli.rewards.trial import check_rewards
from rlcli.storage.run_folder import check_writable
from rlcli.system.errors import Problems, UserError
from rlcli.training.resuming import find_checkpoint
from rlcli.types import Group

log = logging.getLogger(__name__)

Facts = dict[str, Any]

TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "tekken.json")


def validate(config: Config, layout: Layout, described: list[Gpu], problems: Problems) -> Facts:
    """What could be found out, even if there are problems. docs/validate.md describes the keys.

    `described` are the GPUs of `--gpus`. Without them the plan is for this machine.
    """
    config = problems.attempt(with_adapters_own_settings, config) or config
    here = Problems(config._origin.locate)
    if folder := problems.attempt(check_writable, config):
        checkpoint = problems.attempt(find_checkpoint, config, folder.path)
        here.attempt(folder.check_free, config, checkpoint.path if checkpoint else None)
    if not described:
        check_machine(config, here)
        if config.launcher != "ray" and 0 < (found := len(visible_gpus())) < layout.processes:
            here.add(f"{layout.processes} processes need as many GPUs, and {found} are visible.")
    for problem in here.found:
        log.warning(f"`train` would stop on this machine. {problem}")

    if described and _lacks_tokenizer(config):
        return _without_data(config, layout, described, problems)
    with TemporaryDirectory(prefix="rlcli-") as scratch:
        inputs = load_inputs(config, layout, Path(scratch), problems)
    if inputs is None:
        return {}
    limit = prompt_limit(config, context_length(config, inputs.model_config))
    sets = {"training": inputs.training, "evaluation": inputs.evaluation}
    size, longest = inputs.model_size, inputs.longest_prompt
    return {
        "example": _example(inputs),
        "rewards": [_reward(reward, config, inputs) for reward in inputs.rewards],
        "prompts": {name: _lengths(prompts) for name, prompts in sets.items() if prompts},
        "prompt_limit": limit and {"tokens": limit[0], "reason": limit[1]},
        "plan": _plan(config, layout, inputs) | _devices(config, layout, described, size, longest, problems),
        "process_counts": _process_counts(config, described, size, longest),
    }


def _lacks_tokenizer(config: Config) -> bool:
    folder = config.find(config.base_model)
    if folder is None or config.tokenizer_config:
        return False
    return not any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)


def _without_data(config: Config, layout: Layout, gpus: list[Gpu], problems: Problems) -> Facts:
    """A model's `config.json` is enough to plan its memory."""
    problems.add(*broken_rules(config))
    check_sources(config, problems)
    check_rewards(config, [], 0, problems)
    model_config = problems.attempt(load_model_config, config)
    size = problems.attempt(measure_model, config, model_config) if model_config else None
    if size is None:
        return {}
    log.warning(
        "`base_model` has no tokenizer, so the prompts were not checked, and the rewards were not run. The plan is "
        f"for prompts of {describe_run(config, size, layout, gpus).prompt_length} tokens, which `sequence_len` sets."
    )
    return {
        "plan": _plan(config, layout, None) | _devices(config, layout, gpus, size, None, problems),
        "process_counts": _process_counts(config, gpus, size, None),
    }


def _example(inputs: Inputs) -> Facts:
    prompt, rollouts = inputs.probes[0].prompt, inputs.probes[0].rollouts
    call = make_call(Reward(0, "", takes_any=True), {0: Group(prompt, rollouts[:1])}, trainer_state(0, 1))
    return {
        "origin": prompt.origin,
        "rendered_prompt": inputs.tokenizer.decode(prompt.ids),
        "tokens": len(prompt.ids),
        "reward_arguments": {name: values for name, values in call.arguments.items() if isinstance(values, list)},
    }


def _reward(reward: Reward, config: Config, inputs: Inputs) -> Facts:
    return {
        "name": reward.name,
        "weight": dict(enumerate(config.trl.weights)).get(reward.index),
        "arguments": [name for name in (*STANDARD_ARGUMENTS, *inputs.training.columns) if reward.asks_for(name)],
        "gets_strings": reward.takes_text or isinstance(inputs.probes[0].prompt.content, str),
        "probe_scores": list(reward.probe_scores),
    }


def _lengths(prompts: PromptSet) -> Facts:
    shortest, median, longest = np.percentile(prompts.lengths, [0, 50, 100]).astype(int).tolist()
    return {"rows": len(prompts), "shortest": shortest, "median": median, "longest": longest}


def _plan(config: Config, layout: Layout, inputs: Inputs | None) -> Facts:
    prompts = prompts_per_step(config, layout.data_parallel_size)
    return {
        "algorithm": "GDPO" if config.is_gdpo else "GRPO",
        "steps": inputs.plan.steps if inputs else config.max_steps,
        "prompts_per_step": prompts,
        "num_generations": config.trl.num_generations,
        "max_completion_length": config.trl.max_completion_length,
        "epochs": inputs.plan.steps * prompts / len(inputs.training) if inputs else None,
        "processes": layout.processes,
    }


def _devices(
    config: Config,
    layout: Layout,
    described: list[Gpu],
    size: ModelSize | None,
    longest_prompt: int | None,
    problems: Problems,
) -> Facts:
    """The part of the plan that depends on the devices. Its values are None if there is no plan."""
    here = [] if described else visible_gpus()
    if 0 < len(here) < layout.processes:  # The other processes are on machines like this one.
        here = copies_of(here[0], layout.processes)
    gpus = described or here
    hardware = select_hardware(config) if not described else None
    work = plan = None
    if 0 < len(described) < layout.processes:
        problems.add(f"--gpus: {layout.processes} processes need as many GPUs, not {len(described)}.")
    elif size:
        work = describe_run(config, size, layout, gpus, longest_prompt)
        plan = _planned(config, work, gpus, is_here=not described, problems=problems)
    devices = str(hardware or f"{len(gpus)} x {gpus[0].card}" + (f" in {work.dtype}" if work else ""))
    facts = {
        "devices": f"{devices} ({layout})" if layout.processes > 1 else devices,
        "sampler": _sampler(config, plan),
        "parameters": work and work.trained + work.frozen,
        "trained_parameters": work and work.trained,
        "memory_bytes": plan and plan.trainer_memory,
        "device_memory_bytes": hardware.memory_bytes if hardware else gpus[0].total_bytes,
    }
    if plan and hardware and not gpus and layout.processes * sum(plan.trainer_memory.values()) > hardware.memory_bytes:
        log.warning(
            "The run may not fit in this machine's memory. Lower `pack_length`, or use `gradient_checkpointing`, "
            "an `adapter`, or `fsdp_config` on more GPUs."
        )
    return facts | (plan.as_facts() if plan else NO_PLAN)


def _planned(config: Config, work: Workload, gpus: list[Gpu], is_here: bool, problems: Problems) -> DevicePlan | None:
    if config.launcher == "ray":
        work, gpus = as_placed_by_ray(work, gpus)
    if not is_here:
        return problems.attempt(plan_run, work, gpus)
    # The config may be meant for another machine, so what is wrong with this one is only a warning.
    with suppress(UserError):  # `check_machine` has reported it.
        work = on_this_machine(work, config)
    try:
        plan = plan_run(work, gpus)
    except UserError as refusal:
        log.warning(f"`train` would stop on this machine. {refusal}")
        return None
    check_host_memory(work, plan)
    return plan


def _sampler(config: Config, plan: DevicePlan | None) -> str:
    if not (plan.uses_vllm if plan else config.trl.use_vllm is not False):
        return "built-in"
    return f"vLLM ({plan.placement})" if plan and plan.gpus else "vLLM"


def _process_counts(
    config: Config, described: list[Gpu], size: ModelSize | None, longest_prompt: int | None
) -> list[Facts]:
    """The smallest counts that the layout allows, each with the least memory that its update needs on a GPU."""
    gpus = described or visible_gpus() or parse_gpus("H100")
    is_fixed = config.dp_shard_size and config.dp_replicate_size
    counts = []
    for factor in (1,) if is_fixed else (1, 2, 4, 8):
        layout, least = make_layout(config, factor * fewest_processes(config)), None
        if size:
            work = describe_run(config, size, layout, gpus, longest_prompt)
            least = sum(memory.update(work, training.frugal_rows(work, work.rollout_length)).values())
        prompts = prompts_per_step(config, layout.data_parallel_size)
        counts.append({"processes": layout.processes, "prompts_per_step": prompts, "gpu_memory_bytes": least})
    return counts
