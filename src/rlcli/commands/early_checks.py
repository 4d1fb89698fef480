"""The checks that need neither the tokenizer nor the data: of the output folder, and of the model's config."""

from transformers import PreTrainedConfig

from rlcli.commands.choices import (
    with_adapters_own_settings,
    with_stored_step_size,
    with_stored_targets,
)
from rlcli.commands.warm_start import warm_start_config
from rlcli.config import resolve
from rlcli.config.notes import log_notes
from rlcli.config.origin import dotted
from rlcli.config.rules import broken_rules
from rlcli.config.schema import Config
from rlcli.config.specs import Layout, ModelSpec
from rlcli.models.loading import load_model_config
from rlcli.models.probe import recurrent_layers
from rlcli.models.quantised import as_stored
from rlcli.planning.workload import ModelSize, measure_model
from rlcli.storage.checkpoints import Checkpoint, find_checkpoint
from rlcli.storage.export import check_hub_id, check_hub_token
from rlcli.storage.run_folder import check_free, check_writable
from rlcli.system.errors import Problems, UserError
from rlcli.system.secrets import hidden_keys


def check_training(
    config: Config, layout: Layout, problems: Problems, here: Problems
) -> tuple[Config, Checkpoint | None]:
    """Check where the run writes, and take over the settings of a checkpoint or an adapter that it goes on from."""
    log_notes(config, layout.processes)
    output, checkpoint = resolve.output_spec(config), None
    with problems.collecting():
        check_writable(output)
        if checkpoint := find_checkpoint(output):
            config = with_stored_targets(with_stored_step_size(config, checkpoint), checkpoint)
        if checkpoint and checkpoint.is_warm_start and not config.warm_start:
            raise UserError(
                f"{checkpoint.path} is from a warm start, but this config has no `warm_start`. Put it back, or start "
                f"a new run from the model in {checkpoint.path.parent}."
            )
        if checkpoint and not checkpoint.is_warm_start and not config.has_rl:
            raise UserError(f"`max_steps` is 0, but {checkpoint.path} is from RL. Raise it, or start a new run.")
        here.attempt(check_free, output, checkpoint.path if checkpoint else None)
        if config.warm_start and (not checkpoint or checkpoint.is_warm_start):
            own = resolve.output_spec(warm_start_config(config))
            check_writable(own)
            if not here.found:
                here.attempt(check_free, own, checkpoint.path if checkpoint else None)
    problems.attempt(check_hub_id, output)
    here.attempt(check_hub_token, output)
    return problems.attempt(with_adapters_own_settings, config) or config, checkpoint


def check_model(
    config: Config, model: ModelSpec, layout: Layout, problems: Problems
) -> tuple[PreTrainedConfig | None, ModelSize | None]:
    # A Config that was made in Python has not been through the loader's checks.
    problems.add(*broken_rules(config))
    for path in hidden_keys(config.as_written()):
        problems.add(f"`{dotted(path)}` is a secret that was left out when this config was written. Put it back.")
    if (model_config := problems.attempt(load_model_config, model)) is None:
        return None, None
    problems.attempt(as_stored, model, model_config)
    problems.attempt(_check_context_size, model_config, layout.context)
    return model_config, problems.attempt(measure_model, model, model_config, config.trl.router_aux_loss_coef)


def _check_context_size(model_config: PreTrainedConfig, size: int) -> None:
    heads = getattr(model_config.get_text_config(), "num_attention_heads", None)
    if size > 1 and (recurrent_layers(model_config) or not heads):
        raise UserError("`context_parallel_size`: this model has layers that cannot split a row. Set it to 1.")
    if heads and size > heads:
        best = ", ".join(str(divisor) for divisor in range(1, heads + 1) if heads % divisor == 0)
        raise UserError(
            f"`context_parallel_size` is {size}, but the model has only {heads} attention heads to share out. "
            f"Any size up to {heads} works, and {best} waste nothing."
        )
