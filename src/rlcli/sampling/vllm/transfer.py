"""Get weights to the server through files, in shared memory if it can be: an adapter, or all of them."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from safetensors.torch import save_file
from torch import Tensor

from rlcli.sampling.vllm.client import RequestRefused, VllmClient
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.standalone.rlcli_gate import SIGHT_ROUTE
from rlcli.system.scratch import SHARED_MEMORY, scratch_folder

ADAPTER_PREFIX = "rlcli-"
SPARE_ROOM = 1.2
SLOWEST_BYTES_PER_SECOND = 50e6  # A transfer gets this much time, beyond the usual timeout.

Weights = Callable[[], Generator[tuple[str, Tensor], None, None]]


class AdapterTransfer:
    """Each version gets a new name, which keeps vLLM from serving it from an older one's cache."""

    def __init__(self, client: VllmClient, folder: Path, versions_in_use: int) -> None:
        self._client = client
        self._folder = folder
        self._versions_in_use = versions_in_use
        self._loaded: list[str] = []

    def send(self, matrices: Mapping[str, Tensor], version: int) -> str:
        self._loaded.append(name := self._load(matrices, str(version)))
        self._keep_newest(self._versions_in_use)
        return name

    @contextmanager
    def on_trial(self, matrices: Mapping[str, Tensor]) -> Iterator[str]:
        """An adapter that no rollout uses."""
        name = self._load(matrices, "trial")
        yield name
        self._unload(name)

    def close(self) -> None:
        self._keep_newest(0)

    def _load(self, matrices: Mapping[str, Tensor], label: str) -> str:
        name = f"{ADAPTER_PREFIX}{label}-{uuid4().hex[:8]}"
        _save_adapter(matrices, self._folder / name)
        self._client.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder / name)})
        return name

    def _unload(self, name: str) -> None:
        unload_adapter(self._client, name)
        shutil.rmtree(self._folder / name)

    def _keep_newest(self, count: int) -> None:
        while len(self._loaded) > count:
            self._unload(self._loaded.pop(0))


def _save_adapter(matrices: Mapping[str, Tensor], folder: Path) -> None:
    """In peft's format, with a scale of 1."""
    folder.mkdir(parents=True)
    tensors = {f"base_model.model.{name}": matrix.cpu().contiguous() for name, matrix in matrices.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    rank = max(len(matrix) for name, matrix in matrices.items() if name.endswith(".lora_A.weight"))
    targets = sorted({name.split(".")[-3] for name in matrices})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def unload_adapter(client: VllmClient, name: str) -> None:
    client.post("/v1/unload_lora_adapter", {"lora_name": name})


class FileTransfer:
    def __init__(self, client: VllmClient, size: int) -> None:
        self._client = client
        self._extra_seconds = size / SLOWEST_BYTES_PER_SECOND

    def load(self, folder: Path) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._client.post("/collective_rpc", reload, self._extra_seconds)

    def close(self) -> None:
        pass


@contextmanager
def scratch_for(connection: Connection, size: int) -> Iterator[tuple[Path, str]]:
    """The fastest folder that has room for so many bytes and that the server sees, with its name for the user."""
    for parent, place in ((SHARED_MEMORY, "shared memory"), (Path(tempfile.gettempdir()), "the temporary folder")):
        if os.access(parent, os.W_OK) and shutil.disk_usage(parent).free > SPARE_ROOM * size:
            with _removed_however_we_end(parent) as folder:
                if _is_seen(connection, folder):
                    yield folder, place
                    return
    yield connection.use.shared_folder, "files in `output_dir`"


def _is_seen(connection: Connection, folder: Path) -> bool:
    with suppress(RequestRefused):  # A server without rlcli's routes.
        return bool(connection.client.get(SIGHT_ROUTE, path=str(folder)))
    return False


@contextmanager
def _removed_however_we_end(parent: Path) -> Iterator[Path]:
    """Files in shared memory would outlast a killed run. A shell removes them when its pipe from us closes."""
    with scratch_folder(parent, prefix="rlcli-weights-") as folder:
        command = ["sh", "-c", 'read -r line; rm -rf -- "$0"', str(folder)]
        cleaner = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        try:
            yield folder
        finally:
            cleaner.kill()
            cleaner.communicate()
