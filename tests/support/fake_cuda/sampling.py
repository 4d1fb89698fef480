"""The built-in sampler on the fake device, and what its decoding asks of the host."""

from collections import Counter
from dataclasses import replace
from itertools import count
from unittest import mock

from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from rlcli.sampling.builtin.decoding import GPU_PACE, Decoding
from tests.support.batches import make_sampler, requests_for
from tests.support.recorders import aten, is_a_view, tensors_in, waits_for_the_device

NO_KERNEL = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._local_scalar_dense}


class Counts(TorchDispatchMode):
    """It also stands in for CUDA graphs: a replay is one launch of all the kernels that were recorded."""

    def __init__(self):
        super().__init__()
        self.totals = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        on_device = [tensor.is_cuda for tensor in tensors_in([args, result])] if operator.namespace != "prim" else []
        if any(on_device):
            if waits_for_the_device(operator, args, kwargs) or _is_blocking_copy(operator, args, kwargs, result):
                self.totals["syncs"] += 1
            if not is_a_view(operator) and operator.overloadpacket not in NO_KERNEL:
                self.totals.update(["launches", "kernels"])
        return result

    def warm_up(self, step):
        return step()

    def record(self, step):
        before = self.totals.copy()
        output = step()
        assert self.totals["syncs"] == before["syncs"], "a graph cannot hold a step that waits for the device"
        kernels, self.totals["kernels"] = self.totals["kernels"] - before["kernels"], before["kernels"]
        self.totals.update(["syncs", "graphs"])  # A capture begins with a sync.

        def replay():
            self.totals.update(launches=1, kernels=kernels)
            return output

        return replay


def _is_blocking_copy(operator, args, kwargs, result):
    """`torch.tensor` for a device makes one, and so does indexing with a list or with a tensor on the host."""
    if operator is aten.lift_fresh.default:
        return True
    if operator is aten._to_copy.default:
        return args[0].device != result.device and not kwargs.get("non_blocking")
    if operator is aten.copy_.default:
        return args[0].device != args[1].device and args[1].dim() > 0 and not any(args[2:])
    return any(not tensor.is_cuda and tensor.dim() > 0 for tensor in tensors_in(args))


class _EndsAt:
    """Completions end at these lengths, in the order in which they begin."""

    def __init__(self, lengths):
        self._lengths, self._by_completion = iter(lengths), {}

    def has_ended(self, ids):
        if len(ids) == 1:
            self._by_completion[id(ids)] = next(self._lengths)
        return len(ids) == self._by_completion[id(ids)]

    def stop_reason(self, ids):
        return "stop"


def sample(policy, config, prompt_length, lengths, pace, budget=None):
    """One completion of each length, in groups whose prompts share nothing."""
    size = config.trl.num_generations
    groups = [requests_for([2 + n] * prompt_length, size, seed=n) for n in range(1 + len(lengths) // size)]
    sampler = make_sampler(policy, config, _EndsAt(lengths), budget or 2**40, pace)
    sampler.sample([request for group in groups for request in group][: len(lengths)])


def count_sampling(policy, config, prompt_length, lengths, budget=None):
    """For each decoding step, with all prefills and captures: syncs, the host's launches and the device's kernels.

    Also the numbers of steps and of graphs. An operator that is no view counts as one kernel.
    """
    counts, steps, tolist, draw = Counts(), count(), FakeTensor.tolist, Decoding._draw

    def counted_tolist(tensor):
        counts.totals["syncs"] += tensor.is_cuda and tensor.dim() > 0
        return tolist(tensor)

    def counted_draw(*arguments):
        next(steps)
        return draw(*arguments)

    with (
        counts,
        mock.patch.object(FakeTensor, "tolist", counted_tolist),
        mock.patch.object(Decoding, "_draw", counted_draw),
    ):
        sample(policy, config, prompt_length, lengths, replace(GPU_PACE, recorder=lambda: counts), budget)
    total = next(steps)
    per_step = {name: counts.totals[name] / total for name in ("syncs", "launches", "kernels")}
    return per_step | {"steps": total, "graphs": counts.totals["graphs"]}
