"""Find out by trying whether a model can take the fast path, so that no unknown one is quietly miscomputed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from rlcli.data.processor import Processor, sample_image
from rlcli.models.anatomy import decoder_of, placeholder_ids
from rlcli.models.attention import use_own_attention
from rlcli.models.hardware import Hardware
from rlcli.models.kernels import Kernel
from rlcli.models.policy import Policy
from rlcli.models.recurrence import available_scans, can_follow_rows, wrap_recurrences
from rlcli.models.row_mixer import Kernels
from rlcli.models.rows import Row, Segment, Tokens, build_row
from rlcli.system.errors import UserError, first_line

log = logging.getLogger(__name__)

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.15}  # Relative. Leaves room for TF32.
GRADIENT_ALLOWANCE = 2  # A gradient has been rounded on the way forward and on the way back.
FIRST, SECOND = [41, 7, 19, 29], [13, 31, 43, 17]  # Two completions of one prompt.
# torch chooses among its CUDA kernels by length, with a step at 128, and the probe must meet the one that trains.
GPU_PROMPT_LENGTH, CPU_PROMPT_LENGTH = 200, 4

COST_OF_FALLBACK = (
    "So a prompt is computed again for each of its completions, the built-in sampler takes one prompt at a time, "
    "and `context_parallel_size` must be 1"
)


def recurrent_layers(config: PreTrainedConfig) -> set[str]:
    """The kinds of layer that make a model a hybrid."""
    return set(getattr(config.get_text_config(), "layer_types", None) or []) - ATTENTION_LAYERS


def unpackable_layers(model: Any) -> list[str]:
    return sorted(kind for kind in recurrent_layers(model.config) if not can_follow_rows(decoder_of(model), kind))


def choose_kernels(
    model: Any, hardware: Hardware, attention_kernels: Sequence[Kernel], processor: Processor | None, compiles: bool
) -> Kernels | None:
    """The first that reproduce the stock model, if any. `model` is a copy to experiment on."""
    if processor is None:
        return _first_that_fit(model, hardware, attention_kernels, compiles)
    with _refusing_images(model):
        inputs = processor.inputs(f"Look: {processor.placeholder} What is it?", [sample_image()])
        expected = _stock_states(model, hardware, inputs)
    kernels = _first_that_fit(model, hardware, attention_kernels, compiles)
    with _refusing_images(model):
        _check_image(Policy(model, hardware, kernels, processor=processor), inputs["input_ids"][0].tolist(), expected)
    return kernels


def _first_that_fit(
    model: Any, hardware: Hardware, attention_kernels: Sequence[Kernel], compiles: bool
) -> Kernels | None:
    segment, decoder = _probe_text(model.config, hardware), decoder_of(model)
    stock, stock_attention = Policy(model, hardware, None), decoder.config._attn_implementation
    _check_head(stock, segment.prompt)
    if unpackable := unpackable_layers(model):
        obstacle = f"its `{unpackable[0]}` layers cannot keep sequences apart"
    else:
        alone = build_row([Segment(segment.prompt, segment.completions[1:])], hardware.device)
        expected = _trace(stock, alone)
        use_own_attention(decoder)
        wrap_recurrences(decoder)
        scans = available_scans(hardware)
        if "linear_attention" not in recurrent_layers(model.config):
            scans = scans[-1:]
        candidates = [Kernels(*pair) for pair in product(attention_kernels, scans)]
        for kernels in candidates:
            if not (obstacle := _try_packed(Policy(model, hardware, kernels), segment, *expected)):
                return _with_fusion(model, hardware, kernels, compiles, segment, expected)
            if kernels is not candidates[-1]:
                names = [kernels.attention.__name__, *([kernels.scan.__name__] if len(scans) > 1 else [])]
                log.info(f"Not using {' with '.join(names)}: {obstacle}.")
        decoder.set_attn_implementation(stock_attention)
    log.info(f"{type(model).__name__} runs one rollout per row, as {obstacle}. {COST_OF_FALLBACK}.")
    return None


def _with_fusion(
    model: Any, hardware: Hardware, kernels: Kernels, compiles: bool, segment: Segment, expected: tuple[Tensor, Tensor]
) -> Kernels:
    """As much of it as runs here and changes nothing."""
    fused = replace(kernels, fuses=True)
    if _try_packed(Policy(model, hardware, fused), segment, *expected):
        log.info(f"Not fusing the layers of {type(model).__name__}, as that would change its output.")
        return kernels
    if not compiles:
        return fused
    compiled = replace(fused, compiles=True)
    if obstacle := _try_packed(Policy(model, hardware, compiled), segment, *expected):
        log.info(f"Not using torch.compile, so updates are slower: {obstacle}.")
        return fused
    return compiled


def _probe_text(config: PreTrainedConfig, hardware: Hardware) -> Segment:
    text_config = config.get_text_config()
    length = CPU_PROMPT_LENGTH if hardware.device.type == "cpu" else GPU_PROMPT_LENGTH
    if positions := getattr(text_config, "max_position_embeddings", None):
        length = min(length, positions - len(SECOND))
    # The padding token's embedding may be all zeros, which a norm's gradient blows up.
    special = {*placeholder_ids(config), getattr(text_config, "pad_token_id", None)}
    usable = [token for token in range(min(text_config.vocab_size, 64)) if token not in special]
    prompt = [5 + (6 + 12 * place) % 43 for place in range(length)]
    prompt, first, second = ([usable[token % len(usable)] for token in tokens] for tokens in (prompt, FIRST, SECOND))
    return Segment(prompt, [first, second])


@torch.no_grad()
def _check_head(policy: Policy, tokens: Sequence[int]) -> None:
    """Our head must turn the decoder's states into the model's own logits."""
    ids, layer = torch.tensor(tokens, device=policy.hardware.device), policy.head.layer
    hidden = policy.hidden_states(Tokens(ids, torch.arange(len(ids))), mixer=None)
    with policy.hardware.autocast():
        logits = policy.causal_lm(input_ids=ids[None], use_cache=False).logits[0]
        is_linear = isinstance(layer, nn.Linear) and layer.in_features == hidden.shape[-1]
        if not is_linear or not _is_close(policy.head.logits(hidden), logits, policy.hardware):
            raise UserError(
                f"`base_model`: {type(policy.causal_lm).__name__} makes its logits in a way that rlcli does not "
                "reproduce, so its log-probs would be wrong. Use a model whose head is one linear layer."
            )


@torch.enable_grad()
def _trace(policy: Policy, row: Row) -> tuple[Tensor, Tensor]:
    """The states that predict the row's last completion, and their gradient for the embedding of each token."""
    embedded: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    tokens = policy.tokens_of(row)
    with policy.causal_lm.get_input_embeddings().register_forward_hook(watch), policy.fused():
        hidden = policy.run_row(row, tokens)[0][0]
    states = hidden[row.predictors[-len(SECOND) :]]
    [influence] = torch.autograd.grad(states[:, ::2].sum(), embedded[0])
    return states.detach(), influence[0]


def _try_packed(policy: Policy, segment: Segment, expected_states: Tensor, expected_influence: Tensor) -> str:
    """Why the policy's kernels cannot run this model. The text is empty if they can."""
    # Another prompt with the same start comes first, so that the tree forks twice.
    half = len(segment.prompt) // 2
    other = Segment(segment.prompt[:half], [segment.completions[0]])
    try:
        row = build_row([other, segment._replace(joins_previous=True)], policy.hardware.device)
        states, influence = _trace(policy, row)
    except Exception as error:  # Models and kernels fail in their own ways.
        return first_line(error)
    is_on_path = torch.zeros(len(row.ids), dtype=torch.bool, device=influence.device)
    is_on_path[row.paths[-1]] = True
    # A gradient shows any leak between completions exactly, however coarse the precision.
    if influence[~is_on_path].any():
        return "it carries state along the row"
    if not _is_close(states, expected_states, policy.hardware):
        return "packing changes its output"
    if not _is_close(influence[is_on_path], expected_influence, policy.hardware, GRADIENT_ALLOWANCE):
        return "packing changes its gradients"
    return ""


@torch.no_grad()
def _stock_states(model: Any, hardware: Hardware, inputs: Any) -> Tensor:
    states: list[Tensor] = []
    hook = decoder_of(model).register_forward_hook(lambda decoder, args, output: states.append(output[0][0]))
    with hook, hardware.autocast():
        model.eval()(**inputs.to(hardware.device), use_cache=False)
    return states[0]


@torch.no_grad()
def _check_image(policy: Policy, ids: list[int], expected: Tensor) -> None:
    row = build_row([Segment(ids, [], [sample_image()])], policy.hardware.device)
    tokens = policy.tokens_of(row)
    if not _is_close(policy.hidden_states(tokens, policy.mixer_for(row, tokens)), expected, policy.hardware):
        raise ValueError("it reads them in a way that rlcli does not reproduce")


@contextmanager
def _refusing_images(model: Any) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Models fail in their own ways.
        raise UserError(
            f"`base_model`: {type(model).__name__} cannot be trained on images: {first_line(error)}. "
            "Check `processor_kwargs`, or use one of the models in docs/models.md."
        ) from None


def _is_close(actual: Tensor, expected: Tensor, hardware: Hardware, allowance: float = 1) -> bool:
    if actual.shape != expected.shape:
        return False
    limit = allowance * TOLERANCE[hardware.dtype] * expected.float().norm()
    return bool((actual.float() - expected.float()).norm() <= limit)
