"""The rows of all datasets as the tasks that a run trains and evaluates on."""

import hashlib
import json
import logging
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlcli.config.specs import SEEDS, DatasetSpec, DataSpec
from rlcli.data.cells import cell_text
from rlcli.data.held_out import hold_out, hold_out_again, without_held_out_prompts, without_trained_prompts
from rlcli.data.identity import RunPrompts, task_identity
from rlcli.data.images import embedded_images
from rlcli.data.prompt_checks import PromptChecker
from rlcli.data.prompts import as_configured, needs_prompt, prompt_column, read_task
from rlcli.data.renderer import MOST_CHARACTERS_PER_TOKEN, Renderer
from rlcli.data.sources import read_source
from rlcli.data.table import BadRows, Record, Table
from rlcli.data.task_set import TaskSet
from rlcli.data.transforms import Transform
from rlcli.system.errors import Problems, UserError, did_you_mean

log = logging.getLogger(__name__)

ROWS_PER_CHUNK = 1000  # The fingerprints in stored checkpoints depend on this.
CHARACTERS_PER_BATCH = 2**20  # Tokenising takes about a hundred bytes of memory for each.
SEED_ROWS = 1000


def prompt_limit(spec: DataSpec, context_length: int | None) -> tuple[int, str] | None:
    """The most tokens that a prompt may have, and why."""
    limits = []
    if spec.sequence_len:
        limits.append((spec.sequence_len, "`sequence_len`"))
    if context_length:
        room = context_length - spec.max_completion_length
        limits.append((room, f"a context of {context_length} less `trl.max_completion_length`"))
    return min(limits, default=None)


def load_tasks(
    spec: DataSpec,
    renderer: Renderer,
    context_length: int | None,
    run_prompts: RunPrompts | None = None,
    earlier_runs: Sequence[RunPrompts] = (),
) -> tuple[TaskSet, TaskSet | None]:
    """The training tasks and, if there are any, the evaluation tasks.

    With `run_prompts`, a finished run's record says what was trained on and held out, whatever the data is today.
    `earlier_runs` made the weights that training starts from, so their prompts are not held out either.
    """
    limit, problems = prompt_limit(spec, context_length), Problems()
    training = problems.attempt(_Loader(spec, renderer, limit).load, spec.datasets, "datasets")
    evaluation, evaluation_key = None, "test_datasets"
    if spec.test_datasets:
        evaluation = problems.attempt(_Loader(spec, renderer, limit).load, spec.test_datasets, evaluation_key)
    problems.raise_any()
    assert training
    if spec.val_set_size and not evaluation:
        evaluation_key = "val_set_size"
        if run_prompts and len(run_prompts.held_out):
            training, evaluation = hold_out_again(training, run_prompts.held_out)
        else:  # Split before dropping long prompts, so that no limit changes which rows are held out.
            training, evaluation = hold_out(training, spec)
    if limit:
        training = _drop_too_long(training, "datasets", *limit)
        if evaluation:
            evaluation = _drop_too_long(evaluation, evaluation_key, *limit)
    if evaluation:
        trained = run_prompts.trained if run_prompts else trained_prompts(training, earlier_runs)
        evaluation = without_trained_prompts(evaluation, training, trained, evaluation_key)
    if spec.sequence_len and training.lengths.max() + spec.max_completion_length > spec.sequence_len:
        log.warning("A prompt with its completion may exceed `sequence_len`, which limits only the prompt.")
    return training, evaluation


def load_examples(
    spec: DataSpec, renderer: Renderer, context_length: int | None, evaluation: TaskSet | None
) -> TaskSet:
    """The rows of the warm start's own datasets."""
    key, limit = "warm_start.datasets", prompt_limit(spec, context_length)
    tasks = _Loader(spec, renderer, limit).load(spec.warm_start_datasets, key)
    if limit:
        tasks = _drop_too_long(tasks, key, *limit)
    return without_held_out_prompts(tasks, evaluation)


def trained_prompts(training: TaskSet, earlier_runs: Sequence[RunPrompts]) -> NDArray[np.uint64]:
    return np.unique(np.concatenate([training.identities, *(run.trained for run in earlier_runs)]))


class _Loader:
    """Transforms, checks, measures and stores the rows of one list of datasets, in a single pass."""

    def __init__(self, spec: DataSpec, renderer: Renderer, limit: tuple[int, str] | None) -> None:
        self._spec = spec
        self._renderer = renderer
        self._limit = limit
        self._digest = hashlib.sha256()
        self._lengths = array("q")
        self._identities = array("Q")
        self._has_chats = False
        self._most_images = 0
        self._seen: set[bytes] = set()

    def load(self, sources: list[DatasetSpec], key: str) -> TaskSet:
        tables, problems = [], Problems()
        for source in sources:
            with problems.collecting():
                records = self._seed_rows() if source.path == SEEDS else read_source(source)
                if source.transform:
                    transform = Transform(source.transform, self._spec.settings, source.index, self._renderer.tokenizer)
                    records = transform.apply(records, source.prompt_field)
                if self._spec.dataset_exact_deduplication and source.path != SEEDS:
                    records = self._without_repeats(records)
                tables.append((source, Table(self._checked(records, source), source.key)))
            if source.prompt_field and not self._renderer.has_template:
                log.info(f"The tokenizer has no chat template, so `{source.prompt_field}` is used as plain text.")
        problems.raise_any()
        if not self._lengths:
            raise UserError(f"`{key}`: the transform left no rows. Check what it returns.")
        sizes = [table.size for _, table in tables]
        numbers = np.repeat(np.arange(len(sizes)), sizes)
        rows = np.concatenate([np.arange(size) for size in sizes])
        entries = np.stack([numbers, rows, self._lengths], axis=1, dtype=np.int64)
        identities = np.array(self._identities, dtype=np.uint64)
        digest = self._digest.digest()
        return TaskSet(tables, entries, identities, digest, self._renderer, self._has_chats, self._most_images)

    def _seed_rows(self) -> Iterator[Record]:
        """A group's seed comes from its place in the run, so these never repeat a task, however often they go round."""
        return (Record(f"task {number + 1}", {}) for number in range(SEED_ROWS + int(self._spec.val_set_size)))

    def _without_repeats(self, records: Iterator[Record]) -> Iterator[Record]:
        repeats = 0
        for record in records:
            content = ascii([record.row, [image.data for image in embedded_images(record.row)]])
            digest = hashlib.blake2b(content.encode(), digest_size=16).digest()
            if digest in self._seen:
                repeats += 1
            else:
                self._seen.add(digest)
                yield record
        if repeats:
            log.info(f"Dropped {repeats:,} repeated rows (`dataset_exact_deduplication`).")

    def _checked(self, records: Iterator[Record], source: DatasetSpec) -> Iterator[Record]:
        """Passes the rows on. Everything that a run could see of them goes into the digest."""
        bad_rows, checker = BadRows(), PromptChecker(source, self._renderer)
        columns: dict[str, None] = {}
        while chunk := list(islice(records, ROWS_PER_CHUNK)):
            columns |= {name: None for record in chunk for name in record.row}
            if (wanted := prompt_column(source, columns)) not in columns and needs_prompt(source):
                raise UserError(
                    f"`{source.key}`: `{source.path}` has no column `{wanted}`, "
                    f"only {list(columns)!s:.300}.{did_you_mean(wanted, map(str, columns))} "
                    "Name the prompt's column in `prompt_field`, or return `prompt` from a `type:` transform."
                )
            admitted = []
            for record in chunk:
                with bad_rows.collecting():
                    admitted.append(self._admit(record, source, checker))
            texts = [text for text, _ in admitted]
            yield from chunk
            by_column = {name: [record.row.get(name) for record in chunk] for name in columns}
            content = json.dumps([texts, by_column], skipkeys=True, default=lambda value: type(value).__name__)
            self._digest.update(content.encode())
            self._lengths.extend(map(add, self._measure(texts), (added for _, added in admitted)))
        bad_rows.raise_any()
        checker.report()

    def _admit(self, record: Record, source: DatasetSpec, checker: PromptChecker) -> tuple[str, int]:
        """Check one row and record its identity. Returns its rendered prompt, and the tokens that its images add."""
        task = read_task(record, source, self._renderer)
        self._identities.append(task_identity(task))
        for image in task.images:
            self._digest.update(image.data)
        task = as_configured(task, source, self._renderer)
        self._has_chats |= not isinstance(task.prompt, str) or bool(task.player and self._renderer.has_template)
        self._most_images = max(self._most_images, len(task.images))
        if not task.images:
            return checker.text(task), 0
        if self._renderer.processor is None:
            raise UserError(
                f"{task.origin} has an image, but rlcli cannot show images to this model. "
                "Use a vision-language model as `base_model`, or remove the images."
            )
        text = checker.text(task)
        return text, self._renderer.processor.added_tokens(text, task.images, task.origin)

    def _measure(self, texts: list[str]) -> Iterator[int]:
        if self._limit:  # Of a text that is far beyond the limit, only the start needs to be counted.
            enough = max(1, self._limit[0] + 1) * MOST_CHARACTERS_PER_TOKEN
            texts = [text[:enough] for text in texts]
        step = max(1, CHARACTERS_PER_BATCH // max([1, *map(len, texts)]))
        for start in range(0, len(texts), step):
            yield from map(len, self._renderer.encode(texts[start : start + step]))


def _drop_too_long(tasks: TaskSet, key: str, limit: int, reason: str) -> TaskSet:
    fits = tasks.lengths <= limit
    if not fits.any():
        raise UserError(
            f"`{key}`: every prompt has {tasks.lengths.min()} tokens or more, but the limit is {limit} "
            f"({reason}). Change the limit or shorten the prompts."
        )
    if not fits.all():
        log.warning(
            f"Dropped {(~fits).sum():,} of {len(tasks):,} prompts in `{key}` that have more than {limit} tokens "
            f"({reason}). The first is {tasks[int(fits.argmin())].origin}."
        )
    return tasks.select(fits)


def check_sources(spec: DataSpec, problems: Problems) -> None:
    """Without a tokenizer, all that can be said of the data is whether it opens."""
    for source in [*spec.datasets, *spec.test_datasets, *spec.warm_start_datasets]:
        with problems.collecting():
            if source.path != SEEDS:
                next(read_source(source))


def warn_of_blanks(sets: Sequence[TaskSet], reward: int, name: str, needed: Sequence[str]) -> None:
    """For the columns that the reward with this index and name requires, in the datasets that it scores."""
    sources = {table: source for tasks in sets for source, table in tasks.tables}
    for table, source in sources.items():
        for column in needed if source.reward_weights[reward] is not None else []:
            place = f"`{column}`, which the reward `{name}` needs,"
            if column in table.columns:
                blanks = (origin for origin, row in table.read(0, table.size) if _is_blank(row[column]))
                if first := next(blanks, None):
                    count = f"{1 + sum(1 for _ in blanks):,} of {table.size:,} rows"
                    log.warning(f"{place} is empty in {count}. The first is {first}. Fill them in or remove them.")
            elif any(column in other.columns for other in sources):
                advice = "Rename the column, or give that dataset `reward_funcs` of its own."
                log.warning(f"{place} is not in `{source.path}`, so there it is None. {advice}")


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | float | None) and not cell_text(value)
