"""A published model's step in bfloat16, held to a plain replay in float32. A CPU and a GPU run the same check."""

import torch

from rlcli.commands.train import open_trainer
from rlcli.models.anatomy import fused_experts
from tests.support.batches import LORA, perturb
from tests.support.plain import flat, relative_error
from tests.support.replay import PLAIN_STEP, Replay, load_published, weights_of, write_data

# Small weights, so that rounding seldom sends a token to another expert.
CALM = {"initializer_range": 0.05}
LIMITS = {torch.float32: 0.002, torch.bfloat16: 0.06}


def check_step_in_bfloat16(project, published_model, name, tuning):
    """Returns the kernels that the trainer chose."""
    base, start = published_model(name, **CALM), None
    write_data(project, name)
    tuned = LORA if tuning == "lora" else {"freeze_mm_modules": False}
    with open_trainer(project.config(PLAIN_STEP | tuned | {"base_model": base, "bf16": True})) as trainer:
        policy = trainer.learner.policy
        assert policy.shares_prompts
        if tuning == "lora":
            perturb(policy, size=0.02)
            trainer.exporter.save_adapter(start := project.folder / "start")
        trainer.run()

    plain = load_published(base, start)
    before, after = weights_of(plain), weights_of(load_published(base, project.output))
    expected = Replay(base, project.folder).step(plain, project.read("rollouts"))
    error = relative_error(flat(after[weight] - before[weight] for weight in before), flat(expected.values()))
    print(f"{name} {tuning}: {error:.4f}")
    # Rounding sends a few tokens to another expert.
    assert error < (0.3 if fused_experts(plain) else LIMITS[torch.bfloat16])
    assert project.read("metrics")[0]["sampler/logprob_gap"] < 0.03
    return policy.kernels
