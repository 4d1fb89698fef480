"""The built-in sampler's CUDA graphs, against the trainer's own pass over what they drew."""

from importlib.util import find_spec

import torch
from transformers import AutoTokenizer

from rlcli.commands.selftest.numerics import LOGPROB_LIMIT
from rlcli.commands.selftest.project import END_ID, LORA, VOCABULARY, Project, require
from rlcli.config.resolve import model_spec, sampling_spec
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.hardware import select_hardware
from rlcli.models.loading import load_policy
from rlcli.models.policy import Policy
from rlcli.models.rows import Segment, build_row
from rlcli.parallel.world import World
from rlcli.sampling.builtin.decoding import GPU_PACE
from rlcli.sampling.builtin.sampler import BatchSampler
from rlcli.sampling.protocol import Request
from rlcli.types import ModelInput

# There are more completions than slots, and some outgrow the smallest bucket.
GROUPS, GROUP_SIZE, LENGTH, BUDGET = 6, 4, 300, 2**23
SYSTEM_PROMPT = list(range(1, 81))


def check_graphs(project: Project) -> str:
    project.create()
    adapters = ["lora", "qlora"] if find_spec("bitsandbytes") else ["lora"]
    return "; ".join(f"{adapter}: {_check_with(project, adapter)}" for adapter in adapters)


def _check_with(project: Project, adapter: str) -> str:
    config = project.config(LORA | {"adapter": adapter, "trl.max_completion_length": LENGTH})
    model = model_spec(config)
    policy = load_policy(model, VOCABULARY, select_hardware(model), World())
    decoder = CompletionDecoder(AutoTokenizer.from_pretrained(model.source), [END_ID], stops=[])
    sampler = BatchSampler(policy, sampling_spec(config), decoder, model.sharding, BUDGET, GPU_PACE)

    gaps = []
    for _ in range(2):  # The second time, a graph that held on to the first weights would show.
        for parameter in policy.trained_parameters().values():
            torch.nn.init.normal_(parameter, std=0.05)
        gaps.append(_logprob_gap(sampler, policy))
    require(not sampler.graphs.failure, f"with {adapter}, the sampler gave up its graphs: {sampler.graphs.failure}")
    finding = (
        f"over {sampler.graphs.replays} replays, log-probs differ from the trainer's by {max(gaps):.4f} "
        f"(limit {LOGPROB_LIMIT})"
    )
    return require(sampler.graphs.replays > 0 and all(gap < LOGPROB_LIMIT for gap in gaps), finding)


def _logprob_gap(sampler: BatchSampler, policy: Policy) -> float:
    prompts = [ModelInput(SYSTEM_PROMPT + [group + 1] * (group + 1)) for group in range(GROUPS)]
    requests = [Request(prompts[group], group, n, group=group) for group in range(GROUPS) for n in range(GROUP_SIZE)]
    completions = sampler.sample(requests)
    segments = [Segment(request.prompt.ids, [done.ids]) for request, done in zip(requests, completions, strict=True)]
    expected = policy.logprobs(build_row(segments, policy.hardware.device), 1.0).cpu()
    drawn = torch.tensor([logprob for done in completions for logprob in done.logprobs or []])
    return float((drawn - expected).abs().mean())
