"""What the planner decides."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from rlcli.planning.gpus import Gpu
from rlcli.sampling.vllm.command import ServerPlan


class DoesNotFit(Exception):
    """The message gives the arithmetic."""


class Rows(NamedTuple):
    """How the update cuts a step into forward passes."""

    pack_length: int
    gradient_checkpointing: bool


@dataclass(frozen=True)
class Use:
    trainer_bytes: int
    vllm_bytes: int


@dataclass(frozen=True)
class GpuPlan:
    gpu: Gpu
    sampling: Use  # The weight sync is part of this phase.
    update: Use


@dataclass(frozen=True)
class DevicePlan:
    rows: Rows
    trainer_memory: dict[str, int]  # Bytes in one process at the peak of an update, by use.
    uses_vllm: bool
    server: ServerPlan | None = None  # If the run starts one.
    route: str | None = None  # How weights reach that server.
    vllm_sleeps: bool = False
    wave_bytes: int | None = None  # What the built-in sampler may use on a GPU.
    gpus: list[GpuPlan] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def shares_gpus_with_vllm(self) -> bool:
        return any(one.sampling.trainer_bytes and one.sampling.vllm_bytes for one in self.gpus)

    @property
    def placement(self) -> str:
        """As in `trainer on GPU 0; vLLM on GPU 1`."""
        if not self.gpus:
            return "trainer and vLLM on the CPU"
        trainer = [one.gpu.name for one in self.gpus if one.update.trainer_bytes]
        server = [one.gpu.name for one in self.gpus if one.sampling.vllm_bytes]
        places = [
            f"{who} on GPU {', '.join(names)}" for who, names in (("trainer", trainer), ("vLLM", server)) if names
        ]
        return "; ".join(places) + (" (shared)" if self.shares_gpus_with_vllm else "")

    def as_facts(self) -> dict[str, Any]:
        """The part of `validate --json` that the planner decides. docs/validate.md describes the keys."""
        gpus = [
            {"name": one.gpu.name, "card": one.gpu.card, "total_bytes": one.gpu.total_bytes}
            | {"sampling": asdict(one.sampling), "update": asdict(one.update)}
            for one in self.gpus
        ]
        server = asdict(self.server) if self.server else None
        return self.rows._asdict() | {"vllm": server, "weight_sync": self.route, "gpus": gpus}


NO_PLAN: dict[str, Any] = dict.fromkeys([*Rows._fields, "vllm", "weight_sync"]) | {"gpus": []}


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f}"


def as_sum(parts: dict[str, int]) -> str:
    """As in `12.5 GB (weights 10.0 + cache 2.5)`."""
    terms = " + ".join(f"{name} {gigabytes(size)}" for name, size in parts.items() if size >= 5e7)
    return f"{gigabytes(sum(parts.values()))} GB ({terms})"
