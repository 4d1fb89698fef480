"""The bytes that an update's element-wise work and casts read and write: all but products and attention.

Nothing can be compiled for the fake device. So a piece that would be counts as one kernel in each direction, which
reads its inputs and writes its outputs once. `benchmarks/counts.py` holds that against Inductor's own count.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_}
MOVE_NOTHING = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view, aten.lift_fresh}
ONLY_WRITE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.zero_, aten.fill_}
GATHER = {aten.index_select, aten.index, aten.embedding, aten.gather}


def size_of(*trees):
    """A broadcast tensor is read once."""
    tensors = [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]
    return sum(min(tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes()) for tensor in tensors)


class ElementwiseBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.by_operator = Counter()
        self._is_in_piece = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, kind = operator(*args, **(kwargs or {})), operator.overloadpacket
        is_elsewhere = kind in PRODUCTS or operator.namespace != "aten" or "attention" in kind.__name__
        if not (self._is_in_piece or is_elsewhere or operator.is_view or kind in MOVE_NOTHING):
            read = args
            if kind in ONLY_WRITE:
                read = ()
            elif kind in GATHER:
                read = result
            elif kind is aten.copy_:
                read = args[1:]
            self.by_operator[kind.__name__] += size_of(read, result)
        return result

    def as_one_kernel(self, function):
        counts = self

        class Piece(torch.autograd.Function):
            @staticmethod
            def forward(context, *inputs):
                if counts._is_in_piece:
                    return function(*inputs)
                with mock.patch.object(counts, "_is_in_piece", True):
                    outputs = function(*inputs)
                context.inputs = inputs
                counts.by_operator["fused"] += size_of(inputs, outputs)
                return outputs

            @staticmethod
            def backward(context, *of_outputs):
                needs = zip(context.inputs, context.needs_input_grad, strict=True)
                of_inputs = tuple(torch.empty_like(tensor) if is_needed else None for tensor, is_needed in needs)
                counts.by_operator["fused"] += size_of(of_outputs, context.inputs, of_inputs)
                return of_inputs

        return Piece.apply


@contextmanager
def counting_elementwise_bytes():
    counts = ElementwiseBytes()
    # CUDA has one kernel for SiLU's gradient, which a build without CUDA would make of six.
    silu = counts.as_one_kernel(aten.silu)
    with (
        counts,
        mock.patch("rlcli.models.fusion.compiled", counts.as_one_kernel),
        mock.patch("torch.nn.functional.silu", lambda states, inplace=False: silu(states)),
    ):
        yield counts.by_operator
