"""Fixed rollouts, and a learner to give them to."""

import random

import torch

from rlcli.config.loading import parse_config
from rlcli.config.schedule import make_schedule
from rlcli.models.hardware import Hardware
from rlcli.models.loading import load_policy
from rlcli.parallel.sharding import fill, full_tensor
from rlcli.parallel.world import World
from rlcli.rollout.credit import assign_credit
from rlcli.training.learner import Learner
from rlcli.training.optimizer import Optimizer
from rlcli.types import Batch, Group, Prompt, Rollout
from tests.support.plain import flat
from tests.support.tiny import EOS, VOCABULARY

CPU = Hardware(torch.device("cpu"), torch.float32)
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}


def make_config(model="unused", trl=None, **keys):
    """SGD at rate 1 without clipping, so that the change in the weights is minus the gradient."""
    base = {"base_model": model, "rl": "grpo", "datasets": [{"path": "unused"}], "prompts_per_step": 1}
    base |= {"optimizer": "sgd", "learning_rate": 1.0, "lr_scheduler": "constant", "max_grad_norm": 0}
    return parse_config(base | keys | {"trl": {"reward_funcs": ["a.a"], "max_completion_length": 16} | (trl or {})})


def make_policy(config, hardware=CPU, world=None):
    return load_policy(config, VOCABULARY, hardware, world or World())


def make_learner(config, hardware=CPU, world=None):
    policy = make_policy(config, hardware, world)
    optimizer = Optimizer(policy, config, make_schedule(config, rows=100))
    return Learner(policy, optimizer, config, config.pack_length or 512)


def make_batch(rewards, config=None, seed=0):
    """Random tokens for a table of rewards by group, completion and function. Each group's last is cut off."""
    generator = random.Random(seed)

    def tokens(low, high):
        return [generator.randrange(2, VOCABULARY) for _ in range(generator.randint(low, high))]

    groups = []
    for group_rewards in rewards:
        rollouts = [Rollout([*tokens(0, 12), EOS], None, "stop") for _ in group_rewards[1:]]
        rollouts.append(Rollout(tokens(16, 16), None, "length"))
        for rollout, values in zip(rollouts, group_rewards, strict=True):
            values = values if isinstance(values, tuple) else (values,)
            rollout.rewards = {f"reward{k}": value for k, value in enumerate(values)}
        groups.append(Group(Prompt(tokens(1, 14), "a prompt"), rollouts))
    batch = Batch(groups)
    if config:
        assign_credit(batch, config)
    return batch


def trained_weights(model):
    return flat(full_tensor(parameter) for parameter in model.parameters() if parameter.requires_grad)


def weight_change(learner, batch):
    before = trained_weights(learner.policy)
    metrics = learner.update(batch, step=1)
    return trained_weights(learner.policy) - before, metrics


@torch.no_grad()
def perturb(model, size=0.05, seed=1):
    """Move the trained weights, as a fresh adapter does nothing and a fresh reference has no KL."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            fill(parameter, full_tensor(parameter).cpu() + size * torch.randn(parameter.shape, generator=generator))
