"""The fake device: what it checks, what it counts, and the few calls that need a stand-in."""

import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trl.kernels import chunked_logprob

from rlcli.models import kernels
from rlcli.models.hardware import Hardware

aten = torch.ops.aten

# Real kernels refuse mixed types here, and fake ones do not.
NEED_ONE_TYPE = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.index_copy_, aten.index_put_, aten.index_add}


class FakeGpu(Hardware):
    memory_bytes = 80 * 2**30


class Allocations(TorchDispatchMode):
    """Counts the bytes of all storages on the device, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is aten._local_scalar_dense.default:
            return _made_up(args[0].dtype)
        takes_output_type = "dtype" in operator._overloadname
        if operator.overloadpacket in NEED_ONE_TYPE and not takes_output_type:
            found = {tensor.dtype for tensor in _tensors(args) if tensor.is_floating_point()}
            assert len(found) <= 1, f"{operator} got {found}"
        result = operator(*args, **(kwargs or {}))
        for tensor in _tensors(result):
            if tensor.is_cuda:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _made_up(dtype):
    return 0.5 if dtype.is_floating_point else 2


def _made_up_list(tensor):
    return torch.Tensor.tolist(tensor) if tensor.ndim == 0 else np.full(tensor.shape, _made_up(tensor.dtype)).tolist()


def _efficient_attention(query, key, value, mask, is_causal, scale, enable_gqa):
    """The kernel that a CUDA build chooses. A CPU build knows only the one that holds all the scores."""
    assert key.shape[1] == query.shape[1] and not enable_gqa
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    bias = None if mask is None else mask.to(dtype).expand(*query.shape[:2], -1, -1)
    states = query.to(dtype), key.to(dtype), value.to(dtype)
    return aten._scaled_dot_product_efficient_attention(*states, bias, True, is_causal=is_causal, scale=scale)[0]


@contextmanager
def fake_cuda():
    stand_ins = [
        mock.patch.object(FakeTensor, "tolist", _made_up_list),
        mock.patch.object(kernels, "scaled_dot_product_attention", _efficient_attention),
        mock.patch.object(kernels, "causal_lower_right", lambda *_: None),  # It is a flag to the kernel, not a tensor.
        # Triton's kernels work in place on a tile of logits.
        mock.patch.object(chunked_logprob, "_use_triton", lambda device: False),
        mock.patch.object(chunked_logprob, "_forward_tile", lambda *_, **__: None),
        mock.patch.object(chunked_logprob, "_backward_tile", lambda *_, **__: None),
        # These would start the driver.
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        mock.patch("torch.cuda.is_bf16_supported", lambda *_, **__: True),
        mock.patch("torch.cuda.get_device_capability", lambda *_: (9, 0)),
        mock.patch("torch.accelerator.synchronize"),
        mock.patch("torch.manual_seed"),
    ]
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(stand_in)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # The modes are per thread.
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(Allocations())
