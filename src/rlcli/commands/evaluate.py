"""Score a model, an adapter or a checkpoint on a config's evaluation set."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import file_exists

from rlcli.commands.build import Job, start_episodes
from rlcli.commands.choices import as_used, with_adapters_own_settings, with_sampler_chosen
from rlcli.commands.devices import plan_here
from rlcli.commands.machine import check_machine
from rlcli.commands.prepare import load_inputs
from rlcli.config.layout import Layout
from rlcli.config.schema import Config
from rlcli.models.hardware import select_hardware
from rlcli.parallel.world import World
from rlcli.rollout.evaluation import Evaluator
from rlcli.storage.checkpoints import STATE_FILE, open_checkpoint
from rlcli.system.errors import Problems, UserError, first_line
from rlcli.types import Batch

ADAPTER_FILE = "adapter_config.json"
# With these, the parts that only training needs take no memory and make no demands.
NOT_TRAINING: dict[str, object] = {"optimizer": "sgd", "hub_model_id": None, "max_steps": 1, "lr_scheduler": "constant"}
NOT_TRAINING |= {"lr_scheduler_kwargs": {}, "lora_model_dir": None}


def evaluate(config: Config, model: str | None) -> Batch:
    """With no `model`, the config's base model. The same prompts get the same random numbers with every model."""
    config, checkpoint = _config_for(with_sampler_chosen(config), model)
    with ExitStack() as stack:
        scratch, problems = (
            Path(stack.enter_context(TemporaryDirectory(prefix="rlcli-"))),
            Problems(config._origin.locate),
        )
        check_machine(config, problems)
        inputs = load_inputs(config, Layout(), scratch, problems)
        problems.raise_any()
        assert inputs and inputs.evaluation
        world, is_frozen = World(), checkpoint is None
        devices = plan_here(config, inputs, world, trains=False, is_frozen=is_frozen)
        config = as_used(config, inputs, devices)
        job = Job(config, inputs.plan, devices, inputs.text, len(inputs.tokenizer), is_frozen)
        engine, episodes = start_episodes(job, inputs, select_hardware(config), world, scratch, stack)
        episodes.sampler.sync(version=0)
        if checkpoint:
            engine.tensors.load(checkpoint, with_optimizer=False)
            episodes.sampler.sync(version=1)
        return Evaluator(inputs.evaluation, episodes, config).run(steps_done=0)


def _config_for(config: Config, model: str | None) -> tuple[Config, Path | None]:
    """The config that loads the model, and the checkpoint whose weights then replace its own."""
    trl = config.trl.model_copy(update={"beta": 0.0, "vllm_enable_sleep_mode": False})
    plain = NOT_TRAINING | {"trl": trl, "objective": type(config.objective)(), "adapter": None}
    folder = config.find(model) if model else None
    if model is None:
        return config.model_copy(update=plain), None
    if (folder / ADAPTER_FILE).exists() if folder else _is_adapter_on_the_hub(model):
        adapter = {"adapter": config.adapter or "lora", "lora_model_dir": str(folder or model)}
        return with_adapters_own_settings(config.model_copy(update=plain | adapter)), None
    if folder and (folder / STATE_FILE).exists():
        return config.model_copy(update=plain), open_checkpoint(folder).path
    if folder and not (folder / "config.json").exists():
        raise UserError(f"--model: {folder} holds no model, adapter or checkpoint. Give one, or train first.")
    other = {"base_model": str(folder or model), "revision_of_model": None, "tokenizer_config": None}
    return config.model_copy(update=plain | other), None


def _is_adapter_on_the_hub(name: str) -> bool:
    try:
        return file_exists(name, ADAPTER_FILE)
    except Exception as error:  # The Hub's client raises its own errors and those of its HTTP library.
        raise UserError(f"--model: there is no folder `{name}`, and the Hub says: {first_line(error)}.") from None
