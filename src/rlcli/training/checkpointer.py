"""Save a run's state, and bring it back."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rlcli.config.schema import Config
from rlcli.storage import checkpoints
from rlcli.storage.checkpoints import Checkpoint, Progress
from rlcli.storage.export import Exporter
from rlcli.system import interrupts
from rlcli.system.errors import RunError, first_line
from rlcli.training.resuming import keeps_optimizer, stored_settings
from rlcli.training.tensor_store import TensorStore


class Checkpointer:
    def __init__(
        self, folder: Path, tensors: TensorStore, exporter: Exporter, config: Config, fingerprint: str
    ) -> None:
        self._folder = folder
        self._tensors = tensors
        self._exporter = exporter
        self._config = config
        self._data_fingerprint = fingerprint

    def save(self, step: int, loader: dict[str, Any], beta: float) -> Path:
        config, path = self._config, self._folder / f"checkpoint-{step}"
        if path.exists():
            return path
        draft = path.with_name(f".{path.name}.partial")
        progress = Progress(
            step, loader["position"], self._data_fingerprint, not config.save_only_model, stored_settings(config)
        )
        with interrupts.deferred():
            try:
                draft.mkdir()
                if failure := self._tensors.save(draft, progress.has_optimizer):
                    raise OSError(failure)
                if config.adapter:  # So that peft and `lora_model_dir` can load the checkpoint too.
                    self._exporter.save_adapter(draft)
                (draft / checkpoints.LOOP_FILE).write_text(json.dumps({"loader": loader, "beta": beta}, default=str))
                checkpoints.publish(draft, progress)
            except (OSError, SafetensorError) as error:
                free = shutil.disk_usage(self._folder).free
                shutil.rmtree(draft, ignore_errors=True)
                raise RunError(
                    f"Cannot write {path}: {first_line(error)}. The disk had {free / 1e6:,.0f} MB left. Earlier "
                    "checkpoints are untouched: free some space, then run the same command with --resume."
                ) from None
            checkpoints.prune(self._folder, config.save_total_limit)
        return path

    def load(self, checkpoint: Checkpoint) -> tuple[dict[str, Any], float]:
        """Restore the tensors, and return the loader's state and the KL term's weight."""
        self._tensors.load(checkpoint.path, keeps_optimizer(checkpoint, self._config))
        loop: dict[str, Any] = {"loader": {"position": checkpoint.progress.data_position, "jobs": []}, "beta": None}
        if (file := checkpoint.path / checkpoints.LOOP_FILE).exists():
            loop = json.loads(file.read_text())
        is_steered = self._config.objective.adaptive_kl and loop["beta"]
        return loop["loader"], loop["beta"] if is_steered else self._config.trl.beta
