"""Faster matrix products on a CPU, with the same precision.

In float32 they go through oneDNN, which ships with torch: the default, MKL, is slow for a few rows, and leaves AVX-512
unused on AMD's processors. In bfloat16, a processor without that type is 5 to 50 times faster if it multiplies in
float32 and rounds the result. Where neither would pay, everything here falls back to torch's own products.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from rlcli.models.hardware import Hardware

CAPABILITY = torch.backends.cpu.get_cpu_capability() if hasattr(torch.ops.mkldnn, "_linear_pointwise") else None
HAS_BFLOAT16 = bool(CAPABILITY and torch.ops.mkldnn._is_mkldnn_bf16_supported())
NARROWEST_MODEL, SMALLEST_SIDE = 256, 32  # Below these, the calls cost more than they save.
USUAL_ROWS = 16
OUTPUTS_PER_BLOCK = 64

aten = torch.ops.aten
PRODUCTS = aten.mm.default, aten.mm.out, aten.addmm.default, aten.addmm_.default


def frozen_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """For many products with one weight, and no gradient. It may hold a copy, laid out for the kernel."""
    if not _suits(weight):
        return lambda inputs: linear(inputs, weight, bias)
    if CAPABILITY not in ("AVX2", "AVX512"):
        return lambda inputs: _in_blocks(inputs, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    return lambda inputs: _linear(inputs, packed, bias)


def _in_blocks(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a few rows, MKL is faster on a batch of narrow blocks of the weight than on the whole."""
    rows = inputs.flatten(0, -2)
    if len(rows) > 2 * USUAL_ROWS or len(weight) % OUTPUTS_PER_BLOCK:
        return linear(inputs, weight, bias)
    blocks = weight.unflatten(0, (-1, OUTPUTS_PER_BLOCK))
    by_block = torch.bmm(rows.expand(len(blocks), -1, -1), blocks.mT)
    output = by_block.transpose(0, 1).reshape(*inputs.shape[:-1], len(weight))
    return output if bias is None else output.add_(bias)


def fast_products(hardware: Hardware, width: int) -> AbstractContextManager[Any]:
    """Within this, large products take the faster way, in backward passes too."""
    if hardware.device.type != "cpu" or width < NARROWEST_MODEL:
        return nullcontext()
    if hardware.dtype == torch.bfloat16:
        return nullcontext() if HAS_BFLOAT16 else _Widening()  # type: ignore[no-untyped-call]
    return _Rerouting() if CAPABILITY == "AVX512" else nullcontext()  # type: ignore[no-untyped-call]


class _ProductMode(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would stand aside. What it compiles here has no products."""
        return True


class _Widening(_ProductMode):
    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        is_product = operation in (*PRODUCTS, aten.bmm.default)
        if not is_product or types or options.keys() - {"out"} or arguments[0].dtype != torch.bfloat16:
            return operation(*arguments, **options)
        product = operation.overloadpacket(*(matrix.float() for matrix in arguments))
        if operation is aten.addmm_.default:
            return arguments[0].copy_(product)
        return options["out"].copy_(product) if options else product.bfloat16()


class _Rerouting(_ProductMode):
    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if operation not in PRODUCTS or types or options.keys() - {"out"} or not all(map(_suits, arguments[-2:])):
            return operation(*arguments, **options)
        product = _linear(arguments[-2], arguments[-1].T, None)
        if operation is aten.mm.default:
            return product
        if operation is aten.mm.out:
            return options["out"].copy_(product)
        return arguments[0].add_(product) if operation is aten.addmm_.default else product.add_(arguments[0])


def _suits(matrix: Tensor) -> bool:
    return matrix.is_cpu and matrix.dtype == torch.float32 and min(matrix.shape) >= SMALLEST_SIDE


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not weight.is_mkldnn and not weight.is_contiguous() and not weight.T.is_contiguous():
        weight = weight.contiguous()  # Other strides take a reference kernel.
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output
