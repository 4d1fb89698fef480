"""Get the vLLM servers for a run: visit those that are there, or start one and see that it ends with us."""

import logging
import os
import shutil
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from rlcli.commands.run import Run
from rlcli.config.resolve import server_spec
from rlcli.config.schema import Config
from rlcli.config.specs import ModelSpec
from rlcli.models.anatomy import is_multimodal, placeholder_ids
from rlcli.models.loading import load_base_model
from rlcli.models.probe import recurrent_layers
from rlcli.models.quantised import FOUR_BIT, stored_format
from rlcli.planning.plan import DevicePlan
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.command import ModelTraits, ServeCommand, check_version, installed_version, require_executable
from rlcli.sampling.vllm.connection import Connection, ServerUse
from rlcli.sampling.vllm.proof import PROBE_TEXT, PROBE_TOKENS
from rlcli.sampling.vllm.registry import ServerRecord, find_servers, new_server
from rlcli.sampling.vllm.server import OwnServer, Server
from rlcli.storage.base_files import save_processor
from rlcli.system import network
from rlcli.system.errors import RunError
from rlcli.system.event_loop import EventLoop
from rlcli.types import ModelInput

log = logging.getLogger(__name__)

LOG_FILE, TRANSFER_FOLDER = "vllm.log", ".vllm-weights"


def connect(run: Run, devices: DevicePlan, output: Path, loop: EventLoop, stack: ExitStack) -> list[Connection]:
    """A new server on GPUs of its own goes on starting while the trainer loads.

    On the trainer's GPUs it must be ready, and asleep if it sleeps, before the trainer allocates anything: vLLM
    counts all memory that is taken while it starts as its own.
    """
    config, tokenizer, spec = run.config, run.renderer.tokenizer, server_spec(run.config, run.model)
    context_length = run.longest_prompt + config.trl.max_completion_length
    folder = output.resolve() / TRANSFER_FOLDER
    shutil.rmtree(folder, ignore_errors=True)  # A killed run may have left it.
    # Through the open folder, since by then its path may lead to another run's.
    handle = os.open(output, os.O_RDONLY)
    stack.callback(os.close, handle)
    stack.callback(shutil.rmtree, TRANSFER_FOLDER, ignore_errors=True, dir_fd=handle)

    servers: list[Server] = []
    for record in find_servers(spec):
        servers.append(stack.enter_context(closing(Server(record, spec.timeout, loop))))
        if record not in registry.placed():
            log.info(f"Using the vLLM server at {servers[-1].client.url}, which keeps its own `vllm:` settings.")
    if not servers:
        if devices.server is None:
            raise RunError("The vLLM server that this run was planned beside has stopped. Start the run again.")
        record = replace(new_server(spec, is_shared=False), log=str(output / LOG_FILE), gpus=list(devices.server.gpus))
        stack.enter_context(registry.registered(record))
        command = ServeCommand(require_executable(spec), spec, run.model, record, devices.server, context_length)
        command = with_staged_model(command, run.model_config, tokenizer, folder)
        servers.append(stack.enter_context(closing(start_server(config, command, devices, loop))))

    connections = []
    for server in servers:
        sleeps = devices.vllm_sleeps or bool(run.trains and config.trl.vllm_enable_sleep_mode and not server.is_ours)
        use = ServerUse(
            model=spec.model_name,
            context_length=context_length,
            shared_folder=folder,
            probe=tokenizer.encode(PROBE_TEXT)[: min(PROBE_TOKENS, context_length - 1)],
            base_parameters=run.model_size.sent,
            has_own_gpus=_is_on_other_gpus(server.record, devices),
            shares_gpus=devices.shares_gpus_with_vllm or sleeps,
            base_differs=run.model.is_quantised or _needs_staging(run.model, run.model_config, tokenizer),
            sleeps=sleeps,
            corrects=bool(config.rollout.async_steps) or config.trl.uses_sampler_logprobs,
            versions_in_flight=spec.versions_in_flight,
            banned_ids=placeholder_ids(run.model_config),
            processor=run.renderer.processor,
            image_probe=_prompt_with_images(run),
        )
        connections.append(connection := Connection(server, use))
        if use.shares_gpus:
            with server.explaining_failures():
                connection.open()
                connection.sleep()
    return connections


def _prompt_with_images(run: Run) -> ModelInput | None:
    sets = (tasks for tasks in (run.training, run.evaluation) if tasks and tasks.most_images)
    tasks = (tasks[index] for tasks in sets for index in range(len(tasks)))
    return next((run.renderer.render(task) for task in tasks if task.images), None)


def start_server(config: Config, command: ServeCommand, devices: DevicePlan, loop: EventLoop) -> OwnServer:
    if version := installed_version(command.executable):
        check_version(version)
    if config.trl.vllm_enable_sleep_mode and not command.plan.is_shared:
        log.info("No effect unless vLLM shares a GPU with the trainer: trl.vllm_enable_sleep_mode.")
    if config.vllm.gpu_memory_utilization and not command.plan.gpus:
        log.info("No effect on a CPU, where VLLM_CPU_KVCACHE_SPACE sets the memory: vllm.gpu_memory_utilization.")
    assert command.record.log
    Path(command.record.log).write_bytes(b"")
    server = OwnServer(command, version, loop)
    log.info(f"Starting vLLM at {server.client.url} ({devices.placement}). Its log is {command.record.log}.")
    return server


def with_staged_model(
    command: ServeCommand, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, scratch: Path
) -> ServeCommand:
    """If the trained model has another shape or format than the original, vLLM loads a copy that has ours."""
    command = replace(command, traits=_traits(model_config))
    if not _needs_staging(command.model, model_config, tokenizer):
        return command
    model, folder = load_base_model(command.model, len(tokenizer)), scratch / "base"
    if stored_format(model_config) == FOUR_BIT:
        model.dequantize()
    if _unties_head(command.model, model.config):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone())
    model.save_pretrained(folder)
    save_processor(command.model, model, folder)
    tokenizer.save_pretrained(folder)
    return replace(command, staged_model=folder)


def _traits(model_config: PreTrainedConfig) -> ModelTraits:
    return ModelTraits(
        is_multimodal=is_multimodal(model_config),
        is_hybrid=bool(recurrent_layers(model_config)),
        scales_queries=bool(getattr(model_config.get_text_config(), "attn_temperature_tuning", False)),
        is_mistral=model_config.model_type in ("mistral3", "ministral3"),
    )


def _needs_staging(model: ModelSpec, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
    has_grown = len(tokenizer) > model_config.get_text_config().vocab_size
    return has_grown or _unties_head(model, model_config) or stored_format(model_config) is not None


def _unties_head(model: ModelSpec, model_config: PreTrainedConfig) -> bool:
    """An adapter on tied embeddings or their head changes one without the other."""
    if model.lora is None or not getattr(model_config, "tie_word_embeddings", False):
        return False
    names = f"{model.lora.target_modules} {model.lora.modules_to_save}"
    return any(part in names for part in ("embed", "wte", "lm_head"))


def _is_on_other_gpus(record: ServerRecord, devices: DevicePlan) -> bool:
    if not devices.gpus or devices.shares_gpus_with_vllm:
        return False
    if record.gpus is None:  # It is not rlcli's, so all that we know is whether it is on this machine.
        return not network.can_bind(record.host)
    return bool(record.gpus)
