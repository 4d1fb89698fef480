"""The layers of a hybrid model that carry a state along the tokens: short convolutions and the gated delta rule.

transformers calls each through a function in the model's module. We wrap those, so that a pass which brings a `Mixer`
decides where each sequence's state comes from. Every other pass runs as before.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlcli.models.attention import Convolve, Mixer, Scan
from rlcli.models.hardware import Hardware
from rlcli.models.rows import Row

CONVOLUTION, DELTA_RULE, DELTA_STEP = (
    "causal_conv1d_fn",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)
FUNCTIONS_BY_LAYER = {"conv": [CONVOLUTION], "linear_attention": [CONVOLUTION, DELTA_RULE, DELTA_STEP]}
TREE_CHUNK = 64  # Tokens that TRL's kernel takes at once.

# The delta rule over a whole row. Its inputs and its output are (tokens, heads, ...).
RowScan = Callable[[Scan, Sequence[Tensor], Row], Tensor]

_wrapped: set[ModuleType] = set()


def can_follow_rows(decoder: nn.Module, layer_type: str) -> bool:
    module = sys.modules[type(decoder).__module__]
    return layer_type in FUNCTIONS_BY_LAYER and all(hasattr(module, name) for name in FUNCTIONS_BY_LAYER[layer_type])


def wrap_recurrences(decoder: nn.Module) -> None:
    module: Any = sys.modules[type(decoder).__module__]
    if module in _wrapped:
        return
    _wrapped.add(module)
    if can_follow_rows(decoder, "conv"):
        setattr(module, CONVOLUTION, partial(_convolution, getattr(module, CONVOLUTION)))
    if can_follow_rows(decoder, "linear_attention"):
        setattr(module, DELTA_RULE, partial(_delta_rule, getattr(module, DELTA_RULE), getattr(module, DELTA_STEP)))


def _convolution(
    stock: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, mixer: Mixer | None = None, **options: Any
) -> Any:
    if mixer is None:
        return stock(inputs, weight, bias, **options)

    def convolve(states: Tensor) -> Tensor:
        outputs: Tensor = stock(states.mT, weight, bias, activation=options.get("activation"))
        return outputs.mT

    return mixer.convolve(convolve, inputs[0].T, weight.shape[-1] - 1).T[None]


def _delta_rule(in_chunks: Any, by_token: Any, *states: Tensor, mixer: Mixer | None = None, **options: Any) -> Any:
    if mixer is None:
        return in_chunks(*states, **options)

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Either function is `fla`'s kernel, if that is installed. Its step by token has no gradient."""
        query, key, value, decay, beta = inputs
        rule = by_token if query.shape[1] == 1 and not torch.is_grad_enabled() else in_chunks
        settings = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        output, state = rule(query, key, value, g=decay, beta=beta, **settings)
        return output, state

    inputs = [values[0] for values in (*states, options["g"], options["beta"])]
    return mixer.scan(scan, inputs)[None], None


def available_scans(hardware: Hardware) -> list[RowScan]:
    """Fastest first."""
    if hardware.device.type == "cuda" and hardware.dtype == torch.bfloat16:
        return [tree_scan, branch_by_branch_scan]
    return [branch_by_branch_scan]


def convolve_row(convolve: Convolve, inputs: Tensor, reach: int, row: Row) -> Tensor:
    """Each sequence is laid out behind the `reach` tokens that really come before it, or behind zeros."""
    sources, own = row.with_history(reach)
    outputs = convolve(pad(inputs, (0, 0, 0, 1)).index_select(0, sources)[None])
    return outputs[0].index_select(0, own)


def branch_by_branch_scan(scan: Scan, inputs: Sequence[Tensor], row: Row) -> Tensor:
    """Runs on any device: each branch, and then all that go on from it as one batch."""
    return _scan_branches(scan, inputs, row)[0]


def scan_with_path_states(scan: Scan, inputs: Sequence[Tensor], row: Row) -> tuple[Tensor, Tensor]:
    """The output, and the state at the end of each of the row's paths."""
    output, states = _scan_branches(scan, inputs, row)
    by_last_place = {branch.places[-1]: state for branch, state in zip(row.branches, states, strict=True)}
    return output, torch.stack([by_last_place[path[-1]] for path in row.paths])


def _scan_branches(scan: Scan, inputs: Sequence[Tensor], row: Row) -> tuple[Tensor, list[Tensor]]:
    """The output, and the state after each branch. Padding has no decay and writes nothing, so it changes no state."""
    lengths = [len(branch.places) for branch in row.branches]
    by_branch = [values.split(lengths) for values in inputs]
    children = defaultdict(list)
    for number, branch in enumerate(row.branches):
        children[branch.parent].append(number)
    roots = [(-1, [number]) for number in children.pop(-1)]

    outputs: dict[int, Tensor] = {}
    states: dict[int, Tensor] = {}
    for parent, numbers in [*roots, *sorted(children.items())]:
        batch = [pad_sequence([parts[number] for number in numbers], batch_first=True) for parts in by_branch]
        first_state = None if parent < 0 else torch.stack([states[parent]] * len(numbers))
        for number, output, state in zip(numbers, *scan(batch, first_state), strict=True):
            outputs[number], states[number] = output[: lengths[number]], state
    return torch.cat([outputs[number] for number in sorted(outputs)]), [states[number] for number in sorted(states)]


def tree_scan(scan: Scan, inputs: Sequence[Tensor], row: Row) -> Tensor:
    """TRL's Triton kernel, which takes all branches of one depth in one launch, with no padding."""
    from trl.kernels.tree_gated_delta_rule import tree_chunk_gated_delta_rule

    lengths, parents = [len(branch.places) for branch in row.branches], [branch.parent for branch in row.branches]
    depths: list[int] = []
    for parent in parents:
        depths.append(0 if parent < 0 else depths[parent] + 1)
    integers = partial(torch.tensor, dtype=torch.int32, device=row.ids.device)
    query, key, value, decay, beta = (values[None].contiguous() for values in inputs)
    output: Tensor = tree_chunk_gated_delta_rule(
        None,
        query,
        key,
        value,
        decay,
        beta,
        use_qk_l2norm_in_kernel=True,
        tree_cu_seqlens_q=integers([0, *accumulate(lengths)]),
        tree_segment_parents=integers(parents),
        tree_segment_depths=integers(depths),
        tree_level_sizes=[depths.count(depth) for depth in sorted(set(depths))],
        tree_n_chunks=sum(math.ceil(length / TREE_CHUNK) for length in lengths),
    )[0]
    return output[0]
