"""Takes one case a line as JSON, and answers each with a line: the peaks of memory, or the error."""

import gc
import json
import sys
import traceback
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from rlcli.algorithm import loss
from rlcli.config.schedule import make_schedule
from rlcli.models import kernels, loading
from rlcli.models.attention import IMPLEMENTATION
from rlcli.models.lora import add_adapter
from rlcli.models.policy import Policy
from rlcli.sampling.builtin.batch import BuiltinSampler
from rlcli.sampling.protocol import Request
from rlcli.training.learner import Learner
from rlcli.training.optimizer import Optimizer
from rlcli.types import Batch, Group, Prompt, Rollout
from tests.support.batches import make_config
from tests.support.fake_cuda.mode import FakeGpu, fake_cuda

DEVICE = torch.device("cuda", 0)


def skeleton(model_settings, config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model_settings))
        model.set_attn_implementation(IMPLEMENTATION)
        if config.gradient_checkpointing:
            loading._enable_checkpointing(model)
        return add_adapter(model, config, with_weights=False) if config.adapter else model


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
    length, groups = config.trl.max_completion_length, []
    for _ in range(config.prompts_per_step):
        rollouts = [
            Rollout([3] * length, [-1.0] * length, "length", advantage=number - 0.5, token_weight=1e-3)
            for number in range(config.trl.num_generations)
        ]
        for number, rollout in enumerate(rollouts):
            rollout.minibatch = number % config.objective.n_minibatches
        groups.append(Group(Prompt([2] * prompt_length, ""), rollouts, has_signal=True))
    return Batch(groups)


def run(model, keys, prompt_length):
    config = make_config(**keys)
    hardware = FakeGpu(DEVICE, torch.float32 if config.bf16 is False else torch.bfloat16)
    kernel = kernels.available_kernels(hardware, config.flash_attention is not False)[0]
    model = skeleton(model, config)
    with fake_cuda() as allocations:
        put_on_device(model, hardware.dtype)
        policy = Policy(model, hardware, kernel)
        learner = Learner(
            policy, Optimizer(policy, config, make_schedule(config, rows=100)), config, config.pack_length
        )
        for parameter in policy.trained_parameters().values():  # As after the first row of a step.
            parameter.grad = torch.zeros_like(parameter)
        with learner.optimizer.memory_reserved(), mock.patch.object(Optimizer, "apply_gradients", lambda _: 1.0):
            learner.update(longest_batch(config, prompt_length), step=1)
        learner.optimizer.apply_gradients()
        update_peak, allocations.peak = allocations.peak, allocations.held

        # The sampler sets its cache aside for the longest completions, so a few tokens show its peak.
        decoder = SimpleNamespace(has_ended=lambda ids: len(ids) == 2)
        request = Request([2] * prompt_length, config.trl.num_generations, seed=0)
        BuiltinSampler(policy, config.trl, decoder, wave_bytes=2**40).sample([request] * config.prompts_per_step)
        return {"update": update_peak, "sampling": allocations.peak}


def with_a_cpu_tensor_in_the_loss(ratio=loss.policy_ratio):
    return mock.patch.object(loss, "policy_ratio", lambda new, old: ratio(new, old) * torch.ones(len(new)))


if __name__ == "__main__":
    gc.freeze()
    for line in sys.stdin:
        case = json.loads(line)
        try:
            with with_a_cpu_tensor_in_the_loss() if case.pop("is_sabotaged", False) else nullcontext():
                answer = run(**case)
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
