"""The `vllm serve` command: finding it and its version without importing vLLM, and its arguments and environment."""

import json
import logging
import os
import shutil
import sys
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from rlcli.config.specs import ModelSpec, ServerSpec
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.sampling.vllm.standalone import rlcli_gate
from rlcli.system.errors import UserError
from rlcli.system.watchdog import helper_environment

log = logging.getLogger(__name__)

MAX_CANDIDATES = 64  # The most log-probs that a reply gives for one token.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # Those that vLLM accepts.

OLDEST, NEWEST = (0, 32), (0, 35)  # The versions of vLLM that rlcli supports.
INSTALL = f"pip install 'vllm>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}'"


def find_executable(spec: ServerSpec) -> str | None:
    if (name := spec.executable) and (file := spec.search.find(name)) and file.is_file():
        return shutil.which(file)
    return which_vllm(name)


def which_vllm(name: str | None) -> str | None:
    # Beside this Python first: its environment need not be activated.
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    found = shutil.which(name or "vllm", path=search)
    return str(Path(found).absolute()) if found else None


def require_executable(spec: ServerSpec) -> str:
    if executable := find_executable(spec):
        return executable
    if name := spec.executable:
        raise UserError(f"`vllm.executable`: `{name}` is not a program. Give the path of a `vllm` command.")
    raise UserError(
        f"vLLM is not installed. Run `{INSTALL}`, name a `vllm` command from another environment in "
        "`vllm.executable`, or set `trl.use_vllm: false` for the built-in sampler."
    )


def installed_version(executable: str) -> str | None:
    """From the environment's metadata, since `vllm --version` takes many seconds."""
    libraries = Path(executable).resolve().parent.parent.glob("lib/python*/*-packages")
    return next((d.version for d in metadata.distributions(name="vllm", path=list(map(str, libraries)))), None)


def importable_version() -> str | None:
    """Of the vLLM in this Python's own environment, whose transfer engine the trainer can use."""
    return next((distribution.version for distribution in metadata.distributions(name="vllm")), None)


def check_version(version: str) -> None:
    release = tuple(int(part) if part.isdecimal() else -1 for part in version.split(".")[:2])
    if not OLDEST <= release <= NEWEST:
        log.warning(
            f"vLLM {version} is untested: rlcli supports {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, "
            f"so if it fails, run `{INSTALL}` or set `trl.use_vllm: false`."
        )


@dataclass(frozen=True)
class ServerPlan:
    """The part of a server's settings that the planner chooses."""

    dtype: str
    gpus: tuple[str, ...] = ()  # Empty on a CPU.
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    memory_share: float = 0.0
    is_shared: bool = False  # A trainer uses one of its GPUs.
    sleeps: bool = False
    max_sequences: int = 0  # That one replica runs at once.
    cache_tokens: int = 0  # That one replica can hold.
    loads_adapters: bool = False


@dataclass(frozen=True)
class ModelTraits:
    """What a model's config says that changes how it must be served."""

    is_multimodal: bool = False
    is_hybrid: bool = False
    scales_queries: bool = False  # By their positions, as Llama 4 does.
    is_mistral: bool = False


@dataclass(frozen=True)
class ServeCommand:
    executable: str
    spec: ServerSpec
    model: ModelSpec
    record: ServerRecord
    plan: ServerPlan
    context_length: int | None  # The most that a request needs. None: the most that its cache holds.
    staged_model: Path | None = None  # Served in place of the model's own files.
    allows_lora: bool = True
    traits: ModelTraits = field(default_factory=ModelTraits)

    @property
    def arguments(self) -> list[str]:
        spec, tokenizer, lora = self.spec, self.model.tokenizer, self.model.lora
        options: dict[str, object] = {
            "host": self.record.host,
            "port": self.record.port,
            "served-model-name": self.record.model,
            "trust-remote-code": self.model.trust_remote_code or None,
            "dtype": self.plan.dtype,
            "max-model-len": spec.max_model_len or self.context_length or "auto",
            "tensor-parallel-size": self.plan.tensor_parallel_size,
            "data-parallel-size": self.plan.data_parallel_size,
            "enable-prefix-caching": spec.enable_prefix_caching,
            "enforce-eager": spec.enforce_eager,
            # Raw log-probs ignore top-k, top-p and penalties, as the trainer's do. But they ignore temperature too.
            "logprobs-mode": "raw_logprobs" if spec.temperature == 1 else "processed_logprobs",
            "max-logprobs": MAX_CANDIDATES,
            "generation-config": "vllm",  # Not the sampling defaults in the model's files.
            "api-server-count": 1,  # Adapters and the lease live in one API process.
            "middleware": "rlcli_gate.Gate",
            "worker-extension-cls": "rlcli_checksums.WorkerChecksums",
            "disable-uvicorn-access-log": True,
        }
        if self.plan.gpus:
            options["gpu-memory-utilization"] = self.plan.memory_share
            options["max-num-seqs"] = self.plan.max_sequences
            options["enable-sleep-mode"] = self.plan.sleeps or None
            options["weight-transfer-config"] = None if self.plan.is_shared else '{"backend": "nccl"}'
        else:
            options["enforce-eager"] = spec.enforce_eager is not False  # Compiling takes minutes on a CPU.
            options["enable-chunked-prefill"] = False  # With it, a request with a seed kills the CPU engine.
            if self.traits.is_hybrid:  # Its prefix cache needs chunked prefill.
                options["enable-prefix-caching"] = False
        if self.traits.scales_queries:  # vLLM would turn this off for contexts of up to 32K tokens.
            options["override-generation-config"] = '{"attn_temperature_tuning": true}'
        if self.traits.is_mistral:  # vLLM would prefer the files in Mistral's own format, which have other names.
            options |= {"config-format": "hf", "load-format": "hf", "tokenizer-mode": "hf"}
        if self.traits.is_multimodal:
            options |= self._image_options
        if not self.staged_model:
            options["revision"] = self.model.revision
            if tokenizer.name != self.model.name:
                options["tokenizer"] = tokenizer.search.locate(tokenizer.name)
        if lora and self.allows_lora and self.plan.loads_adapters and lora.r <= LORA_RANKS[-1]:
            options["enable-lora"] = True
            options["max-lora-rank"] = min(rank for rank in LORA_RANKS if rank >= lora.r)
            # The last slot is for the changed adapter that proves that adapters have an effect.
            options["max-loras"] = spec.versions_in_flight + 1

        flags = []
        for name, value in options.items():
            if isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no-{name}")
            elif value is not None:
                flags += [f"--{name}", str(value)]
        return [self.executable, "serve", str(self.staged_model or self.model.source), *flags, *spec.extra_args]

    @property
    def _image_options(self) -> dict[str, object]:
        count, settings = self.model.most_images, self.model.images.processor_kwargs
        if count == 0:
            return {"language-model-only": True}
        return {
            "enable-scale-out": True,  # The one route that takes token ids together with images.
            "limit-mm-per-prompt": json.dumps({"video": 0, "audio": 0} | ({"image": count} if count else {})),
            "mm-processor-kwargs": json.dumps(settings) if settings else None,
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
            rlcli_gate.TOKEN_VARIABLE: self.record.token,
        }
        if self.plan.gpus:
            required["CUDA_VISIBLE_DEVICES"] = ",".join(self.plan.gpus)
        else:
            defaults |= {
                "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB. Unset, it takes most of the machine's memory.
                "VLLM_CPU_OMP_THREADS_BIND": "nobind",
                "GLOO_SOCKET_IFNAME": "lo",
            }
        return defaults | inherited | required


def _joined(first: Path, rest: str | None) -> str:
    return f"{first}{os.pathsep}{rest}" if rest else str(first)
