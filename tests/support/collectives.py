"""Count what FSDP sends between processes, as the operators that reach torch's process groups."""

from collections import Counter

from torch.distributed import ProcessGroup
from torch.utils._python_dispatch import TorchDispatchMode


class Collectives(TorchDispatchMode):
    """Sizes are those of the whole tensor: a gather's result, or a reduction's input."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        match operator.name():
            case "c10d::_allgather_base_":
                self._count("gather", arguments[0], arguments[2])
            case "c10d::_reduce_scatter_base_":
                self._count("reduce_scatter", arguments[1], arguments[2])
            case "c10d::allreduce_":
                self._count("all_reduce", arguments[0][0], arguments[1])
        return operator(*arguments, **(options or {}))

    def _count(self, kind, tensor, group):
        # Newer versions of torch gather pickled objects, such as metrics, with the same operator.
        if tensor.is_floating_point() and ProcessGroup.unbox(group).size() > 1:
            self.counts.update({f"{kind}s": 1, f"{kind}_bytes": tensor.nbytes})
