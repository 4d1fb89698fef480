"""A stand-in for CUDA graphs on a CPU, with their rules: a replay runs the recorded operators and no Python."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlcli.sampling.builtin.decoding import GPU_PACE

aten = torch.ops.aten

# The host needs their values, or the size of their result.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
INDEXING = {aten.index, aten.index_put, aten.index_put_}


def waits_for_the_device(operator, args, kwargs):
    if operator.overloadpacket in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return operator.overloadpacket in WAITING


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_a_view(operator):
    return operator.is_view or operator.overloadpacket is aten._unsafe_view


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self._undo = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_upload = operator is aten.lift_fresh.default and args[0].dim() > 0
        if is_upload or waits_for_the_device(operator, args, kwargs):
            raise RuntimeError(f"{operator} is not permitted when a stream is capturing")
        if is_a_view(operator):
            return operator(*args, **kwargs)
        written = [kwargs.get("out", args[0])] if operator._schema.is_mutable else []
        self._undo += [(tensor, tensor.clone()) for tensor in written]
        result = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, result))
        if not written:
            self._undo += [(tensor, torch.full_like(tensor, _unset(tensor))) for tensor in tensors_in(result)]
        return result

    def __exit__(self, *exception):
        """A capture runs no kernel. So it changes no tensor, and those that it makes hold nothing yet."""
        super().__exit__(*exception)
        for tensor, before in reversed(self._undo):
            tensor.copy_(before)


def _unset(tensor):
    return torch.nan if tensor.is_floating_point() else 0


@contextmanager
def _no_reading():
    """On a CPU, these reach no operator."""
    refuse = mock.Mock(side_effect=RuntimeError("reading is not permitted when a stream is capturing"))
    with mock.patch.multiple(torch.Tensor, tolist=refuse, numpy=refuse, cpu=refuse):
        yield


class TapeRecorder:
    """Each operator reads and writes the very tensors that it did when it was recorded, as a graph's kernels do."""

    def warm_up(self, step):
        return step()

    def record(self, step):
        with _no_reading(), _Tape() as tape:
            output = step()

        def replay():
            with torch.autocast("cpu", enabled=False):  # The casts are on the tape.
                for operator, args, kwargs, result in tape.calls:
                    for old, new in zip(tensors_in(result), tensors_in(operator(*args, **kwargs)), strict=True):
                        old.copy_(new)
            return output

        return replay


AS_ON_A_GPU = replace(GPU_PACE, recorder=TapeRecorder)
