from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from rlcli.models.kernels import LayerOptions, sdpa_kernel, torch_varlen_kernel
from rlcli.models.row_mixer import Kernels, RowMixer
from rlcli.models.rows import Segment, Tokens, build_row
from rlcli.training.packing import blank_sample, cost, pack_pieces, row_length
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


def test_a_row_worked_by_hand():
    row = build_row([Segment([10, 11], [[20, 21, 22], [30], [40, 41]]), Segment([50], [[60, 61]])], CPU.device)
    assert row.ids.tolist() == [10, 11, 20, 21, 40, 50, 60]
    assert row.positions.tolist() == [0, 1, 2, 3, 2, 0, 1]
    assert row.targets.tolist() == [20, 21, 22, 30, 40, 41, 60, 61]
    assert row.predictors.tolist() == [1, 2, 3, 1, 1, 4, 5, 6]
    query_starts, key_starts, longest_query, longest_key = row.sequences.varlen_arguments
    assert query_starts.tolist() == [0, 2, 4, 5, 6, 7]
    assert key_starts.tolist() == [0, 2, 6, 9, 10, 12]
    assert row.ids[row.key_index].tolist() == [10, 11, 10, 11, 20, 21, 10, 11, 40, 50, 50, 60]
    assert (query_starts.dtype, longest_query, longest_key) == (torch.int32, 2, 4)


def test_ranks_get_similar_costs_even_from_one_group():
    for shape in ([(5, [40, 30, 20, 10, 40, 30, 20, 10])], [(5, [n, n]) for n in (60, 10, 30, 20, 40, 40)]):
        costs = [sum(map(cost, pack)) for pack in pack_pieces(groups_of(shape), budget=1000, ranks=2)]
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


@pytest.mark.parametrize("kernel", [sdpa_kernel, torch_varlen_kernel])
@given(shape=shapes, window=st.none() | st.integers(1, 12))
def test_each_completion_attends_to_its_prompt_and_itself(kernel, shape, window):
    groups = groups_of(shape)
    row = row_of(groups)
    query, key, value = (
        torch.randn(len(row.ids), h, 4, generator=torch.manual_seed(s)) for s, h in enumerate([4, 2, 2])
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "varlen_attn", varlen_as_documented)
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
