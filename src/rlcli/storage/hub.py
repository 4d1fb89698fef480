"""Push the finished model to the Hugging Face Hub."""

import logging

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import HFValidationError, validate_repo_id

from rlcli.config.specs import OutputSpec
from rlcli.system.errors import RunError, UserError, first_line

log = logging.getLogger(__name__)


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


def push(output: OutputSpec, files: list[str]) -> None:
    """Only the model's files go: logs hold the user's data."""
    if output.hub_model_id is None:
        return
    try:
        api = HfApi()
        repository = api.create_repo(output.hub_model_id, private=output.hub_private_repo, exist_ok=True).repo_id
        api.upload_folder(repo_id=repository, folder_path=output.folder, allow_patterns=files)
    except Exception as error:  # The Hub's client raises its own errors and those of its HTTP library.
        raise RunError(
            f"Training finished and the result is in {output.folder}, but the push to `{output.hub_model_id}` failed: "
            f"{first_line(error)}. Run the same command with --resume to try again from the last checkpoint."
        ) from None
    log.info(f"Pushed the result to `{repository}` on the Hub.")
