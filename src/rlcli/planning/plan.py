"""The GPUs to plan for, which are this machine's or those of `--gpus`, and what the planner decides about them."""

import os
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch

from rlcli.config.specs import Kept
from rlcli.sampling.vllm.command import ServerPlan
from rlcli.system.errors import UserError, did_you_mean

GIB = 2**30
GPUS_PER_NODE = 8
MOST_GPUS = 4096

# The memory that CUDA reports, in GiB, which is a little under the figure on the box.
CARDS = {
    **{"B200": 178.3, "H200": 139.7, "GH200": 94.5, "H100": 79.1, "H100NVL": 93.0, "H800": 79.1, "H20": 95.0},
    **{"A100": 79.1, "A10080GB": 79.1, "A10040GB": 39.3, "L40S": 44.3, "L40": 44.3, "A40": 44.3},
    **{"L4": 22.0, "A10": 22.0, "A10G": 22.0, "T4": 14.5, "V100": 15.7, "V10032GB": 31.7},
    **{"RTXPRO6000": 94.9, "RTX6000ADA": 47.3, "A6000": 47.4, "RTXA6000": 47.4},
    **{"RTX5090": 31.3, "RTX4090": 23.5, "RTX3090": 23.5},
}
WITHOUT_BFLOAT16 = ("T4", "V100", "V10032GB")


@dataclass(frozen=True)
class Gpu:
    name: str  # As in CUDA_VISIBLE_DEVICES.
    card: str
    total_bytes: int
    has_bfloat16: bool = True
    node: int = 0


def visible_gpus() -> list[Gpu]:
    count = torch.cuda.device_count()
    names = [str(index) for index in range(count)]
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        names = [name.strip() for name in named.split(",")][:count]
    cards = map(torch.cuda.get_device_properties, range(count))
    return [Gpu(name, card.name, card.total_memory, card.major >= 8) for name, card in zip(names, cards, strict=True)]


def parse_gpus(spec: str) -> list[Gpu]:
    """The GPUs of `8xH100` or `2x48GB`. Case, spaces and hyphens do not matter, and the count may be left out."""
    parts = re.fullmatch(r"(?:([0-9]{1,9})[X\u00d7])?(.*)", re.sub(r"[\s_-]", "", spec.upper()))
    assert parts
    count, card = int(parts[1] or 1), parts[2]
    if not 1 <= count <= MOST_GPUS:
        raise UserError(f"--gpus: `{spec}` has {count} GPUs. Give 1 to {MOST_GPUS}, as in `8xH100`.")
    if size := re.fullmatch(r"([1-9][0-9]{0,3}(?:\.[0-9]+)?)(GB|GIB)", card):
        total_bytes = float(size[1]) * (GIB if size[2] == "GIB" else 1e9)
    elif card in CARDS:
        total_bytes = CARDS[card] * GIB
    else:
        raise UserError(
            f"--gpus: `{spec}` names no card that rlcli knows.{did_you_mean(card, CARDS)} "
            f"Give its memory, as in `2x48GB`, or one of {', '.join(sorted(CARDS))}."
        )
    return copies_of(Gpu("0", card, int(total_bytes), card not in WITHOUT_BFLOAT16), count)


def copies_of(gpu: Gpu, count: int) -> list[Gpu]:
    return [replace(gpu, name=str(index), node=index // GPUS_PER_NODE) for index in range(count)]


class Rows(NamedTuple):
    """How the update cuts a step into forward passes."""

    pack_length: int
    gradient_checkpointing: bool


class Traffic(NamedTuple):
    """How often these pass between the training processes: for each `row`, for each `update`, or `never`."""

    gradients: str
    trained_weights: str
    frozen_weights: str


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
    warning: str | None = None
    kept: Kept = field(default_factory=Kept)
    traffic: Traffic | None = None  # With several training processes.

    @property
    def shares_gpus_with_vllm(self) -> bool:
        return any(plan.sampling.trainer_bytes and plan.sampling.vllm_bytes for plan in self.gpus)

    @property
    def placement(self) -> str:
        """As in `trainer on GPU 0; vLLM on GPU 1`."""
        if not self.gpus:
            return "trainer and vLLM on the CPU"
        places = []
        if trainer := [plan.gpu.name for plan in self.gpus if plan.update.trainer_bytes]:
            places.append(f"trainer on GPU {', '.join(trainer)}")
        if server := [plan.gpu.name for plan in self.gpus if plan.sampling.vllm_bytes]:
            places.append(f"vLLM on GPU {', '.join(server)}")
        return "; ".join(places) + (" (shared)" if self.shares_gpus_with_vllm else "")

    def as_facts(self) -> dict[str, Any]:
        """The part of `validate --json` that the planner decides. docs/validate.md describes the keys."""
        gpus = [
            {"name": plan.gpu.name, "card": plan.gpu.card, "total_bytes": plan.gpu.total_bytes}
            | {"sampling": asdict(plan.sampling), "update": asdict(plan.update)}
            for plan in self.gpus
        ]
        server = asdict(self.server) if self.server else None
        traffic = self.traffic._asdict() if self.traffic else None
        return self.rows._asdict() | {"traffic": traffic, "vllm": server, "weight_sync": self.route, "gpus": gpus}


NO_PLAN: dict[str, Any] = dict.fromkeys([*Rows._fields, "traffic", "vllm", "weight_sync"]) | {"gpus": []}


class DoesNotFit(Exception):
    """The message gives the arithmetic."""


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f}"


def as_sum(parts: dict[str, int]) -> str:
    """As in `12.5 GB (weights 10.0 + cache 2.5)`."""
    terms = " + ".join(f"{name} {gigabytes(size)}" for name, size in parts.items() if size >= 5e7)
    return f"{gigabytes(sum(parts.values()))} GB ({terms})"
