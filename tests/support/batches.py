"""Fixed episodes, and a learner to give them to."""

import random
from dataclasses import replace

import torch

from rlcli.config import resolve
from rlcli.config.loading import parse_config
from rlcli.config.schedule import make_schedule
from rlcli.config.specs import Kept
from rlcli.models.hardware import Hardware
from rlcli.models.loading import load_policy
from rlcli.parallel.sharding import fill, full_tensor
from rlcli.parallel.world import World
from rlcli.rollout.credit import assign_advantages, make_minibatches
from rlcli.sampling.builtin.sampler import BatchSampler
from rlcli.sampling.protocol import Request
from rlcli.training.learner import Learner
from rlcli.training.optimizer import Optimizer
from rlcli.types import Batch, Completion, Episode, Group, ModelInput, Task, Turn
from tests.support.plain import flat
from tests.support.tiny import EOS, VOCABULARY

CPU = Hardware(torch.device("cpu"), torch.float32)
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}


def make_config(model="unused", trl=None, **keys):
    """SGD at rate 1 without clipping, so that the change in the weights is minus the gradient."""
    base = {"base_model": model, "rl": "grpo", "datasets": [{"path": "unused"}], "prompts_per_step": 1}
    base |= {"optimizer": "sgd", "learning_rate": 1.0, "lr_scheduler": "constant", "max_grad_norm": 0}
    return parse_config(base | keys | {"trl": {"reward_funcs": ["a.a"], "max_completion_length": 16} | (trl or {})})


def make_policy(config, hardware=CPU, world=None, most_images=0, kept=()):
    spec = replace(resolve.model_spec(config), most_images=most_images)
    spec = replace(spec, sharding=replace(spec.sharding, kept=Kept(**dict.fromkeys(kept, True))))
    return load_policy(spec, VOCABULARY, hardware, world or World())


def make_learner(config, hardware=CPU, world=None, policy=None):
    """It remembers its config's `credit`, with which `learn` turns a batch into samples."""
    policy = policy or make_policy(config, hardware, world)
    optimizer = Optimizer(policy, resolve.optimizer_spec(config), make_schedule(config, rows=100))
    learner = Learner(policy, optimizer, resolve.learner_spec(config, config.pack_length or 512))
    learner.credit = resolve.credit_spec(config)
    return learner


def make_sampler(policy, config, decoder, budget=None, pace=None):
    sharding = resolve.model_spec(config).sharding
    return BatchSampler(policy, resolve.sampling_spec(config), decoder, sharding, budget, pace)


def requests_for(prompt, count, seed, **options):
    """A group's first turn."""
    return [Request(ModelInput(prompt), seed, number, group=seed, **options) for number in range(count)]


def make_episode(prompt, ids, stop_reason="stop", logprobs=None, **fields):
    return Episode([Turn(ModelInput(prompt), Completion(ids, logprobs, stop_reason))], stop_reason, **fields)


def tokens_of(episode):
    """Its prompt and its completion."""
    [sequence] = episode.sequences
    return sequence.prompt.ids, sequence.ids


def change_completion(episode, **changes):
    [turn] = episode.turns
    episode.turns = [replace(turn, completion=replace(turn.completion, **changes))]


def make_batch(rewards, config=None, seed=0):
    """Random tokens for a table of rewards by group, completion and function. Each group's last is cut off."""
    generator = random.Random(seed)

    def tokens(low, high):
        return [generator.randrange(2, VOCABULARY) for _ in range(generator.randint(low, high))]

    batch = Batch([])
    for group_rewards in rewards:
        completions = [([*tokens(0, 12), EOS], "stop") for _ in group_rewards[1:]] + [(tokens(16, 16), "length")]
        prompt, group = tokens(1, 14), Group(Task("a prompt"))
        for completion, values in zip(completions, group_rewards, strict=True):
            values = values if isinstance(values, tuple) else (values,)
            named = {f"reward{k}": value for k, value in enumerate(values)}
            group.episodes.append(make_episode(prompt, *completion, rewards=named))
        batch.groups.append(group)
    if config:
        assign_advantages(batch.groups, resolve.credit_spec(config))
    return batch


def minibatches_of(batch, config):
    return make_minibatches(batch, resolve.credit_spec(config), steps_done=0)


def learn(learner, batch, step=1):
    return learner.update(make_minibatches(batch, learner.credit, steps_done=0), step)


def trained_weights(model):
    return flat(full_tensor(parameter) for parameter in model.parameters() if parameter.requires_grad)


def weight_change(learner, batch):
    before = trained_weights(learner.policy)
    metrics = learn(learner, batch)
    return trained_weights(learner.policy) - before, metrics


@torch.no_grad()
def perturb(model, size=0.05, seed=1):
    """Move the trained weights, as a fresh adapter does nothing and a fresh reference has no KL."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            fill(parameter, full_tensor(parameter).cpu() + size * torch.randn(parameter.shape, generator=generator))
