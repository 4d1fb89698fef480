"""The checks, and how one is run: in a process of its own, as a fault on a GPU may crash or hang it."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from rlcli.commands.selftest.machine import Machine
from rlcli.system.secrets import hide_in_text
from rlcli.system.watchdog import WatchedProcess, helper_environment

VERDICT_FILE = "verdict.json"
TIMEOUT_SECONDS = 900  # vLLM's first start compiles kernels.
LOG_TAIL_LINES = 25
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

NEEDS: dict[str, Callable[[Machine], object]] = {
    "a GPU": lambda machine: machine.gpus,
    "two GPUs": lambda machine: len(machine.gpus) >= 2,
    "a GPU with bfloat16, or a CPU": lambda machine: all(gpu.has_bfloat16 for gpu in machine.gpus),
    "bitsandbytes": lambda machine: find_spec("bitsandbytes"),
    "vLLM (see --vllm)": lambda machine: machine.vllm,
    "vLLM in rlcli's own environment": lambda machine: machine.imports_the_servers_vllm,
}


@dataclass(frozen=True)
class Check:
    function: str  # It takes a Project, and returns what it found or raises.
    needs: tuple[str, ...] = ()


CHECKS = {
    "attention": Check("rlcli.commands.selftest.numerics:check_attention"),
    "bfloat16": Check("rlcli.commands.selftest.numerics:check_bfloat16", ("a GPU with bfloat16, or a CPU",)),
    "training": Check("rlcli.commands.selftest.runs:check_training"),
    "qlora": Check("rlcli.commands.selftest.runs:check_qlora", ("bitsandbytes",)),
    "memory": Check("rlcli.commands.selftest.memory:check_memory", ("a GPU",)),
    "fsdp": Check("rlcli.commands.selftest.runs:check_fsdp", ("two GPUs",)),
    "vllm-adapter": Check("rlcli.commands.selftest.runs:check_vllm_adapter", ("vLLM (see --vllm)",)),
    "vllm-sleep": Check("rlcli.commands.selftest.memory:check_vllm_sleep", ("a GPU", "vLLM (see --vllm)")),
    "vllm-nccl": Check("rlcli.commands.selftest.runs:check_vllm_nccl", ("two GPUs", "vLLM in rlcli's own environment")),
}


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float = 0.0


def run_check(name: str, machine: Machine) -> Result:
    check = CHECKS[name]
    if lacking := [need for need in check.needs if not NEEDS[need](machine)]:
        return Result(name, "skipped", f"needs {' and '.join(lacking)}")
    started = time.monotonic()
    with TemporaryDirectory(prefix="rlcli-selftest-") as folder:
        has_passed, detail = _in_own_process(check, machine, Path(folder))
    return Result(
        name, "passed" if has_passed else "failed", hide_in_text(detail), round(time.monotonic() - started, 1)
    )


def _in_own_process(check: Check, machine: Machine, folder: Path) -> tuple[bool, str]:
    command = [
        sys.executable,
        "-uP",
        "-m",
        "rlcli.commands.selftest.worker",
        check.function,
        str(folder),
        machine.vllm or "",
    ]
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
