"""Cheaper norms, rotary embeddings (RoPE) and gated MLPs (SwiGLU), for passes over whole rows.

Between the matrix products, plain PyTorch reads and writes every activation many times. torch.compile turns each of
these three pieces into one kernel. They are small, so they compile in seconds and for all lengths at once, and the
code that is compiled is the model's own. The pieces are swapped in for a pass and out again, so sampling and saving
meet the stock model.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from rlcli.models.anatomy import decoder_blocks, decoder_of, fused_experts
from rlcli.models.recomputing import recomputable

ROTATION = "apply_rotary_pos_emb"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# Each width, type and need of gradients is compiled once. Past this limit, torch would run a piece unfused.
MOST_VARIANTS = 64


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Otherwise timings choose among kernels that round differently, and a resumed run would not repeat its bits.
    return torch.compile(function, dynamic=True, options={"deterministic": True})


class Fusion:
    def __init__(self, model: Any, compiles: bool) -> None:
        """Without `compiles` no kernel changes, but the pieces still keep less, and the last MLP skips tokens."""
        self._compiles = compiles
        self._last_block = decoder_blocks(model)[-1]
        self._predicting: Tensor | None = None
        decoder = decoder_of(model)
        layers = [layer for layer in decoder.modules() if "forward" not in vars(layer)]
        self._mlps = list(filter(_is_gated_mlp, layers))
        self._norms = [layer for layer in layers if type(layer).__name__.endswith("RMSNorm")]
        self._source = sys.modules[type(decoder).__module__]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """It must span the backward pass too, in which gradient checkpointing runs the blocks again."""
        with ExitStack() as stack:
            stack.enter_context(self._last_block.register_forward_pre_hook(self._note_predicting, with_kwargs=True))
            for mlp in self._mlps:
                forward = self._last_mlp if mlp in self._last_block.children() else self._mlp
                stack.enter_context(_replaced(mlp, "forward", partial(forward, mlp)))
            for norm in self._norms:
                stack.enter_context(_replaced(norm, "forward", partial(self._norm, norm)))
            if self._compiles:
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS))
                if rotate := getattr(self._source, ROTATION, None):
                    stack.enter_context(_replaced(self._source, ROTATION, compiled(rotate)))
            yield

    def _note_predicting(self, block: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        self._predicting = kwargs.get("predicting")

    def _last_mlp(self, mlp: Any, states: Tensor) -> Tensor:
        """No later layer attends to its output, so a token that predicts nothing has no use for it."""
        if self._predicting is None:
            return self._mlp(mlp, states)
        output = self._mlp(mlp, states.index_select(-2, self._predicting))
        return output.new_zeros(states.shape).index_copy_(-2, self._predicting, output)

    def _mlp(self, mlp: Any, states: Tensor) -> Tensor:
        gated = compiled(_gated) if self._compiles else _gated_keeping_less
        product = _kept_or_recomputed(partial(gated, mlp.act_fn), mlp.gate_proj(states), mlp.up_proj(states))
        output: Tensor = mlp.down_proj(product)
        return output

    def _norm(self, norm: Any, states: Tensor, *args: Any, **kwargs: Any) -> Any:
        forward = compiled(type(norm).forward) if self._compiles else type(norm).forward
        # A unit of FSDP has its weights only while it runs, and a norm with further inputs has further outputs.
        if isinstance(norm, FSDPModule) or args or kwargs:
            return forward(norm, states, *args, **kwargs)
        return _kept_or_recomputed(partial(forward, norm), states)


def _kept_or_recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Beside a CPU's matrix products, a further pass over memory costs next to nothing. On a GPU it would."""
    return recomputable(function, *inputs) if inputs[0].is_cpu else function(*inputs)


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _gated_keeping_less(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    """It keeps only what the compiled kernel does, so the plan's memory holds for both."""
    return recomputable(activation, gate) * up


def fuses_all_mlps(model: Any) -> bool:
    blocks = decoder_blocks(model)
    return not fused_experts(model) and all(any(map(_is_gated_mlp, block.children())) for block in blocks)


def _is_gated_mlp(layer: Any) -> bool:
    """Some with these parts also clamp, scale or thin out. So its code is tried, with functions for its projections."""
    if dict(layer.named_children()).keys() != {*PROJECTIONS, "act_fn"} or list(layer.act_fn.parameters()):
        return False
    trial = copy.copy(layer)
    trial._modules = layer._modules | dict(
        zip(PROJECTIONS, (nn.Identity(), nn.Tanhshrink(), nn.Softshrink()), strict=True)
    )
    states = torch.linspace(-300, 300, 2401)[None, None]
    expected = trial.down_proj(_gated(layer.act_fn, states, trial.up_proj(states)))
    try:
        return torch.equal(trial.forward(states), expected)
    except Exception:  # Models fail in their own ways.
        return False


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
