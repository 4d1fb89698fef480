"""Check that a teacher reads the policy's tokens as the policy means them, before any weights load."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from rlcli.commands.results import rl_starting_point
from rlcli.config import resolve
from rlcli.config.schema import Config
from rlcli.config.specs import ModelSpec
from rlcli.data.cells import cell_text
from rlcli.data.processor import Processor
from rlcli.data.renderer import CompletionDecoder, Renderer, load_tokenizer
from rlcli.data.task_set import TaskSet
from rlcli.models.loading import end_ids_by_source, load_model_config, processor_for
from rlcli.models.lora import stored_lora
from rlcli.models.quantised import as_stored
from rlcli.planning.workload import ModelSize, measure_model
from rlcli.rollout.teacher import with_context
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.client import RequestRefused, ServerDown, VllmClient
from rlcli.sampling.vllm.teacher import ServedTeacher
from rlcli.system import network
from rlcli.system.errors import Problems, UserError, did_you_mean
from rlcli.system.event_loop import EventLoop
from rlcli.types import Task

log = logging.getLogger(__name__)

SAME_FAMILY = "A teacher scores the policy's own tokens, so choose one of the same family."


@dataclass(frozen=True)
class CheckedTeacher:
    name: str
    longest_prompt: int  # With its context.
    model: ModelSpec | None = None  # If it is loaded beside the policy.
    vocabulary_size: int = 0


@dataclass(frozen=True)
class Student:
    """The policy, as far as a teacher must fit it."""

    model: ModelSpec
    renderer: Renderer
    decoder: CompletionDecoder
    own_end_ids: list[int]  # Those in its files, at which it has learned to stop.
    sets: Sequence[TaskSet]
    longest_prompt: int  # An environment or an agent may write longer ones than the rows have.


def check_teacher(config: Config, student: Student, trains: bool, here: Problems) -> CheckedTeacher:
    """Where nothing is trained, a policy that is its own teacher is loaded a second time, as RL began."""
    teacher = config.teacher
    assert teacher
    room = student.longest_prompt - _longest_prompt(student.sets, None)
    longest = _longest_prompt(student.sets, teacher.context_field) + room
    needed = longest + config.trl.max_completion_length
    if teacher.server:
        if any(tasks.most_images for tasks in student.sets):
            raise UserError("`teacher.server` cannot be shown images. Remove it, so that `teacher.model` loads here.")
        here.attempt(_check_server, config, student, needed)
        return CheckedTeacher(f"{teacher.model or 'the model'} at {teacher.server}", longest)
    if teacher.model:
        with _blaming_the_teacher():
            model = replace(teacher_model(config, teacher.model), most_images=student.model.most_images)
            tokenizer = _check_model(config, model, student, needed)
        return CheckedTeacher(teacher.model, longest, model, len(tokenizer))
    _check_length(_positions(student.model), needed)
    own = CheckedTeacher("the policy as RL began", longest)
    if trains:
        return own
    model = replace(teacher_model(config, rl_starting_point(config)), most_images=student.model.most_images)
    return replace(own, model=model, vocabulary_size=len(student.renderer.tokenizer))


def teacher_model(config: Config, name: str | None) -> ModelSpec:
    """A whole model or an adapter, frozen. Without a name, it is the policy's base model."""
    own = resolve.model_spec(config)
    own = replace(own, lora=None, is_frozen=True, gradient_checkpointing=False, freeze_mm_modules=True)
    own = replace(own, sharding=replace(own.sharding, reshard_after_forward=True))
    if name is None:
        return own
    source = tokenizer_source = config.locate(name)
    if (adapter := Path(source, "adapter_config.json")).exists():
        own = replace(own, lora=stored_lora(source))
        base = json.loads(adapter.read_bytes())["base_model_name_or_path"] or own.source
        if not Path(source, "tokenizer_config.json").exists():
            tokenizer_source = config.locate(base)
        name, source = base, config.locate(base)
    revision = own.revision if source == own.source else None
    # As its own files have it, without what the config changes of the policy's.
    tokenizer = replace(own.tokenizer, name=tokenizer_source, key="teacher.model", revision=revision, tokens=[])
    tokenizer = replace(tokenizer, special_tokens={"additional_special_tokens": []})
    tokenizer = replace(tokenizer, chat_template=None, chat_template_jinja=None)
    # An adapter of the policy's own 4-bit base was probably trained on it.
    is_quantised = own.is_quantised and own.lora is not None and source == own.source
    return replace(own, name=name, source=source, revision=revision, tokenizer=tokenizer, is_quantised=is_quantised)


def teacher_size(config: Config) -> ModelSize | None:
    """Of a teacher that is loaded beside the policy. The run's own checks report one that cannot be."""
    if not config.has_rl or not config.teacher or not config.teacher.model or config.teacher.server:
        return None
    try:
        return measure_teacher(teacher_model(config, config.teacher.model))
    except UserError:
        return None


def measure_teacher(model: ModelSpec) -> ModelSize:
    return measure_model(replace(model, lora=None), load_model_config(model))


def served_teacher(config: Config, tokenizer: PreTrainedTokenizerBase, loop: EventLoop) -> ServedTeacher:
    assert config.teacher and config.teacher.server
    client = VllmClient(registry.server_at(config.teacher.server), config.trl.vllm_server_timeout, loop)
    names = [config.teacher.model] if config.teacher.model else []
    if names and (folder := config.find(names[0])):  # `rlcli vllm-serve` calls a local model by its full path.
        names.append(str(folder.resolve()))
    return ServedTeacher(client, names, tokenizer)


@contextmanager
def _blaming_the_teacher() -> Iterator[None]:
    """The loaders name the keys of the policy."""
    try:
        yield
    except UserError as error:
        renamed = (re.sub("^`(base_model|lora_model_dir)`", "`teacher.model`", str(cause)) for cause in error.args)
        raise UserError(*renamed) from None


def _longest_prompt(sets: Sequence[TaskSet], column: str | None) -> int:
    longest = max(int(tasks.lengths.max()) for tasks in sets)
    for tasks in sets if column else []:
        assert column
        if column not in tasks.columns:
            raise UserError(
                f"`teacher.context_field`: `{tasks.tables[0][0].path}` has no column `{column}`, only "
                f"{tasks.columns!s:.300}.{did_you_mean(column, map(str, tasks.columns))}"
            )
        blank = []
        for task in map(tasks.__getitem__, range(len(tasks))):
            longest = max(longest, len(tasks.renderer.render(with_context(task, column)).ids))
            if not cell_text(task.columns[column]):
                blank.append(task.origin)
        if blank:
            log.warning(
                f"`teacher.context_field`: `{column}` is empty in {len(blank):,} of {len(tasks):,} rows, where the "
                f"teacher reads the prompt alone. The first is {blank[0]}."
            )
    return longest


def _positions(model: ModelSpec) -> int | None:
    return getattr(load_model_config(model).get_text_config(), "max_position_embeddings", None)


def _check_length(limit: int | None, needed: int) -> None:
    if limit and limit < needed:
        raise UserError(
            f"`teacher` reads at most {limit:,} tokens, but its longest prompt with a completion has {needed:,}. "
            "Lower `sequence_len` or `trl.max_completion_length`, or shorten its context."
        )


def _check_model(config: Config, model: ModelSpec, student: Student, needed: int) -> PreTrainedTokenizerBase:
    model_config, tokenizer = load_model_config(model), load_tokenizer(model.tokenizer)
    measure_model(as_stored(model, model_config), model_config)
    ours, theirs = student.renderer.tokenizer, {number: token for token, number in tokenizer.get_vocab().items()}
    for token, number in sorted(ours.get_vocab().items(), key=lambda pair: pair[1]):
        is_added_padding = number not in theirs and token == ours.pad_token and number not in student.decoder.end_ids
        if theirs.get(number) != token and not is_added_padding:
            other = f"`{theirs[number]}`" if number in theirs else "nothing"
            raise UserError(
                f"`teacher.model` has another tokenizer: id {number} is `{token}` to the policy, and {other} to "
                f"`{config.teacher and config.teacher.model}`. {SAME_FAMILY}"
            )
    _check_ends(config, student, end_ids_by_source(model, model_config, tokenizer))
    _check_length(_positions(model), needed)
    with_images = (tasks[index] for tasks in student.sets if tasks.most_images for index in range(len(tasks)))
    if task := next((task for task in with_images if task.images), None):
        processor = processor_for(model, model_config, tokenizer)
        text, own = student.renderer.text(task.prompt, task.template_inputs), student.renderer.processor
        assert own
        if not processor or _ids(processor, text, task) != _ids(own, text, task):
            raise UserError(f"`teacher.model` does not turn images into the tokens that the policy does. {SAME_FAMILY}")
    return tokenizer


def _ids(processor: Processor, text: str, task: Task) -> object:
    return processor.inputs(text, task.images)["input_ids"].tolist()


def _check_ends(config: Config, student: Student, theirs: list[list[int]]) -> None:
    """A teacher punishes an end that it would not write, and completions then grow until they are cut off."""
    tokenizer = student.renderer.tokenizer
    # Some instruct models keep their base model's end in config.json, so the generation config overrules that.
    for ids in theirs[:1] + theirs[1:][-1:]:
        if student.decoder.end_ids.isdisjoint(ids):
            raise UserError(_other_end(f"`{tokenizer.decode(ids[0])}`", student))
    if theirs and set(student.own_end_ids).isdisjoint(theirs[0]) and not config.warm_start:
        log.warning(
            f"The teacher ends a turn with `{tokenizer.decode(theirs[0][0])}`, which the policy has not learned to "
            "write, so completions may grow. A `warm_start` teaches it that."
        )


def _other_end(teachers: str, student: Student) -> str:
    ours = " or ".join(f"`{student.renderer.tokenizer.decode(token)}`" for token in sorted(student.decoder.end_ids))
    return (
        f"`teacher` ends a turn with {teachers}, but the policy's completions end at {ours or 'no token'}, so they "
        "would grow until they are cut off. Give the policy the teacher's `chat_template` and "
        "`special_tokens.eos_token`, or use two base models or two instruct models."
    )


def _check_server(config: Config, student: Student, needed: int) -> None:
    assert config.teacher and config.teacher.server
    record, tokenizer = registry.server_at(config.teacher.server), student.renderer.tokenizer
    if config.trl.use_vllm is not False:
        for sampler in registry.find_servers(resolve.server_spec(config, student.model)):
            is_same_host = sampler.host == record.host or all(map(network.can_bind, (sampler.host, record.host)))
            if is_same_host and sampler.port == record.port:
                raise UserError("`teacher.server` is the server that gets the policy's weights. Start another one.")
    with closing(EventLoop()) as loop:
        teacher = served_teacher(config, tokenizer, loop)
        _check_length(teacher.context_length - 1, needed)  # To score a text, it must generate a token after it.
        try:
            if teacher.has_other_weights():
                raise UserError(
                    "`teacher.server` holds weights that a run has sent it, and not its model's. Restart it."
                )
            if (number := teacher.first_other_token()) is not None:
                raise UserError(
                    f"`teacher.server` has another tokenizer: id {number} is `{tokenizer.decode(number)}` to the "
                    f"policy, but not to `{teacher.name}`. {SAME_FAMILY}"
                )
            if not teacher.ends_at_any(student.decoder.end_ids):
                raise UserError(_other_end("another token", student))
        except (ServerDown, RequestRefused) as error:
            raise UserError(f"`teacher.server`: {error}. See its log.") from None
