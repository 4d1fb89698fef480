"""The command line and environment of `vllm serve` for a config."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from rlcli.config.schema import Config
from rlcli.planning.plan import ServerPlan
from rlcli.sampling.vllm.logprobs import MAX_CANDIDATES
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.sampling.vllm.standalone import rlcli_gate
from rlcli.system.watchdog import helper_environment

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # Those that vLLM accepts.


@dataclass(frozen=True)
class ServeCommand:
    executable: str
    config: Config
    listing: ServerRecord
    plan: ServerPlan
    max_model_len: int | None  # None: the most that its cache holds.
    staged_model: Path | None = None  # Served in place of `base_model`.
    allows_lora: bool = True

    @property
    def arguments(self) -> list[str]:
        config, vllm = self.config, self.config.vllm
        is_original = self.staged_model is None
        options = {
            "host": self.listing.host,
            "port": self.listing.port,
            "served-model-name": self.listing.model,
            "revision": config.revision_of_model if is_original else None,
            "tokenizer": config.locate(config.tokenizer_config) if config.tokenizer_config and is_original else None,
            "trust-remote-code": config.trust_remote_code or None,
            "dtype": self.plan.dtype,
            "max-model-len": self.max_model_len or "auto",
            "tensor-parallel-size": self.plan.tensor_parallel_size,
            "data-parallel-size": self.plan.data_parallel_size,
            "enable-prefix-caching": vllm.enable_prefix_caching,
            "enforce-eager": vllm.enforce_eager,
            # Raw log-probs ignore top-k, top-p and penalties, as the trainer's do. But they ignore temperature too.
            "logprobs-mode": "raw_logprobs" if config.trl.temperature == 1 else "processed_logprobs",
            "max-logprobs": MAX_CANDIDATES,
            "generation-config": "vllm",  # Not the sampling defaults in the model's files.
            "api-server-count": 1,  # Adapters and the lease live in one API process.
            "middleware": "rlcli_gate.Gate",
            "worker-extension-cls": "rlcli_checksums.WorkerChecksums",
            "disable-uvicorn-access-log": True,
        }
        options |= self._lora_options() | (self._gpu_options() if self.plan.gpus else self._cpu_options())
        flags = [word for name, value in options.items() for word in _flag(name, value)]
        model = str(self.staged_model or config.locate(config.base_model))
        return [self.executable, "serve", model, *flags, *vllm.extra_args]

    def _lora_options(self) -> dict[str, object]:
        config = self.config
        rank = next((rank for rank in LORA_RANKS if rank >= config.lora_r), None)
        if not (self.allows_lora and self.plan.loads_adapters and rank):
            return {}
        # The last slot is for the changed adapter that proves that adapters have an effect.
        return {"enable-lora": True, "max-lora-rank": rank, "max-loras": config.rollout.versions_in_flight + 1}

    def _gpu_options(self) -> dict[str, object]:
        return {
            "gpu-memory-utilization": self.plan.memory_share,
            "max-num-seqs": self.plan.max_sequences,
            "enable-sleep-mode": self.plan.sleeps or None,
            "weight-transfer-config": None if self.plan.is_shared else '{"backend": "nccl"}',
        }

    def _cpu_options(self) -> dict[str, object]:
        return {
            "enforce-eager": self.config.vllm.enforce_eager is not False,  # Compiling takes minutes on a CPU.
            "enable-chunked-prefill": False,  # With it, a request with a seed kills the CPU engine.
        }

    @property
    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in helper_environment().items() if name != "VLLM_API_KEY"}
        defaults = {"VLLM_HOST_IP": "127.0.0.1"}
        required = {
            "VLLM_SERVER_DEV_MODE": "1",  # The routes that update weights.
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": _joined(Path(rlcli_gate.__file__).parent, inherited.get("PYTHONPATH")),
            "PATH": _joined(Path(self.executable).parent, inherited.get("PATH")),  # It runs tools such as ninja.
            rlcli_gate.TOKEN_VARIABLE: self.listing.token,
        }
        if self.plan.gpus:
            required["CUDA_VISIBLE_DEVICES"] = ",".join(self.plan.gpus)
        else:
            defaults |= {
                "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB. Unset, it takes most of the machine's memory.
                "VLLM_CPU_OMP_THREADS_BIND": "nobind",
                "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            }
        return defaults | inherited | required


def _flag(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [] if value is None else [f"--{name}", str(value)]


def _joined(first: Path, rest: str | None) -> str:
    return os.pathsep.join([str(first), *([rest] if rest else [])])
