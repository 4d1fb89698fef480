"""The planner's figures, against what the GPU reports. Using less than was planned is no failure."""

import torch

from rlcli.commands.devices import describe_run, plan_run
from rlcli.commands.selftest.project import PROMPT_LENGTH, Project, require
from rlcli.commands.selftest.runs import require_learning, with_vllm
from rlcli.commands.train import open_trainer
from rlcli.config.resolve import model_spec
from rlcli.config.schema import Config
from rlcli.config.specs import Layout
from rlcli.models.loading import load_model_config
from rlcli.planning import gpus
from rlcli.planning.memory import CUDA_CONTEXT
from rlcli.planning.model_size import measure_model
from rlcli.planning.plan import DevicePlan

TOLERANCE = 1.15
# 190 million parameters, so that tensors outweigh the libraries' workspaces.
MEDIUM = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}
MEDIUM |= {"vocab_size": 32000}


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


def _plan(config: Config) -> DevicePlan:
    model = model_spec(config)
    size, here = measure_model(model, load_model_config(model)), gpus.visible_gpus()
    return plan_run(describe_run(config, size, Layout(), here, PROMPT_LENGTH), here)


def _used_outside_torch() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def _require_within_plan(figures: dict[str, tuple[int, int]]) -> str:
    finding = "; ".join(_compared(name, *sizes) for name, sizes in figures.items())
    return require(all(measured <= TOLERANCE * planned for measured, planned in figures.values()), finding)


def _compared(name: str, measured: int, planned: int) -> str:
    return f"{name}: {measured / 1e9:.2f} GB measured, {planned / 1e9:.2f} GB planned"
