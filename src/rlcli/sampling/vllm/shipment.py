"""The trainer's side of one sync. What the servers need of the model is worked out once, for all of them."""

import shutil
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import torch
from torch import Tensor

from rlcli.models.weights import GatheredPolicy, save_shards
from rlcli.sampling.vllm import gpt_oss
from rlcli.sampling.vllm.proof import ProbeScores, challenge
from rlcli.sampling.vllm.standalone.rlcli_checksums import Checksums, by_part, checksum


@dataclass(frozen=True)
class Adapter:
    matrices: dict[str, Tensor]  # Copies, which any thread may read.
    checksums: Checksums


@dataclass
class AllWeights:
    """All weights, or the base under an adapter that travels alone. They are too large to keep in memory."""

    policy: GatheredPolicy
    dtype: torch.dtype
    merged: bool
    is_challenge: bool = False
    # These two are filled in as the weights are gathered.
    checksums: Checksums = field(default_factory=dict)
    sinks: dict[str, list[float]] = field(default_factory=dict)
    _files: dict[Path, Path] = field(default_factory=dict)

    def gather(self) -> Generator[tuple[str, Tensor], None, None]:
        is_gpt_oss = self.policy.policy.causal_lm.config.model_type == gpt_oss.MODEL_TYPE
        with closing(self.policy.weights(self.dtype, merged=self.merged)) as weights:
            for name, tensor in weights:
                if self.is_challenge:
                    tensor = challenge(tensor)
                elif tensor.is_floating_point() and name not in self.checksums:
                    self.checksums[name] = checksum(tensor)
                if not is_gpt_oss:
                    yield name, tensor
                    continue
                if name.endswith(".sinks"):
                    self.sinks[name] = tensor.tolist()
                yield from gpt_oss.one_expert_at_a_time(name, tensor)

    def files_for(self, scratch: Path) -> Path:
        """Servers whose scratch folders lie side by side see each other's too, so they all read the first one's."""
        if scratch.parent not in self._files:
            # In `output_dir`, weights in another precision may lie beside these.
            self._files[scratch.parent] = folder = scratch / f"weights-{uuid4().hex[:8]}"
            with closing(self.gather()) as tensors:
                save_shards(tensors, folder)
        return self._files[scratch.parent]

    def close(self) -> None:
        while self._files:
            shutil.rmtree(self._files.popitem()[1], ignore_errors=True)


class Shipment:
    """Its methods use the model, so they are for the main thread. It must be closed before the weights change."""

    def __init__(self, policy: GatheredPolicy, version: int) -> None:
        self.version = version
        self._policy = policy
        self._adapters: dict[torch.dtype, Adapter] = {}
        self._weights: dict[tuple[torch.dtype, bool], AllWeights] = {}
        self.probe_scores = ProbeScores(policy)
        self._has_freed_cache = False

    def make_room_on_gpus(self) -> None:
        if not self._has_freed_cache:
            self._policy.free_cache()
            self._has_freed_cache = True

    def adapter(self, dtype: torch.dtype) -> Adapter:
        if dtype not in self._adapters:
            matrices = self._policy.adapter_weights(dtype)
            checksums = by_part((name, checksum(matrix)) for name, matrix in matrices.items())
            self._adapters[dtype] = Adapter(matrices, checksums)
        return self._adapters[dtype]

    def all_weights(self, dtype: torch.dtype, merged: bool) -> AllWeights:
        return self._weights.setdefault((dtype, merged), AllWeights(self._policy, dtype, merged))

    def close(self) -> None:
        for weights in self._weights.values():
            weights.close()
