"""The rows of all datasets as the tasks that a run trains and evaluates on."""

import hashlib
import json
import logging
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlcli.config.specs import DatasetSpec, DataSpec
from rlcli.data.cells import cell_text
from rlcli.data.identity import RunPrompts, prompt_identity
from rlcli.data.images import embedded_images
from rlcli.data.prompt_checks import PromptChecker
from rlcli.data.prompts import as_configured, read_task
from rlcli.data.renderer import Renderer
from rlcli.data.sources import read_source
from rlcli.data.table import BadRows, Record, Table
from rlcli.data.transforms import Transform
from rlcli.system.errors import Problems, UserError, did_you_mean
from rlcli.types import Task

log = logging.getLogger(__name__)

ROWS_PER_CHUNK = 1000  # The fingerprints in stored checkpoints depend on this.
CHARACTERS_PER_BATCH = 2**20  # Tokenising takes about a hundred bytes of memory for each.
MOST_CHARACTERS_PER_TOKEN = 128


@dataclass(frozen=True)
class TaskSet:
    """Rows of several datasets. A column that a dataset lacks is None in its tasks."""

    tables: list[tuple[DatasetSpec, Table]]
    entries: NDArray[np.int64]  # For each task: its table, its row there, and the tokens in its prompt.
    identities: NDArray[np.uint64]  # For each task, its `prompt_identity`.
    content_digest: bytes
    renderer: Renderer
    has_chats: bool  # Some prompts go through the chat template.
    most_images: int  # In one prompt.
    is_trained_on: bool = False  # An evaluation set of which no prompt is held out.

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Task:
        number, row, _ = self.entries[index].tolist()
        source, table = self.tables[number]
        task = read_task(next(table.read(row, row + 1)), source, self.renderer)
        task = as_configured(task, source, self.renderer)
        return replace(task, columns=dict.fromkeys(self.columns) | task.columns)

    @property
    def columns(self) -> list[str]:
        return list({name: None for _, table in self.tables for name in table.columns if name != "prompt"})

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.entries[:, 2]

    @property
    def dataset_numbers(self) -> NDArray[np.int64]:
        return self.entries[:, 0]

    @property
    def fingerprint(self) -> str:
        """Changes if any row, the template or the choice of rows does."""
        return hashlib.sha256(self.content_digest + self.entries.tobytes()).hexdigest()

    def first_of_each_dataset(self) -> list[Task]:
        return [self[index] for index in np.unique(self.dataset_numbers, return_index=True)[1].tolist()]

    def select(self, mask: NDArray[Any]) -> "TaskSet":
        return replace(self, entries=self.entries[mask], identities=self.identities[mask])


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
            training, evaluation = _hold_out_again(training, run_prompts.held_out)
        else:  # Split before dropping long prompts, so that no limit changes which rows are held out.
            training, evaluation = _hold_out(training, spec)
    if limit:
        training = _drop_too_long(training, "datasets", *limit)
        if evaluation:
            evaluation = _drop_too_long(evaluation, evaluation_key, *limit)
    if evaluation:
        trained = run_prompts.trained if run_prompts else trained_prompts(training, earlier_runs)
        evaluation = _without_trained_prompts(evaluation, training, trained, evaluation_key)
    if spec.sequence_len and training.lengths.max() + spec.max_completion_length > spec.sequence_len:
        log.warning("A prompt with its completion may exceed `sequence_len`, which limits only the prompt.")
    return training, evaluation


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
                records = read_source(source)
                if source.transform:
                    transform = Transform(source.transform, self._spec.settings, source.index, self._renderer.tokenizer)
                    records = transform.apply(records, source.prompt_field)
                if self._spec.dataset_exact_deduplication:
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
        bad_rows, wanted = BadRows(), source.prompt_field or "prompt"
        checker = PromptChecker(source, self._renderer)
        columns: dict[str, None] = {}
        while chunk := list(islice(records, ROWS_PER_CHUNK)):
            columns |= {name: None for record in chunk for name in record.row}
            if wanted not in columns:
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
        self._identities.append(prompt_identity(task.prompt, task.images, task.template_inputs))
        for image in task.images:
            self._digest.update(image.data)
        task = as_configured(task, source, self._renderer)
        self._has_chats |= not isinstance(task.prompt, str)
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


def _without_trained_prompts(evaluation: TaskSet, training: TaskSet, trained: NDArray[np.uint64], key: str) -> TaskSet:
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


def _hold_out(tasks: TaskSet, spec: DataSpec) -> tuple[TaskSet, TaskSet]:
    count = int(spec.val_set_size)
    if spec.val_set_size < 1:
        count = max(1, round(spec.val_set_size * len(tasks)))
    if count >= len(tasks):
        raise UserError(f"`val_set_size` holds out {count} of {len(tasks)} rows, leaving none to train on. Lower it.")
    is_held_out = np.random.default_rng(spec.seed).permutation(len(tasks)) < count
    return tasks.select(~is_held_out), tasks.select(is_held_out)


def _hold_out_again(tasks: TaskSet, held_out: NDArray[np.uint64]) -> tuple[TaskSet, TaskSet]:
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
    for source in [*spec.datasets, *spec.test_datasets]:
        with problems.collecting():
            next(read_source(source))


def warn_of_blanks(sets: Sequence[TaskSet], needed: Mapping[str, str]) -> None:
    """`needed` maps a column to the name of the reward that requires it."""
    sources = {table: source for tasks in sets for source, table in tasks.tables}
    for table, source in sources.items():
        for name, reward in needed.items():
            place = f"`{name}`, which the reward `{reward}` needs,"
            if name in table.columns:
                blanks = (origin for origin, row in table.read(0, table.size) if _is_blank(row[name]))
                if first := next(blanks, None):
                    count = f"{1 + sum(1 for _ in blanks):,} of {table.size:,} rows"
                    log.warning(f"{place} is empty in {count}. The first is {first}. Fill them in or remove them.")
            elif any(name in other.columns for other in sources):
                advice = "Rename the column, or have the reward return None for such rows."
                log.warning(f"{place} is not in `{source.path}`, so there it is None. {advice}")


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | float | None) and not cell_text(value)
