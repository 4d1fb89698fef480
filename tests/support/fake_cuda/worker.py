"""Takes one case a line as JSON, and answers each with a line: the peaks of memory, counts, or the error."""

import gc
import json
import sys
import traceback
from contextlib import nullcontext
from unittest import mock

import torch
from peft.tuners import lora
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from rlcli.algorithm import loss
from rlcli.config.resolve import model_spec
from rlcli.models import kernels, loading
from rlcli.models.attention import IMPLEMENTATION
from rlcli.models.lora import add_adapter
from rlcli.models.policy import Policy
from rlcli.models.row_mixer import Kernels
from rlcli.sampling.builtin.decoding import Pace
from rlcli.training.optimizer import Optimizer
from rlcli.types import Batch, Group, Task
from tests.support.batches import (
    change_completion,
    make_config,
    make_episode,
    make_learner,
    minibatches_of,
)
from tests.support.fake_cuda.elementwise import counting_elementwise_bytes
from tests.support.fake_cuda.mode import FakeGpu, fake_cuda
from tests.support.fake_cuda.sampling import count_sampling, sample

DEVICE = torch.device("cuda", 0)


def skeleton(model_settings, config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model_settings))
        model.set_attn_implementation(IMPLEMENTATION)
        if config.gradient_checkpointing:
            loading._enable_checkpointing(model)
        return add_adapter(model, model_spec(config), with_weights=False) if config.adapter else model


def put_on_device(model, dtype):
    """In the types that `placement.place` gives. Tied weights stay tied."""
    placed = {}
    for parameter in model.parameters():
        data = torch.empty(parameter.shape, dtype=torch.float32 if parameter.requires_grad else dtype, device=DEVICE)
        placed[parameter] = nn.Parameter(data, parameter.requires_grad)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, placed[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty_like(buffer, device=DEVICE))


def longest_batch(config, prompt_length):
    length, size = config.trl.max_completion_length, config.trl.num_generations
    episodes = [
        make_episode([2] * prompt_length, [n] * length, "stop", [-1.0] * length, advantage=n - 0.5) for n in range(size)
    ]
    if config.trl.loss_type == "score_centering":
        for episode in episodes:
            change_completion(episode, likeliest=[[(3, -1.0), (4, -2.0)]] * length)
    return Batch([Group(Task(""), episodes)] * config.prompts_per_step)


def make_policy(model_settings, config, compiles=False):
    """On the meta device, where rlcli can still try which layers it may fuse."""
    hardware = FakeGpu(DEVICE, torch.float32 if config.bf16 is False else torch.bfloat16)
    with mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)):
        kernel = kernels.available_kernels(hardware, config.flash_attention is not False)[0]
    policy = Policy(skeleton(model_settings, config), hardware, Kernels(kernel, fuses=True, compiles=compiles))
    policy.has_float32_head = config.trl.cast_lm_head_to_fp32
    return policy


def run(model, keys, prompt_length):
    config = make_config(**keys)
    policy, minibatches = make_policy(model, config), minibatches_of(longest_batch(config, prompt_length), config)
    with fake_cuda() as allocations:
        put_on_device(policy.model, policy.hardware.dtype)
        learner = make_learner(config, policy=policy)
        for parameter in policy.trained_parameters().values():  # As after the first row of a step.
            parameter.grad = torch.zeros_like(parameter)
        with learner.optimizer.memory_reserved(), mock.patch.object(Optimizer, "apply_gradients", lambda _: 1.0):
            learner.update(minibatches, step=1)
        learner.optimizer.apply_gradients()
        update_peak, allocations.peak = allocations.peak, allocations.held

        # The sampler sets its cache aside for the longest completions, so a few tokens show its peak.
        lengths = [2] * config.trl.num_generations * config.prompts_per_step
        sample(policy, config, prompt_length, lengths, Pace(tokens_per_read=2, has_fixed_shapes=True))
        return {"update": update_peak, "sampling": allocations.peak}


def sampler_counts(model, keys, prompt_length, lengths, budget=None):
    """See `count_sampling`."""
    config = make_config(**keys)
    policy = make_policy(model, config)
    with fake_cuda():
        put_on_device(policy.model, policy.hardware.dtype)
        return count_sampling(policy, config, prompt_length, lengths, budget)


def update_counts(model, keys, prompt_length, compiles):
    """The bytes of an update's element-wise work, by operator."""
    config = make_config(**keys)
    policy = make_policy(model, config, compiles)
    minibatches = minibatches_of(longest_batch(config, prompt_length), config)
    if not compiles:  # As transformers and peft have it.
        policy = Policy(policy.model, policy.hardware, Kernels(policy.kernels.attention))
        for layer in policy.modules():
            if isinstance(layer, lora.Linear):
                layer.__class__ = lora.Linear
    with fake_cuda(), mock.patch.object(Optimizer, "apply_gradients", lambda _: 1.0):
        put_on_device(policy.model, policy.hardware.dtype)
        learner = make_learner(config, policy=policy)
        with counting_elementwise_bytes() as by_operator:
            learner.update(minibatches, step=1)
    return by_operator


def answer_to(case):
    if "lengths" in case:
        return sampler_counts(**case)
    return update_counts(**case) if "compiles" in case else run(**case)


def with_a_cpu_tensor_in_the_loss(ratio=loss.policy_ratio):
    return mock.patch.object(loss, "policy_ratio", lambda new, old: ratio(new, old) * torch.ones(len(new)))


if __name__ == "__main__":
    gc.freeze()
    for line in sys.stdin:
        case = json.loads(line)
        try:
            with with_a_cpu_tensor_in_the_loss() if case.pop("is_sabotaged", False) else nullcontext():
                answer = answer_to(case)
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
