"""Short runs that must learn, by each way of training and sampling, and that must stay within their planned memory."""

from typing import Any

import torch

import rlcli
from rlcli.commands.devices import describe_run
from rlcli.commands.selftest.project import LORA, PROMPT_LENGTH, Project, require
from rlcli.commands.train import open_trainer
from rlcli.config.resolve import model_spec
from rlcli.config.schema import Config
from rlcli.config.specs import Layout
from rlcli.models.loading import load_model_config
from rlcli.planning.memory import CUDA_CONTEXT
from rlcli.planning.plan import DevicePlan, visible_gpus
from rlcli.planning.planner import plan_or_refuse
from rlcli.planning.workload import measure_model

LEAST_GAIN = 0.2  # The reward starts near 0.5, and cannot pass 1.
LARGEST_GAP = 0.1
NORM_TOLERANCE = 0.01

MEMORY_TOLERANCE = 1.15
# 190 million parameters, so that tensors outweigh the libraries' workspaces.
MEDIUM = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}
MEDIUM |= {"vocab_size": 32000}


def check_training(project: Project) -> str:
    return _learn(project, {})


def check_qlora(project: Project) -> str:
    return _learn(project, LORA | {"adapter": "qlora"})


def check_fsdp(project: Project) -> str:
    """AdamW would hide a mis-scaled gradient, so first one step is compared with a single process's."""
    project.create()
    sharded = {"dp_shard_size": 2}
    # In float32, and among few candidates, both draw the same tokens.
    exact = {"bf16": False, "tf32": False, "trl.top_k": 8, "max_steps": 1}
    norms = []
    for processes, keys in ((1, exact), (2, exact | sharded)):
        rlcli.train(project.config(keys), num_processes=processes)
        norms += project.logged("metrics", "grad_norm")
    finding = f"the gradient's norm is {norms[0]:.4f} in one process and {norms[1]:.4f} in two"
    require(abs(norms[1] - norms[0]) < NORM_TOLERANCE * norms[0], finding)
    return f"{finding}; {_learn(project, sharded, processes=2)}"


def check_vllm_adapter(project: Project) -> str:
    """The run itself proves every sync, and fails if it cannot."""
    return _learn(project, LORA | with_vllm(project) | {"trl.vllm_mode": "colocate"})


def check_vllm_nccl(project: Project) -> str:
    return _learn(project, with_vllm(project) | {"vllm.data_parallel_size": 1})


def check_memory(project: Project) -> str:
    project.create(**MEDIUM)
    config = project.config({"trl.num_generations": 4, "trl.max_completion_length": 1000, "pack_length": 4096})
    planned = sum(_plan(config).trainer_memory.values())
    with open_trainer(config):  # It rehearses the largest update.
        figures = {"an update's tensors": (torch.cuda.max_memory_allocated(), planned)}
        # This counts the desktop and other programs too, so it is only reported.
        outside = _compared("CUDA and other programs", _used_outside_torch(), CUDA_CONTEXT)
    return f"{_require_within_plan(figures)}; {outside}"


def check_vllm_sleep(project: Project) -> str:
    """All weights are trained, so the server forgets them in its sleep and must take them anew."""
    project.create()
    shared = {"trl.vllm_mode": "colocate", "trl.vllm_enable_sleep_mode": True, "vllm.gpu_memory_utilization": 0.5}
    config = project.config(with_vllm(project) | shared)
    planned = _plan(config).gpus[0]
    without_vllm = _used_outside_torch()
    with open_trainer(config) as trainer:
        awake = _used_outside_torch() - without_vllm
        trainer.sampler.make_room()
        asleep = _used_outside_torch() - without_vllm
        trainer.run()
    figures = {"awake": (awake, planned.sampling.vllm_bytes), "asleep": (asleep, planned.update.vllm_bytes)}
    return f"{_require_within_plan(figures)}; {require_learning(project)}"


def with_vllm(project: Project) -> dict[str, Any]:
    return {"trl.use_vllm": True, "vllm.executable": project.vllm}


def _learn(project: Project, keys: dict[str, Any], processes: int = 1) -> str:
    project.create()
    rlcli.train(project.config(keys), num_processes=processes)
    return require_learning(project)


def require_learning(project: Project) -> str:
    before, after = project.logged("eval", "reward")
    gaps = project.logged("metrics", "sampler/logprob_gap")
    finding = (
        f"the reward went from {before:.2f} to {after:.2f} in {len(gaps)} steps, "
        f"with the sampler's log-probs within {max(gaps):.3f} of the trainer's"
    )
    return require(after > before + LEAST_GAIN and max(gaps) < LARGEST_GAP, finding)


def _plan(config: Config) -> DevicePlan:
    model = model_spec(config)
    size, here = measure_model(model, load_model_config(model)), visible_gpus()
    return plan_or_refuse(describe_run(config, size, Layout(), here, PROMPT_LENGTH), here)


def _used_outside_torch() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def _require_within_plan(figures: dict[str, tuple[int, int]]) -> str:
    finding = "; ".join(_compared(name, *sizes) for name, sizes in figures.items())
    return require(all(measured <= MEMORY_TOLERANCE * planned for measured, planned in figures.values()), finding)


def _compared(name: str, measured: int, planned: int) -> str:
    return f"{name}: {measured / 1e9:.2f} GB measured, {planned / 1e9:.2f} GB planned"
