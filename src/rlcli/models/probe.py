"""Find out by trying whether a model can take the fast path, so that no unknown one is quietly miscomputed."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rlcli.models.attention import IMPLEMENTATION, Kernel
from rlcli.models.hardware import Hardware
from rlcli.models.policy import Policy
from rlcli.models.rows import Segment, build_row
from rlcli.system.errors import UserError, first_line

log = logging.getLogger(__name__)

PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.15}  # Relative. Leaves room for TF32.
FIRST, SECOND = [41, 7, 19, 29], [13, 31, 43, 17]  # Two completions of one prompt.
# torch chooses among its CUDA kernels by length, with a step at 128, and the probe must meet the one that trains.
GPU_PROMPT_LENGTH, CPU_PROMPT_LENGTH = 200, 4


def choose_kernel(model: PreTrainedModel, hardware: Hardware, kernels: Sequence[Kernel]) -> Kernel | None:
    """The first kernel that reproduces the stock forward pass, if any. `model` is a copy to experiment on."""
    length = CPU_PROMPT_LENGTH if hardware.device.type == "cpu" else GPU_PROMPT_LENGTH
    if positions := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        length = min(length, positions - len(SECOND))
    prompt = [5 + (6 + 12 * place) % 43 for place in range(length)]
    expected = _stock_hidden_states(Policy(model, hardware, kernel=None), prompt + SECOND[:-1])[-len(SECOND) :]
    if is_hybrid(model.config):
        obstacle = "not all of its layers are plain attention"
    else:
        model.set_attn_implementation(IMPLEMENTATION)
        for kernel in kernels:
            if not (obstacle := _try_packed(Policy(model, hardware, kernel), kernel, prompt, expected)):
                return kernel
            if kernel is not kernels[-1]:
                log.info(f"Not using {kernel.__name__}: {obstacle}.")
    log.info(f"{type(model).__name__} runs one rollout per row with its stock attention, which is slower: {obstacle}.")
    return None


def is_hybrid(config: PreTrainedConfig) -> bool:
    return bool(set(getattr(config.get_text_config(), "layer_types", None) or []) - PACKABLE_LAYERS)


@torch.no_grad()
def _stock_hidden_states(policy: Policy, tokens: list[int]) -> Tensor:
    """Also checks that our head turns these states into the model's own logits."""
    ids = torch.tensor(tokens, device=policy.hardware.device)
    hidden = policy.hidden_states(ids, torch.arange(len(ids)), attend=None)
    layer = policy.head.layer
    with policy.hardware.autocast():
        logits = policy.causal_lm(input_ids=ids[None], use_cache=False).logits[0]
        is_linear = isinstance(layer, nn.Linear) and layer.in_features == hidden.shape[-1]
        if not is_linear or not _is_close(policy.head.logits(hidden), logits, policy.hardware):
            raise UserError(
                f"`base_model`: {type(policy.causal_lm).__name__} makes its logits in a way that rlcli does not "
                "reproduce, so its log-probs would be wrong. Use a model whose head is one linear layer."
            )
    return hidden


@torch.enable_grad()
def _try_packed(policy: Policy, kernel: Kernel, prompt: list[int], expected: Tensor) -> str:
    """Why the kernel cannot run this model. The text is empty if it can."""
    row = build_row([Segment(prompt, [FIRST, SECOND])], policy.hardware.device)
    embedded: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    try:
        with policy.causal_lm.get_input_embeddings().register_forward_hook(watch):
            hidden = policy.hidden_states(row.ids, row.positions, partial(row.attend, kernel))
        second = hidden[row.predictors[len(FIRST) :]]
        # A gradient shows any leak between completions exactly, however coarse the precision.
        [influence] = torch.autograd.grad(second[:, 0].sum(), embedded[0])
    except Exception as error:  # Models and kernels fail in their own ways.
        return first_line(error)
    if influence[0, row.predictors[1 : len(FIRST)]].any():
        return "it carries state along the row"
    return "" if _is_close(second, expected, policy.hardware) else "packing changes its output"


def _is_close(actual: Tensor, expected: Tensor, hardware: Hardware) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual.float() - expected.float()).norm() <= TOLERANCE[hardware.dtype] * expected.float().norm())
