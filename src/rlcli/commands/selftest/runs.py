"""Short runs that must learn, by each way of training and sampling."""

from typing import Any

import rlcli
from rlcli.commands.selftest.project import LORA, Project, require

LEAST_GAIN = 0.2  # The reward starts near 0.5, and cannot pass 1.
LARGEST_GAP = 0.1
NORM_TOLERANCE = 0.01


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
