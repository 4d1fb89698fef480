import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from rlcli.models import kernels
from rlcli.models.hardware import Hardware
from rlcli.models.kernels import LayerOptions, sdpa_kernel, torch_varlen_kernel
from rlcli.models.row_mixer import Kernels, RowMixer
from rlcli.models.rows import Segment, Tokens, build_row
from rlcli.models.sinks import sink_attention
from rlcli.training.micro_batch import make_micro_batch
from rlcli.training.packing import blank_sample, pack_pieces
from rlcli.types import ModelInput
from tests.support.batches import CPU

shapes = st.lists(
    st.tuples(st.integers(1, 9), st.lists(st.integers(1, 9), min_size=1, max_size=4)), min_size=1, max_size=4
)


def groups_of(shape):
    """Groups whose tokens are all different."""
    ids = iter(range(10_000))

    def take(count):
        return [next(ids) for _ in range(count)]

    def piece(prompt, lengths):
        return [replace(blank_sample(0, length), prompt=prompt, ids=take(length)) for length in lengths]

    return [piece(ModelInput(take(length)), lengths) for length, lengths in shape]


def row_of(pieces):
    return build_row([Segment(piece[0].prompt.ids, [sample.ids for sample in piece]) for piece in pieces], CPU.device)


def row_length(piece):
    return len(piece[0].prompt.ids) + sum(len(sample.ids) - 1 for sample in piece)


def test_a_row_worked_by_hand():
    segments = [Segment([10, 11], [[20, 21, 22], [30], [40, 41]]), Segment([10, 50], [[60, 61]], joins_previous=True)]
    row = build_row([*segments, Segment([10], [[70]])], CPU.device)
    assert row.ids.tolist() == [10, 11, 20, 21, 40, 50, 60, 10]
    assert row.positions.tolist() == [0, 1, 2, 3, 2, 1, 2, 0]
    assert row.targets.tolist() == [20, 21, 22, 30, 40, 41, 60, 61, 70]
    assert row.predictors.tolist() == [1, 2, 3, 1, 1, 4, 5, 6, 7]
    query_starts, key_starts, longest_query, longest_key = row.sequences.varlen_arguments
    assert query_starts.tolist() == [0, 4, 5, 7, 8]
    assert key_starts.tolist() == [0, 4, 7, 10, 11]
    assert row.ids[row.key_index].tolist() == [10, 11, 20, 21, 10, 11, 40, 10, 50, 60, 10]
    assert (query_starts.dtype, longest_query, longest_key) == (torch.int32, 4, 4)
    branches = [(row.ids[places].tolist(), parent) for places, parent in row.branches]
    assert branches == [([10], -1), ([11], 0), ([20, 21], 1), ([40], 1), ([50, 60], 0), ([10], -1)]


def test_ranks_get_similar_costs_even_from_one_group():
    for shape in ([(5, [40, 30, 20, 10, 40, 30, 20, 10])], [(5, [n, n]) for n in (60, 10, 30, 20, 40, 40)]):
        costs = [sum(map(row_length, pack)) for pack in pack_pieces(groups_of(shape), budget=1000, ranks=2)]
        assert len(costs) == 2
        assert min(costs) > 0.9 * max(costs)


@given(shapes, st.integers(0, 60), st.integers(1, 3))
def test_every_sample_is_packed_once_with_its_prompt_and_within_the_budget(shape, budget, ranks):
    groups = groups_of(shape)
    packs = pack_pieces(groups, budget, ranks)
    assert len(packs) % ranks == 0

    def pairs(groups):
        return sorted((sample.prompt.ids, sample.ids) for group in groups for sample in group)

    assert pairs(group for pack in packs for group in pack) == pairs(groups)
    for pack in filter(None, packs):
        assert len(row_of(pack).ids) == sum(map(row_length, pack))
        assert len(row_of(pack).ids) <= budget or len(pairs(pack)) == 1
    if ranks == 1 and budget >= max(map(row_length, groups)):
        assert sum(map(len, packs)) == len(groups), "a prompt was repeated without need"


def varlen_as_documented(query, key, value, query_starts, key_starts, max_query, max_key, *, scale, window_size):
    """The GPU kernels' contract, one query at a time: the window counts back from the end of the keys."""
    left, right = window_size
    outputs = []
    for sequence in range(len(query_starts) - 1):
        (q_start, q_end), (k_start, k_end) = (s[sequence : sequence + 2].tolist() for s in (query_starts, key_starts))
        assert q_end - q_start <= max_query
        assert k_end - k_start <= max_key
        for place in range(q_start, q_end):
            own = k_end - (q_end - place)
            seen = slice(k_start if left < 0 else max(k_start, own - left), own + right + 1)
            weights = (torch.einsum("hd,khd->hk", query[place], key[seen]) * scale).softmax(-1)
            outputs.append(torch.einsum("hk,khd->hd", weights, value[seen]))
    return torch.stack(outputs)


@pytest.mark.parametrize(
    "kernel",
    [
        sdpa_kernel,
        torch_varlen_kernel,
        kernels.flash_attn_kernel,
        kernels.flash_attn_3_kernel,
        kernels.flash_attn_4_kernel,
    ],
)
@given(shape=shapes, window=st.none() | st.integers(1, 12))
def test_each_completion_attends_to_its_prompt_and_itself(kernel, shape, window):
    groups = groups_of(shape)
    row = row_of(groups)
    query, key, value = (
        torch.randn(len(row.ids), h, 4, generator=torch.manual_seed(s)) for s, h in enumerate([4, 2, 2])
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "varlen_attn", varlen_as_documented)
        for version, module in enumerate(["flash_attn", "flash_attn_interface", "flash_attn.cute"], start=2):
            patch.setitem(sys.modules, module, varlen_of_flash_attn(version))
        actual = RowMixer(row, Tokens(row.ids, row.positions), Kernels(kernel)).attend(
            None, query, key, value, LayerOptions(0.4, window)
        )

    for group in groups:
        for sample in group:
            places = [row.ids.tolist().index(token) for token in sample.prompt.ids + sample.ids[:-1]]
            mask = torch.ones(len(places), len(places), dtype=torch.bool).tril().triu(1 - (window or 99))
            alone = (states[places].transpose(0, 1) for states in (query, key, value))
            expected = scaled_dot_product_attention(*alone, mask, scale=0.4, enable_gqa=True).transpose(0, 1)
            torch.testing.assert_close(actual[places], expected, atol=1e-5, rtol=0)


def varlen_of_flash_attn(version):
    """The function of that package, with the arguments that its source names."""

    def attention(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, **settings):
        left, right = settings.pop("window_size")
        assert settings == {"causal": True, "softcap": 0.0}
        assert version < 4 or -1 not in (left, right)
        assert version == 4 or None not in (left, right)
        k, v = (states.repeat_interleave(2, dim=1) for states in (k, v))
        layout, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (-1 if left is None else left, 0)
        output = varlen_as_documented(q, k, v, *layout, scale=softmax_scale, window_size=window)
        return (output, None) if version == 4 else output

    return SimpleNamespace(flash_attn_varlen_func=attention)


@pytest.mark.parametrize(
    ("installed", "capability", "expected"),
    [
        ([], 9, []),
        (["flash-attn", "flash-attn-3", "flash-attn-4"], 8, [kernels.flash_attn_kernel]),
        (["flash-attn", "flash-attn-3"], 9, [kernels.flash_attn_3_kernel, kernels.flash_attn_kernel]),
        (["flash-attn-3", "flash-attn-4"], 10, [kernels.flash_attn_4_kernel]),
    ],
)
def test_the_newest_flash_attention_that_suits_the_gpu_is_tried_first(
    installed, capability, expected, tmp_path, monkeypatch
):
    for name in installed:
        (folder := tmp_path / f"{name.replace('-', '_')}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    gpu = Hardware(torch.device("cuda"), torch.bfloat16)
    assert kernels.available_kernels(gpu, allow_flash=True) == [*expected, torch_varlen_kernel, sdpa_kernel]


def plain_attention(query, key, value, is_seen, sinks):
    """One whole sequence. Tensors are (tokens, heads, head size)."""
    key, value = (states.repeat_interleave(2, dim=1) for states in (key, value))
    weights = (0.4 * torch.einsum("qhd,khd->hqk", query, key)).exp() * is_seen
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


@pytest.mark.parametrize("multiple_of", [None, 16])
@given(shape=shapes, chunk=st.none() | st.integers(1, 9), has_sinks=st.booleans(), value_size=st.sampled_from([2, 4]))
def test_chunks_sinks_and_narrow_values_give_plain_attention(multiple_of, shape, chunk, has_sinks, value_size):
    groups = groups_of(shape)
    row = make_micro_batch(groups, torch.device("cpu"), multiple_of).row
    torch.manual_seed(0)
    query, key, value = (torch.randn(len(row.ids), *sizes) for sizes in ((4, 4), (2, 4), (2, value_size)))
    sinks = torch.randn(4) if has_sinks else None
    mixer = RowMixer(row, Tokens(row.ids, row.positions), Kernels(sdpa_kernel))
    actual = mixer.attend(None, query, key, value, LayerOptions(0.4, chunk=chunk, sinks=sinks))

    for sample in (sample for group in groups for sample in group):
        places = [row.ids.tolist().index(token) for token in sample.prompt.ids + sample.ids[:-1]]
        chunks = torch.arange(len(places)) // (chunk or 999)
        is_seen = (chunks[:, None] == chunks).tril()
        expected = plain_attention(query[places], key[places], value[places], is_seen, sinks)
        torch.testing.assert_close(actual[places], expected, atol=1e-5, rtol=0)


class CpuFlash:
    """Torch's flash kernel for a CPU, which like the GPU's gives an lse, and takes it back for its backward pass."""

    def forward(self, *states):
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*map(self.batched, states), 0.0, True)
        return output[0].transpose(0, 1), lse[0].T

    def backward(self, *tensors):
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return [gradient[0].transpose(0, 1) for gradient in backward(*map(self.batched, tensors), 0.0, True)]

    def batched(self, states):
        return states.transpose(0, 1)[None]


def test_a_flash_kernel_that_knows_no_sinks_gives_their_exact_gradients():
    torch.manual_seed(0)
    inputs = [torch.randn(*sizes, requires_grad=True) for sizes in ((9, 4, 16), (9, 2, 16), (9, 2, 16), (4,))]
    query, key, value, sinks = inputs
    actual = sink_attention(CpuFlash(), query, key, value, sinks)
    expected = plain_attention(query * 0.25 / 0.4, key, value, torch.ones(9, 9).tril(), sinks)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in (actual, expected)))
