"""Which device a run uses, and in what precision."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import psutil
import torch

from rlcli.config.specs import ModelSpec
from rlcli.system.errors import RunError

log = logging.getLogger(__name__)

# Where cgroups v2 and v1 keep a group's memory limit.
MEMORY_LIMIT_FILES = ("sys/fs/cgroup/{}/memory.max", "sys/fs/cgroup/memory/{}/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype  # Of the computation. Trained weights are always float32.

    def autocast(self, keeps_casts: bool = False) -> torch.autocast:
        """`keeps_casts` holds a bfloat16 copy of the trained weights until the region ends, for many passes in it."""
        keeps_casts = keeps_casts or torch.is_autocast_enabled(self.device.type)  # The enclosing region decides.
        is_mixed = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_mixed, cache_enabled=keeps_casts)

    @property
    def memory_bytes(self) -> int:
        if self.device.type == "cpu":
            return host_memory_bytes()
        return int(torch.get_device_module(self.device).get_device_properties(self.device).total_memory)

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"


def host_memory_bytes(root: Path = Path("/")) -> int:
    """A container or a Slurm job may have less than the machine. Its limit is on its control group or one above."""
    limits = [int(psutil.virtual_memory().total)]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder, pattern in product((group, *group.parents), MEMORY_LIMIT_FILES):
                with suppress(OSError, ValueError):  # Without a limit, the file is absent or says "max".
                    limits.append(int((root / pattern.format(folder)).read_text()))
    return min(limits)


def select_hardware(spec: ModelSpec) -> Hardware:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        device = torch.device(device.type, torch.accelerator.current_device_index())
    is_ampere_or_later = device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    has_bf16 = is_ampere_or_later or device.type != "cuda"
    # Few CPUs are faster in bfloat16, so there it takes an explicit `true`.
    wants_bf16 = spec.bf16 is True or (spec.bf16 and device.type != "cpu")
    dtype = torch.bfloat16 if wants_bf16 and has_bf16 else torch.float32
    if device.type == "cuda":
        # cuDNN builds a plan for every new shape, which takes longer than the attention. Rollouts rarely share one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if is_ampere_or_later:
        torch.set_float32_matmul_precision("high" if spec.tf32 else "highest")

    fallbacks = []
    if spec.bf16 is True and not has_bf16:
        fallbacks.append("float32 in place of `bf16`")
    if spec.tf32 is True and not is_ampere_or_later:
        fallbacks.append("full precision in place of `tf32`")
    if spec.flash_attention and not (is_ampere_or_later and dtype == torch.bfloat16):
        fallbacks.append("PyTorch's attention in place of `flash_attention`")
    if fallbacks:
        log.info(f"On this {device.type.upper()}, using {' and '.join(fallbacks)}.")
    return Hardware(device, dtype)


@contextmanager
def naming_lack_of_memory(phase: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise RunError(f"Out of memory while {phase}. {advice}.") from None
