"""`rlcli pilot`: sample and score a few training prompts without training, and audit the rewards."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlcli.commands.evaluate import ready_to_score
from rlcli.commands.results import rl_starting_point
from rlcli.commands.run import Run
from rlcli.config import resolve
from rlcli.config.notes import log_notes
from rlcli.config.players import has_rewards
from rlcli.config.schema import Config
from rlcli.data.task_set import TaskSet
from rlcli.reporting.exploits import Audit
from rlcli.reporting.verdict import Verdict, with_teacher
from rlcli.rewards.audit import Auditor
from rlcli.rollout.credit import assign_advantages
from rlcli.storage.checkpoints import find_checkpoint
from rlcli.system.errors import UserError
from rlcli.types import Group

log = logging.getLogger(__name__)


def pilot(config: Config, prompts: int) -> dict[str, Any]:
    """docs/pilot.md describes the keys."""
    log_notes(config, processes=2)  # The run itself may have several, so no key is idle for that reason.
    if not (config.teacher and config.has_rl) and not has_rewards(config):
        raise UserError("There are no rewards to try. Add `trl.reward_funcs`, or check the examples with `validate`.")
    with ready_to_score(config, _starting_model(config)) as (run, parts, version):
        spec = replace(resolve.stream_spec(config), evaluation_group_size=config.trl.num_generations)
        batch = parts.evaluator(run, _tasks_to_try(run, prompts), spec).of_rl(steps_done=0, version=version)
    facts = {}
    if not batch.episodes[0].rewards and not run.teacher:
        raise UserError(f"`{min(run.trials)}` gave no reward in any episode. Return one, or add `trl.reward_funcs`.")
    if batch.episodes[0].rewards:
        credit = resolve.credit_spec(config)
        assign_advantages(batch.groups, credit)
        audit = audit_rewards(run, batch.groups)
        report = resolve.report_spec(config)
        weights = [report.weight_of(index, name) for index, name in enumerate(batch.episodes[0].rewards)]
        in_use = {"has_warm_start": bool(config.warm_start), "samples_actively": config.rollout.active_sampling}
        facts = Verdict(batch, audit, weights, credit.mask_truncated_completions, **in_use).as_facts()
    return with_teacher(facts, batch) if run.teacher else facts


def _starting_model(config: Config) -> str | None:
    if checkpoint := find_checkpoint(resolve.output_spec(config)):
        return str(checkpoint.path.resolve())
    start = rl_starting_point(config)
    if start != config.lora_model_dir:
        log.info(f"This tries the warm-started model in {start}.")
    elif config.warm_start:
        log.info("This tries the model before its warm start. After `rlcli train --max-steps 0`, it tries the result.")
    return start


def _tasks_to_try(run: Run, count: int) -> TaskSet:
    """Where datasets have their own shares or rewards, a small one matters as much as a large one."""
    sources = [source for source, _ in run.training.tables]
    if run.training.shares or len({(source.reward_weights, source.player) for source in sources}) > 1:
        return some_tasks(run, math.ceil(count / len(sources)), of_each_dataset=True)
    return some_tasks(run, count)


def some_tasks(run: Run, count: int, of_each_dataset: bool = False) -> TaskSet:
    """Training tasks drawn at random, since a file's first rows are often its easiest or all alike."""
    order = np.random.default_rng(run.config.seed).permutation(len(run.training))
    chosen = [order[:count]]
    if of_each_dataset:
        datasets = run.training.dataset_numbers[order]
        chosen = [order[datasets == number][:count] for number in np.unique(datasets)]
    return run.training.select(np.concatenate(chosen))


def audit_rewards(run: Run, groups: Sequence[Group]) -> Audit:
    config = run.config
    auditor = Auditor(
        spec=resolve.rewards_spec(config),
        rewards=[reward for reward in run.rewards if not reward.takes_environments],
        renderer=run.renderer,
        decoder=run.decoder,
        group_size=config.trl.num_generations,
        max_length=config.trl.max_completion_length,
        total_steps=run.schedule.steps if run.schedule else 1,
        is_gdpo=config.is_gdpo,
    )
    # Its made-up completions are single turns, which say nothing of how a whole episode is paid.
    single = [group for group in groups if not group.task.player]
    audit = auditor.audit(single) if single and run.rewards else Audit()
    if len(single) < len(groups):
        audit.gaps.append("it plays no episodes with an environment or an agent. Read the best ones in the report")
    return audit
