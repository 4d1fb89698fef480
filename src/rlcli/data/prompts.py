"""The rows of all datasets as the prompts that a run trains and evaluates on."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from rlcli.config.schema import Config
from rlcli.data.content import PromptReader
from rlcli.data.records import Records
from rlcli.data.renderer import Renderer
from rlcli.data.sources import open_source
from rlcli.data.table import Table
from rlcli.data.transforms import load_transform
from rlcli.system.errors import Problems, UserError
from rlcli.types import Prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptSet:
    """Rows of several tables. A column that a table lacks is None in its rows."""

    tables: list[Table]
    entries: NDArray[np.int64]  # One (table, row, prompt length) per prompt.
    content_digest: bytes

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Prompt:
        table, row, _ = map(int, self.entries[index])
        return self.tables[table].prompt(row, self.columns)

    @property
    def columns(self) -> list[str]:
        return list({name: None for table in self.tables for name in table.columns if name != "prompt"})

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.entries[:, 2]

    @property
    def fingerprint(self) -> str:
        """Changes if any row, the template or the choice of rows does."""
        return hashlib.sha256(self.content_digest + self.entries.tobytes()).hexdigest()

    def first_of_each_dataset(self) -> list[Prompt]:
        return [self[int(index)] for index in np.unique(self.entries[:, 0], return_index=True)[1]]

    def select(self, which: NDArray[Any]) -> "PromptSet":
        return PromptSet(self.tables, self.entries[which], self.content_digest)


def prompt_limit(config: Config, context_length: int | None) -> tuple[int, str] | None:
    """The most tokens that a prompt may have, and why."""
    limits = [(config.sequence_len, "`sequence_len`")] if config.sequence_len else []
    if context_length:
        room = context_length - config.trl.max_completion_length
        limits.append((room, f"a context of {context_length} less `trl.max_completion_length`"))
    return min(limits, default=None)


def load_prompts(
    config: Config,
    tokenizer: PreTrainedTokenizerBase,
    context_length: int | None,
    scratch: Path,
    encoder: Renderer | None = None,
) -> tuple[PromptSet, PromptSet | None]:
    """The training prompts and, if there are any, the evaluation prompts."""
    limit, problems = prompt_limit(config, context_length), Problems(config._origin.locate)
    encoder = encoder or Renderer(tokenizer, config.trl.chat_template_kwargs)
    training = problems.attempt(_load, "datasets", config, encoder, limit, scratch)
    evaluation = None
    if config.test_datasets:
        evaluation = problems.attempt(_load, "test_datasets", config, encoder, limit, scratch)
    problems.raise_any()
    assert training
    if evaluation:
        _warn_of_overlap(training, evaluation)
    elif config.val_set_size:  # Before long prompts leave, so that no limit changes which rows are held out.
        training, evaluation = _hold_out(training, config)
    if limit:
        training = _drop_too_long(training, "datasets", *limit)
        evaluation = evaluation and _drop_too_long(
            evaluation, "test_datasets" if config.test_datasets else "val_set_size", *limit
        )
    if config.sequence_len and training.lengths.max() + config.trl.max_completion_length > config.sequence_len:
        log.warning("A prompt with its completion may exceed `sequence_len`, which limits only the prompt.")
    return training, evaluation


def _load(list_key: str, config: Config, encoder: Renderer, limit: tuple[int, str] | None, scratch: Path) -> PromptSet:
    tables, digest, problems = [], hashlib.sha256(), Problems(config._origin.locate)
    seen: set[bytes] = set()
    for index, source in enumerate(getattr(config, list_key)):
        key = f"{list_key}[{index}]"
        tables.append(Table(scratch / f"{list_key}-{index}", PromptReader(source, encoder), key))
        with problems.collecting():
            records = open_source(source, key, config, for_evaluation=list_key == "test_datasets")
            if source.type and source.type != "passthrough":
                records = load_transform(source.type, f"{key}.type", index, config, encoder.tokenizer)(records)
            try:
                unique = _without_repeats(records, seen) if config.dataset_exact_deduplication else records
                tables[-1].fill(unique, digest, limit[0] if limit else None)
            except OSError as error:
                raise UserError(f"`{key}`: cannot copy its rows to {scratch}: {error}. Set TMPDIR.") from None
        if source.prompt_field and not encoder.has_template:
            log.info(f"The tokenizer has no chat template, so `{source.prompt_field}` is used as plain text.")
    problems.raise_any()
    if not any(table.lengths for table in tables):
        raise UserError(f"`{list_key}`: the transform left no rows. Check what it returns.")
    blocks = [
        np.stack([np.full(len(t.lengths), n), np.arange(len(t.lengths)), t.lengths], 1) for n, t in enumerate(tables)
    ]
    return PromptSet(tables, np.concatenate(blocks).astype(np.int64), digest.digest())


def _without_repeats(records: Records, seen: set[bytes]) -> Records:
    repeats = 0
    for record in records:
        digest = hashlib.blake2b(ascii(record.row).encode(), digest_size=16).digest()
        repeats += digest in seen
        if digest not in seen:
            seen.add(digest)
            yield record
    if repeats:
        log.info(f"Dropped {repeats:,} repeated rows (`dataset_exact_deduplication`).")


def _drop_too_long(prompts: PromptSet, key: str, limit: int, reason: str) -> PromptSet:
    fits = prompts.lengths <= limit
    if not fits.any():
        raise UserError(
            f"`{key}`: every prompt has {prompts.lengths.min()} tokens or more, but the limit is {limit} "
            f"({reason}). Change the limit or shorten the prompts."
        )
    if not fits.all():
        table, row, _ = map(int, prompts.entries[fits.argmin()])
        log.warning(
            f"Dropped {(~fits).sum():,} of {len(prompts):,} prompts in `{key}` that have more than {limit} tokens "
            f"({reason}). The first is {prompts.tables[table].record(row).origin}."
        )
    return prompts.select(fits)


def _warn_of_overlap(training: PromptSet, evaluation: PromptSet) -> None:
    held_out = {origin for table in evaluation.tables for origin in table.origins()}
    paths = {table.reader.source.path for table in evaluation.tables}
    origins = (origin for table in training.tables if table.reader.source.path in paths for origin in table.origins())
    if shared := held_out.intersection(origins):
        log.warning(
            f"{len(shared):,} of {len(evaluation):,} evaluation rows are trained on too, such as {min(shared)}. "
            "Give the two different slices in `split`, or use `val_set_size`."
        )


def _hold_out(prompts: PromptSet, config: Config) -> tuple[PromptSet, PromptSet]:
    size = config.val_set_size
    count = max(1, round(size * len(prompts))) if size < 1 else int(size)
    if count >= len(prompts):
        raise UserError(f"`val_set_size` holds out {count} of {len(prompts)} rows, leaving none to train on. Lower it.")
    is_held_out = np.random.default_rng(config.seed).permutation(len(prompts)) < count
    return prompts.select(~is_held_out), prompts.select(is_held_out)
