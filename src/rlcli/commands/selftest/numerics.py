"""The device's kernels in 16 bits, against plain PyTorch in float32 on the CPU."""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from rlcli.commands.selftest.project import VOCABULARY, Project, require
from rlcli.config.resolve import model_spec
from rlcli.models.hardware import Hardware, select_hardware
from rlcli.models.kernels import Kernel, LayerOptions, Sequences, available_kernels
from rlcli.models.loading import load_policy
from rlcli.models.rows import Segment, build_row
from rlcli.parallel.world import World

# Bfloat16 keeps 8 bits, so its rounding alone gives a relative error of about 0.01. A wrong mask gives 0.3 or more.
KERNEL_LIMIT, GRADIENT_LIMIT, LOGPROB_LIMIT = 0.02, 0.05, 0.05

# A prompt, completions that follow its keys, and a sequence of one token.
QUERY_LENGTHS, KEY_LENGTHS = [33, 20, 150, 1], [33, 53, 183, 1]
HEADS, KEY_HEADS, HEAD_SIZE, SCALE = 4, 2, 64, 0.125
# The window, the size of the values, and whether there are sinks: as in Llama, Gemma, DeepSeek and gpt-oss.
LAYERS = [(None, 64, False), (7, 64, False), (None, 32, False), (None, 64, True), (7, 64, True)]


def check_attention(project: Project) -> str:
    project.create()
    hardware = select_hardware(model_spec(project.config()))
    errors = {
        kernel.__name__.removesuffix("_kernel"): max(_kernel_error(kernel, hardware, *layer) for layer in LAYERS)
        for kernel in available_kernels(hardware, allow_flash=True)
    }
    listed = ", ".join(f"{name} {error:.4f}" for name, error in errors.items())
    finding = f"relative error of outputs and gradients on {hardware}: {listed} (limit {KERNEL_LIMIT})"
    return require(all(error < KERNEL_LIMIT for error in errors.values()), finding)


def _kernel_error(kernel: Kernel, hardware: Hardware, window: int | None, value_size: int, has_sinks: bool) -> float:
    torch.manual_seed(0)
    inputs = [
        torch.randn(sum(QUERY_LENGTHS), HEADS, HEAD_SIZE),
        torch.randn(sum(KEY_LENGTHS), KEY_HEADS, HEAD_SIZE),
        torch.randn(sum(KEY_LENGTHS), KEY_HEADS, value_size),
        *([2 + torch.randn(HEADS)] if has_sinks else []),
    ]
    plain = [values.clone().requires_grad_() for values in inputs]
    fast = [values.to(hardware.device, hardware.dtype).requires_grad_() for values in inputs]
    expected = _plain_attention(window, *plain)
    expected_gradients = torch.autograd.grad(expected.square().sum(), plain)
    options = LayerOptions(SCALE, window, sinks=fast[3] if has_sinks else None)
    actual = kernel(fast[0], fast[1], fast[2], Sequences(QUERY_LENGTHS, KEY_LENGTHS, hardware.device), options)
    gradients = torch.autograd.grad(actual.square().sum(), fast)
    pairs = zip([actual, *gradients], [expected, *expected_gradients], strict=True)
    return max(_relative_error([ours], [theirs]) for ours, theirs in pairs)


def _plain_attention(
    window: int | None, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> Tensor:
    key, value = (states.repeat_interleave(HEADS // KEY_HEADS, dim=1) for states in (key, value))
    outputs = []
    for q, k, v in zip(query.split(QUERY_LENGTHS), key.split(KEY_LENGTHS), value.split(KEY_LENGTHS), strict=True):
        earlier_keys = len(k) - len(q)
        is_visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(earlier_keys)
        if window:
            is_visible = is_visible.triu(earlier_keys - window + 1)
        weights = (SCALE * torch.einsum("qhd,khd->hqk", q, k)).exp() * is_visible
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        outputs.append(torch.einsum("hqk,khd->qhd", weights / total, v))
    return torch.cat(outputs)


def check_bfloat16(project: Project) -> str:
    """A packed row with a shared prompt, against transformers on one whole sequence at a time."""
    project.create()
    model = model_spec(project.config())
    hardware = select_hardware(model)
    prompt, *completions = (torch.randint(VOCABULARY, (length,)).tolist() for length in (40, 150, 3, 60))

    policy = load_policy(model, VOCABULARY, hardware, World())
    require(policy.is_compiled or hardware.device.type != "cuda", "torch.compile did not give working kernels")
    with policy.learning():
        logprobs = policy(build_row([Segment(prompt, completions)], hardware.device), 1.0).logprobs
        logprobs.sum().backward()

    plain = AutoModelForCausalLM.from_pretrained(model.source, attn_implementation="eager", dtype=torch.float32)
    pieces = []
    for completion in completions:
        logits = plain(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        pieces.append(logits.log_softmax(-1)[range(len(completion)), completion])
    expected = torch.cat(pieces)
    gradients = torch.autograd.grad(expected.sum(), list(plain.parameters()))

    gap = (logprobs.cpu() - expected).abs().mean().item()
    actual_gradients = [policy.causal_lm.get_parameter(name).grad for name, _ in plain.named_parameters()]
    error = _relative_error(actual_gradients, gradients)
    finding = (
        f"on {hardware}, log-probs differ by {gap:.4f} (limit {LOGPROB_LIMIT}) "
        f"and the gradient by {error:.1%} (limit {GRADIENT_LIMIT:.0%})"
    )
    return require(gap < LOGPROB_LIMIT and error < GRADIENT_LIMIT, finding)


def _relative_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    ours, theirs = (torch.cat([t.detach().float().cpu().flatten() for t in tensors]) for tensors in (actual, expected))
    return float((ours - theirs).norm() / theirs.norm())
