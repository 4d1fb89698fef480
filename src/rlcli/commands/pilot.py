"""`rlcli pilot`: sample and score a few training prompts without training, and audit the rewards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlcli.commands.evaluate import ready_to_score
from rlcli.commands.prepare import Run
from rlcli.config import resolve
from rlcli.config.notes import log_notes
from rlcli.config.schema import Config
from rlcli.data.tasks import TaskSet
from rlcli.reporting.exploits import Audit
from rlcli.reporting.verdict import Verdict
from rlcli.rewards.audit import Auditor
from rlcli.rollout.credit import assign_advantages
from rlcli.storage.checkpoints import find_checkpoint
from rlcli.types import Group


def pilot(config: Config, prompts: int) -> dict[str, Any]:
    """docs/pilot.md describes the keys."""
    log_notes(config, processes=2)  # The run itself may have several, so no key is idle for that reason.
    with ready_to_score(config, _starting_model(config)) as (run, runner):
        batch = runner.evaluate(some_tasks(run, prompts), config.trl.num_generations, config.seed, steps_done=0)
    credit = resolve.credit_spec(config)
    assign_advantages(batch.groups, credit)
    audit = audit_rewards(run, batch.groups)
    return Verdict(batch, audit, credit.weights, credit.mask_truncated_completions).as_facts()


def _starting_model(config: Config) -> str | None:
    checkpoint = find_checkpoint(resolve.output_spec(config))
    return str(checkpoint.path.resolve()) if checkpoint else config.lora_model_dir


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
        rewards=run.rewards,
        renderer=run.renderer,
        decoder=run.decoder,
        group_size=config.trl.num_generations,
        max_length=config.trl.max_completion_length,
        total_steps=run.schedule.steps if run.schedule else 1,
        is_gdpo=config.is_gdpo,
    )
    return auditor.audit(groups)
