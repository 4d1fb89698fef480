"""`rlcli validate`: run a config's checks without starting it, and describe the run that it would make."""

import logging
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from rlcli.commands.choices import with_sampler_chosen
from rlcli.commands.devices import (
    as_placed_by_ray,
    check_host_memory,
    describe_run,
    on_this_machine,
    with_data_of,
    with_default_processes,
)
from rlcli.commands.early_checks import check_model, check_training
from rlcli.commands.pilot import audit_rewards, some_tasks
from rlcli.commands.players import Trial
from rlcli.commands.prepare import check_without_tokenizer, prepare
from rlcli.commands.run import Run, context_length
from rlcli.config import resolve
from rlcli.config.schedule import fewest_processes, make_layout, prompts_per_step
from rlcli.config.schema import Config
from rlcli.config.specs import SEEDS, Layout
from rlcli.data.task_set import TaskSet
from rlcli.data.tasks import prompt_limit
from rlcli.models.hardware import select_hardware
from rlcli.planning import memory, training
from rlcli.planning.plan import NO_PLAN, DevicePlan, Gpu, copies_of, parse_gpus, visible_gpus
from rlcli.planning.planner import plan_or_refuse
from rlcli.planning.workload import ModelSize, Workload
from rlcli.reporting.exploits import warnings_of
from rlcli.rewards.audit import ROWS_PER_DATASET
from rlcli.rewards.function import Reward
from rlcli.rewards.scoring import STANDARD_ARGUMENTS, make_call
from rlcli.rollout.teacher import with_context
from rlcli.system.errors import Problems, UserError
from rlcli.types import Group

log = logging.getLogger(__name__)

Facts = dict[str, Any]

TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "tekken.json")


def validate(config: Config, processes: int | None, gpus: str | None, problems: Problems, audits: bool = True) -> Facts:
    """What could be found out, even if there are problems. docs/validate.md describes the keys.

    `gpus` describes the GPUs to plan for, as in `8xH100`. Without it the plan is for this machine.
    """
    described = [] if gpus is None else problems.attempt(parse_gpus, gpus)
    if described is None:
        return {}
    config = with_sampler_chosen(config, assumes_vllm=bool(described))
    if processes is None:
        config, processes = with_default_processes(config, described)
        processes = max(processes, fewest_processes(config))
    layout = problems.attempt(make_layout, config, processes) or make_layout(config, fewest_processes(config))

    # The config may be meant for another machine, so what is wrong with this one is only a warning.
    here = Problems(config._origin.locate)
    if described and _lacks_tokenizer(config):
        facts = _without_data(config, layout, described, problems, here)
    else:
        run = _prepared(config, layout, described, problems, here)
        facts = _with_data(run, layout, described, problems, here) if run else {}
        if run and audits and not problems.found:
            facts["exploits"] = _exploits(run)
    for problem in here.found:
        log.warning(f"`train` would stop on this machine. {problem}")
    return facts


def _prepared(config: Config, layout: Layout, described: list[Gpu], problems: Problems, here: Problems) -> Run | None:
    found = len(visible_gpus())
    if not described and config.launcher != "ray" and 0 < found < layout.processes:
        here.add(f"{layout.processes} processes need as many GPUs, and {found} are visible.")
    return prepare(config, layout, problems, here, runs_here=not described)


def _with_data(run: Run, layout: Layout, described: list[Gpu], problems: Problems, here: Problems) -> Facts:
    config, size = run.config, run.model_size
    limit = prompt_limit(resolve.data_spec(config), context_length(config, run.model_config))
    if run.trials and (not limit or run.longest_prompt < limit[0]):
        limit = run.longest_prompt, "unless `sequence_len` allows more"
    sets = {"training": run.training, "evaluation": run.evaluation}
    return {
        "example": _example(run),
        "rewards": [_reward(reward, run) for reward in run.rewards],
        "prompts": {name: _lengths(tasks) for name, tasks in sets.items() if tasks},
        "prompt_limit": limit and {"tokens": limit[0], "reason": limit[1]},
        "datasets": _datasets(run),
        "episodes": [_trial(key, trial) for key, trial in run.trials.items()],
        "warm_start": _warm_start(run),
        "teacher": _teacher(run),
        "plan": _plan(config, layout, run) | _devices(config, layout, described, size, run, problems, here),
        "process_counts": _process_counts(config, described, size, run),
    }


def _datasets(run: Run) -> list[Facts]:
    tasks = run.training
    rows = np.bincount(tasks.dataset_numbers, minlength=len(tasks.tables)).tolist()
    shares = [tasks.shares.get(label, count) * bool(count) for label, count in zip(tasks.labels, rows, strict=True)]
    return [
        {
            "label": source.label,
            "rows": count,
            "played_with": source.player or None,
            "share": share / sum(shares),
            "rewards": {r.name: weight for r in run.rewards if (weight := source.reward_weights[r.index]) is not None},
        }
        for (source, _), count, share in zip(tasks.tables, rows, shares, strict=True)
    ]


def _trial(key: str, trial: Trial) -> Facts:
    episode = trial.episode
    return {
        "key": key,
        "origin": trial.task.origin,
        "messages": episode.messages,
        "last_observation": episode.last_observation,
        "stop_reason": episode.stop_reason,
        "rewards": episode.own_rewards or {},
        "sequences": len(episode.sequences),
        "error": episode.error,
    }


def _warm_start(run: Run) -> Facts | None:
    if not run.warm_start:
        return None
    examples, schedule = run.warm_start.examples, run.warm_start.schedule
    first = examples[0]
    return {
        "steps": schedule.steps,
        "examples_per_step": schedule.prompts_per_step,
        "examples": len(examples),
        "longest": int(examples.lengths.max()),
        "origin": first.task.origin,
        "trained_turns": [run.renderer.tokenizer.decode(turn.completion.ids) for turn in first.episodes[0].turns],
    }


def _teacher(run: Run) -> Facts | None:
    if not (run.teacher and (settings := run.config.teacher)):
        return None
    prompt = None
    if settings.context_field:
        task = with_context(run.probes["datasets"][0].task, settings.context_field)
        prompt = run.renderer.text(task.prompt, task.template_inputs)
    return {"name": run.teacher.name, "weight": settings.weight, "rendered_prompt": prompt}


def _exploits(run: Run) -> list[Facts]:
    if not run.rewards or not run.config.has_rl:
        return []
    if not all(reward.probe_scores or reward.is_model or reward.takes_environments for reward in run.rewards):
        log.info("The rewards were not audited, as one of them scored no probe.")
        return []
    tasks = some_tasks(run, ROWS_PER_DATASET, of_each_dataset=True)
    audit = audit_rewards(run, [Group(tasks[index]) for index in range(len(tasks))])
    for warning in warnings_of(audit.exploits):
        log.warning(warning)
    for gap in audit.gaps:
        log.info(f"The audit of the rewards is incomplete: {gap}.")
    return list(map(asdict, audit.exploits))


def _lacks_tokenizer(config: Config) -> bool:
    folder = config.find(config.base_model)
    if folder is None or config.tokenizer_config:
        return False
    return not any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)


def _without_data(config: Config, layout: Layout, gpus: list[Gpu], problems: Problems, here: Problems) -> Facts:
    """A model's `config.json` is enough to plan its memory."""
    config, _ = check_training(config, layout, problems, here)
    _, size = check_model(config, resolve.model_spec(config), layout, problems)
    check_without_tokenizer(config, problems)
    if size is None:
        return {}
    log.warning(
        "`base_model` has no tokenizer, so the prompts were not checked, and the rewards were not run. The plan is "
        f"for prompts of {describe_run(config, size, layout, gpus).prompt_length} tokens, which `sequence_len` sets."
    )
    return {
        "plan": _plan(config, layout, None) | _devices(config, layout, gpus, size, None, problems, here),
        "process_counts": _process_counts(config, gpus, size, None),
    }


def _example(run: Run) -> Facts:
    probe = run.probes["datasets"][0]
    if trial := run.trials.get(probe.task.player):
        probe = Group(trial.task, [trial.episode])
    call = make_call(Reward(0, "", takes_any=True), [Group(probe.task, probe.episodes[:1])], total_steps=1)
    prompt = probe.episodes[0].turns[0].context
    return {
        "origin": probe.task.origin,
        "rendered_prompt": run.renderer.tokenizer.decode(prompt.unexpanded_ids or prompt.ids),
        "tokens": len(prompt.ids),
        "reward_arguments": {name: values for name, values in call.arguments.items() if isinstance(values, list)},
    }


def _reward(reward: Reward, run: Run) -> Facts:
    return {
        "name": reward.name,
        "weight": resolve.rewards_spec(run.config).weights[reward.index],
        "arguments": [name for name in (*STANDARD_ARGUMENTS, *run.training.columns) if reward.asks_for(name)],
        "gets_strings": reward.takes_text or isinstance(run.probes["datasets"][0].task.prompt, str),
        "probe_scores": list(reward.probe_scores),
    }


def _lengths(tasks: TaskSet) -> Facts:
    shortest, median, longest = np.percentile(tasks.lengths, [0, 50, 100]).astype(int).tolist()
    return {"rows": len(tasks), "shortest": shortest, "median": median, "longest": longest}


def _plan(config: Config, layout: Layout, run: Run | None) -> Facts:
    prompts, steps, epochs = prompts_per_step(config, layout.data_parallel_size), config.max_steps, None
    if run and run.schedule:
        steps = run.schedule.steps
    if run and steps is not None and config.datasets[0].path != SEEDS:
        epochs = steps * prompts / len(run.training)
    return {
        "algorithm": resolve.algorithm_name(config),
        "steps": steps,
        "prompts_per_step": prompts,
        "num_generations": config.trl.num_generations,
        "max_completion_length": config.trl.max_completion_length,
        "epochs": epochs,
        "processes": layout.processes,
    }


def _devices(
    config: Config,
    layout: Layout,
    described: list[Gpu],
    size: ModelSize,
    run: Run | None,
    problems: Problems,
    here: Problems,
) -> Facts:
    """The part of the plan that depends on the devices. Its values are None if nothing fits."""
    gpus = described or visible_gpus()
    if not described and 0 < len(gpus) < layout.processes:  # The other processes are on machines like this one.
        gpus = copies_of(gpus[0], layout.processes)
    work, plan = _workload(config, size, layout, gpus, run), None
    placed = as_placed_by_ray(work, gpus) if config.launcher == "ray" else (work, gpus)
    if described:
        devices, device_bytes = f"{len(gpus)} x {gpus[0].card} in {work.dtype}", gpus[0].total_bytes
        if len(described) < layout.processes:
            problems.add(f"--gpus: {layout.processes} processes need as many GPUs, not {len(described)}.")
        else:
            plan = problems.attempt(plan_or_refuse, *placed)
    else:
        hardware = select_hardware(resolve.model_spec(config))
        devices, device_bytes = str(hardware), hardware.memory_bytes
        plan = here.attempt(_plan_for_this_machine, config, *placed)
    if plan and not gpus and layout.processes * sum(plan.trainer_memory.values()) > device_bytes:
        log.warning(
            "The run may not fit in this machine's memory. Lower `pack_length`, or use `gradient_checkpointing`, "
            "an `adapter`, or `fsdp_config` on more GPUs."
        )
    facts = {
        "devices": f"{devices} ({layout})" if layout.processes > 1 else devices,
        "sampler": _sampler(config, plan),
        "parameters": work.trained + work.frozen,
        "trained_parameters": work.trained,
        "memory_bytes": plan and plan.trainer_memory,
        "device_memory_bytes": device_bytes,
    }
    return facts | (plan.as_facts() if plan else NO_PLAN)


def _workload(config: Config, size: ModelSize, layout: Layout, gpus: list[Gpu], run: Run | None) -> Workload:
    work = describe_run(config, size, layout, gpus)
    return with_data_of(run, work) if run else work


def _plan_for_this_machine(config: Config, work: Workload, gpus: list[Gpu]) -> DevicePlan:
    with suppress(UserError):  # `check_machine` has reported it.
        work = on_this_machine(work, resolve.server_spec(config, resolve.model_spec(config)))
    plan = plan_or_refuse(work, gpus)
    check_host_memory(work, plan)
    return plan


def _sampler(config: Config, plan: DevicePlan | None) -> str:
    uses_vllm = plan.uses_vllm if plan else config.trl.use_vllm is not False
    if not uses_vllm:
        return "built-in"
    return f"vLLM ({plan.placement})" if plan and plan.gpus else "vLLM"


def _process_counts(config: Config, described: list[Gpu], size: ModelSize, run: Run | None) -> list[Facts]:
    """The smallest counts that the layout allows, each with the least memory that its update needs on a GPU."""
    gpus = described or visible_gpus() or parse_gpus("H100")
    is_fixed = config.dp_shard_size and config.dp_replicate_size
    counts = []
    for factor in (1,) if is_fixed else (1, 2, 4, 8):
        layout = make_layout(config, factor * fewest_processes(config))
        work = _workload(config, size, layout, gpus, run)
        least = sum(memory.update(work, training.frugal_rows(work, work.rollout_length)).values())
        prompts = prompts_per_step(config, layout.data_parallel_size)
        counts.append({"processes": layout.processes, "prompts_per_step": prompts, "gpu_memory_bytes": least})
    return counts
