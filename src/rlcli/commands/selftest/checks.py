"""The checks, what each needs of the machine, and how one is run: in its own process, as a GPU fault may hang it."""

import json
import os
import platform
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import psutil
import torch

from rlcli.planning.plan import Gpu, gigabytes
from rlcli.sampling.vllm.command import importable_version, installed_version
from rlcli.system.scratch import SHARED_MEMORY
from rlcli.system.secrets import hide_in_text
from rlcli.system.watchdog import WatchedProcess, helper_environment

PACKAGES = (
    "rlcli",
    "torch",
    "transformers",
    "trl",
    "peft",
    "triton",
    "bitsandbytes",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
)

VERDICT_FILE = "verdict.json"
TIMEOUT_SECONDS = 900  # vLLM's first start compiles kernels.
LOG_TAIL_LINES = 25
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Machine:
    gpus: list[Gpu]
    vllm: str | None  # The `vllm` command.

    def provides(self) -> dict[str, bool]:
        """Whether it has each of the things that a check may need."""
        version = importable_version()
        return {
            "a GPU": len(self.gpus) >= 1,
            "two GPUs": len(self.gpus) >= 2,
            "a GPU with bfloat16, or a CPU": all(gpu.has_bfloat16 for gpu in self.gpus),
            "bitsandbytes": find_spec("bitsandbytes") is not None,
            "vLLM (see --vllm)": bool(self.vllm),
            "vLLM in rlcli's own environment": bool(self.vllm and version and version == installed_version(self.vllm)),
        }

    def describe(self) -> dict[str, str]:
        """With no name of a host or a user, so that it can be posted as it is."""
        memory = f"{gigabytes(psutil.virtual_memory().total)} GB of RAM"
        if SHARED_MEMORY.is_dir():
            memory += f", {gigabytes(shutil.disk_usage(SHARED_MEMORY).free)} GB free in {SHARED_MEMORY}"
        packages = []
        for name in PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                package = metadata.distribution(name)
                packages.append(f"{package.name} {package.version}")
        return {
            "system": f"{platform.platform()}, Python {platform.python_version()}",
            "host": f"{os.cpu_count()} cores ({torch.backends.cpu.get_cpu_capability()}), {memory}",
            "gpus": ", ".join(f"{gpu.card} ({gigabytes(gpu.total_bytes)} GB)" for gpu in self.gpus) or "none",
            "cuda": f"{torch.version.cuda}, driver {_driver()}" if torch.version.cuda else "torch is built without it",
            "packages": ", ".join(packages),
            "vllm": (installed_version(self.vllm) or "unknown version") if self.vllm else "not found",
        }


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "not found"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return answer.stdout.partition("\n")[0]


@dataclass(frozen=True)
class Check:
    function: str  # It takes a Project, and returns what it found or raises.
    needs: tuple[str, ...] = ()


CHECKS = {
    "attention": Check("rlcli.commands.selftest.numerics:check_attention"),
    "bfloat16": Check("rlcli.commands.selftest.numerics:check_bfloat16", ("a GPU with bfloat16, or a CPU",)),
    "training": Check("rlcli.commands.selftest.runs:check_training"),
    "qlora": Check("rlcli.commands.selftest.runs:check_qlora", ("bitsandbytes",)),
    "cuda-graphs": Check("rlcli.commands.selftest.sampling:check_graphs", ("a GPU",)),
    "memory": Check("rlcli.commands.selftest.runs:check_memory", ("a GPU",)),
    "fsdp": Check("rlcli.commands.selftest.runs:check_fsdp", ("two GPUs",)),
    "vllm-adapter": Check("rlcli.commands.selftest.runs:check_vllm_adapter", ("vLLM (see --vllm)",)),
    "vllm-sleep": Check("rlcli.commands.selftest.runs:check_vllm_sleep", ("a GPU", "vLLM (see --vllm)")),
    "vllm-nccl": Check("rlcli.commands.selftest.runs:check_vllm_nccl", ("two GPUs", "vLLM in rlcli's own environment")),
}


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float = 0.0


def run_check(name: str, machine: Machine) -> Result:
    check, provided = CHECKS[name], machine.provides()
    if lacking := [need for need in check.needs if not provided[need]]:
        return Result(name, "skipped", f"needs {' and '.join(lacking)}")
    started = time.monotonic()
    with TemporaryDirectory(prefix="rlcli-selftest-") as folder:
        has_passed, detail = _in_own_process(check, machine, Path(folder))
    seconds = round(time.monotonic() - started, 1)
    return Result(name, "passed" if has_passed else "failed", hide_in_text(detail), seconds)


def _in_own_process(check: Check, machine: Machine, folder: Path) -> tuple[bool, str]:
    worker = [sys.executable, "-uP", "-m", "rlcli.commands.selftest.worker"]
    command = [*worker, check.function, str(folder), machine.vllm or ""]
    log, verdict = folder / "log", folder / VERDICT_FILE
    with log.open("wb") as output:
        process = WatchedProcess(command, helper_environment() | OFFLINE, output)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        while (status := process.exit_code) is None and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        process.stop()
    if status == 0 and verdict.exists():
        has_passed, detail = json.loads(verdict.read_text())
        return has_passed, detail
    ending = f"it had not finished after {TIMEOUT_SECONDS} s" if status is None else f"it ended with status {status}"
    tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
    return False, "\n".join([f"{ending}. Its last output:", *tail])
