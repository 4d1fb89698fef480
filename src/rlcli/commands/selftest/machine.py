"""What this machine has: for choosing the checks, and for a bug report."""

import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata

import psutil
import torch

from rlcli.planning.gpus import Gpu
from rlcli.planning.plan import gigabytes
from rlcli.sampling.vllm.installation import importable_version, installed_version
from rlcli.sampling.vllm.transfer import SHARED_MEMORY

PACKAGES = ("rlcli", "torch", "transformers", "trl", "peft", "triton", "flash-attn", "bitsandbytes")


@dataclass(frozen=True)
class Machine:
    gpus: list[Gpu]
    vllm: str | None  # The `vllm` command.

    @property
    def imports_the_servers_vllm(self) -> bool:
        version = importable_version()
        return bool(self.vllm and version and version == installed_version(self.vllm))

    def describe(self) -> dict[str, str]:
        """With no name of a host or a user, so that it can be posted as it is."""
        memory = f"{gigabytes(psutil.virtual_memory().total)} GB of RAM"
        if SHARED_MEMORY.is_dir():
            memory += f", {gigabytes(shutil.disk_usage(SHARED_MEMORY).free)} GB free in {SHARED_MEMORY}"
        packages = [f"{one.name} {one.version}" for name in PACKAGES for one in _installed(name)]
        return {
            "system": f"{platform.platform()}, Python {platform.python_version()}",
            "host": f"{os.cpu_count()} cores ({torch.backends.cpu.get_cpu_capability()}), {memory}",
            "gpus": ", ".join(f"{gpu.card} ({gigabytes(gpu.total_bytes)} GB)" for gpu in self.gpus) or "none",
            "cuda": f"{torch.version.cuda}, driver {_driver()}" if torch.version.cuda else "torch is built without it",
            "packages": ", ".join(packages),
            "vllm": (installed_version(self.vllm) or "unknown version") if self.vllm else "not found",
        }


def _installed(name: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=name))[:1]


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "not found"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return answer.stdout.partition("\n")[0]
