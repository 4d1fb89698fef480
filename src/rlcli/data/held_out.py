"""Which rows are held out for evaluation, and keeping those that are trained on out of it."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rlcli.config.specs import DataSpec
from rlcli.data.identity import prompt_identity
from rlcli.data.task_set import TaskSet
from rlcli.system.errors import UserError
from rlcli.types import Task

log = logging.getLogger(__name__)


def without_trained_prompts(evaluation: TaskSet, training: TaskSet, trained: NDArray[np.uint64], key: str) -> TaskSet:
    """`trained` decides. `training` only serves to name a row, and may no longer have it."""
    is_trained = np.isin(evaluation.identities, trained)
    if not is_trained.any():
        return evaluation
    first = int(is_trained.argmax())
    twins = np.flatnonzero(training.identities == evaluation.identities[first])
    twin = training[int(twins[0])].origin if len(twins) else "a row that the model was trained on"
    found = (
        f"`{key}`: {is_trained.sum():,} of {len(evaluation):,} evaluation rows are trained on too. "
        f"For example, {evaluation[first].origin} has the same prompt as {twin}."
    )
    if is_trained.all():
        log.warning(f"{found} So the scores are not held out. Evaluate on prompts that are not in `datasets`.")
        return replace(evaluation, is_trained_on=True)
    log.warning(f"{found} They are left out of the evaluation. To keep its size, remove the repeats from the data.")
    return evaluation.select(~is_trained)


def hold_out(tasks: TaskSet, spec: DataSpec) -> tuple[TaskSet, TaskSet]:
    count = int(spec.val_set_size)
    if spec.val_set_size < 1:
        count = max(1, round(spec.val_set_size * len(tasks)))
    if count >= len(tasks):
        raise UserError(f"`val_set_size` holds out {count} of {len(tasks)} rows, leaving none to train on. Lower it.")
    ranks = np.random.default_rng(spec.seed).permutation(len(tasks))
    is_held_out = ranks < count
    if tasks.shares:  # A small dataset may count for much, so each gives its part of the rows, and at least one.
        for number in np.unique(tasks.dataset_numbers):
            is_own = tasks.dataset_numbers == number
            own_count = min(max(1, round(count * is_own.mean())), is_own.sum() - 1)
            is_held_out[is_own] = ranks[is_own] < np.sort(ranks[is_own])[own_count]
    return tasks.select(~is_held_out), tasks.select(is_held_out)


def hold_out_again(tasks: TaskSet, held_out: NDArray[np.uint64]) -> tuple[TaskSet, TaskSet]:
    """Drawing the rows again would give others as soon as one row is added, removed or moved."""
    is_held_out = np.isin(tasks.identities, held_out)
    if not is_held_out.any():
        raise UserError(
            f"`val_set_size`: none of the {len(held_out):,} prompts that the run held out is in `datasets` now. "
            "Put the run's data back, or evaluate on `test_datasets`."
        )
    if gone := np.isin(held_out, tasks.identities, invert=True).sum():
        log.warning(
            f"`val_set_size`: {gone:,} of the {len(held_out):,} prompts that the run held out are no longer in "
            "`datasets`. The scores are for the others, so they cannot be compared with the run's own."
        )
    if is_held_out.all():  # Nothing is trained now, but the rewards are tried on training rows.
        return tasks, tasks
    return tasks.select(~is_held_out), tasks.select(is_held_out)


def without_held_out_prompts(examples: TaskSet, evaluation: TaskSet | None) -> TaskSet:
    """For the warm start's own datasets, which often hold the same questions in another form."""
    if evaluation is None or evaluation.is_trained_on:
        return examples
    held_out = {question for index in range(len(evaluation)) for question in _questions(evaluation[index])[-1:]}
    is_held_out = np.array([not held_out.isdisjoint(_questions(examples[index])) for index in range(len(examples))])
    if is_held_out.all():
        raise UserError("`warm_start.datasets`: all of its prompts are held out for evaluation. Use other examples.")
    if is_held_out.any():
        log.info(f"`warm_start.datasets`: {is_held_out.sum():,} rows are left out, as their prompts are held out.")
    return examples.select(~is_held_out)


def _questions(task: Task) -> list[int]:
    """An identity for the prompt up to each message of the user's, whatever the system prompt."""
    if task.player:  # Its prompt is not yet written.
        return []
    if isinstance(task.prompt, str):
        return [prompt_identity(task.prompt)]
    said = [message for message in task.prompt if message["role"] != "system"]
    ends = (end for end, message in enumerate(said, 1) if message["role"] == "user")
    return [prompt_identity(said[:end], task.images) for end in ends]
