"""Write the result in the form that `from_pretrained` loads, and push it to the Hugging Face Hub."""

import copy
import logging
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import HFValidationError, validate_repo_id
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from rlcli.config.specs import ModelSpec, OutputSpec
from rlcli.models.quantised import stored_format
from rlcli.models.weights import GatheredPolicy, save_shards
from rlcli.reporting.logs import writing_to
from rlcli.storage.base_files import save_processor, unloaded_weights
from rlcli.storage.ownership import install_model
from rlcli.system.errors import RunError, UserError, first_line

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exporter:
    output: OutputSpec
    model: ModelSpec
    policy: GatheredPolicy
    tokenizer: PreTrainedTokenizerBase
    end_ids: Collection[int]
    base_config: PreTrainedConfig

    @property
    def has_adapter(self) -> bool:
        return self.policy.policy.has_adapter

    def save(self) -> list[str]:
        """Write the adapter, or the whole model, and return the names of its files. None appears half written."""
        return self._save(self.output.folder, merged=not self.has_adapter)

    def save_merged(self, target: Path) -> None:
        self._save(target, merged=True)

    def push_to_hub(self, files: list[str]) -> None:
        """Only the model's files go: logs hold the user's data."""
        if (output := self.output).hub_model_id is None:
            return
        try:
            api = HfApi()
            repository = api.create_repo(output.hub_model_id, private=output.hub_private_repo, exist_ok=True).repo_id
            api.upload_folder(repo_id=repository, folder_path=output.folder, allow_patterns=files)
        except Exception as error:  # The Hub's client raises its own errors and those of its HTTP library.
            raise RunError(
                f"Training finished and the result is in {output.folder}, but the push to `{output.hub_model_id}` "
                f"failed: {first_line(error)}. Run the same command with --resume to try again from the last "
                "checkpoint."
            ) from None
        log.info(f"Pushed the result to `{repository}` on the Hub.")

    def _save(self, folder: Path, merged: bool) -> list[str]:
        draft = folder / ".model.partial"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            with writing_to(folder):
                draft.mkdir(parents=True)
                if merged:
                    self._save_model(draft)
                else:
                    self.save_adapter(draft)
                save_processor(self.model, self.policy.policy.causal_lm, draft)
                self.tokenizer.save_pretrained(draft)
                (draft / "README.md").unlink(missing_ok=True)  # peft writes an empty card.
                return install_model(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def save_adapter(self, folder: Path) -> None:
        # New embedding rows began at random, so the adapter is not whole without them.
        has_grown = len(self.tokenizer) > self.base_config.get_text_config().vocab_size
        self.policy.save_adapter(folder, with_embeddings=has_grown)

    def _save_model(self, folder: Path) -> None:
        model = self.policy.policy.causal_lm
        head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
        # An adapter on either of a tied pair has made them differ.
        is_tied = (
            isinstance(head, nn.Linear) and isinstance(embeddings, nn.Embedding) and head.weight is embeddings.weight
        )
        head_name = next(f"{name}.weight" for name, module in model.named_modules() if module is head)
        # In float32: bfloat16 would round away much of what reinforcement learning changes.
        without = head_name if is_tied else None
        with closing(self.policy.weights(torch.float32, without=without, on_host=True)) as weights:
            save_shards(self._with_unloaded(weights), folder)

        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        for section in filter(None, [config, *(getattr(config, name) for name in config.sub_configs)]):
            section.dtype = torch.float32
        for section in (config, config.get_text_config()):
            section.tie_word_embeddings = is_tied
        vars(config).pop("quantization_config", None)
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        settings = copy.deepcopy(model.generation_config)
        settings.eos_token_id = sorted(self.end_ids) or None  # Stop where training did.
        # `save_pretrained` refuses published settings such as a temperature without `do_sample`, which vLLM does use.
        settings.to_json_file(folder / "generation_config.json")

    def _with_unloaded(self, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        written = set()
        for name, tensor in weights:
            written.add(name)
            yield name, tensor
        if not stored_format(self.base_config):  # Its other weights would be of no use without its format.
            yield from unloaded_weights(self.model, self.policy.policy.causal_lm, written)


def check_hub_id(output: OutputSpec) -> None:
    try:
        if output.hub_model_id:
            validate_repo_id(output.hub_model_id)
    except HFValidationError:
        raise UserError(f"`hub_model_id`: `{output.hub_model_id}` is no Hub id. Write it as `owner/name`.") from None


def check_hub_token(output: OutputSpec) -> None:
    """So that a push does not wait for the end of the run to fail."""
    if output.hub_model_id and not get_token():
        raise UserError("`hub_model_id` needs a Hub token. Run `hf auth login` or set HF_TOKEN, or remove the key.")
