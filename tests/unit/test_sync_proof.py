"""The verdicts on a weight sync, for servers whose answers are made up."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlcli.sampling.vllm.proof import ChecksumProof, GapCheck, OutOfSync, challenge, check_adapter_is_applied
from rlcli.sampling.vllm.standalone.rlcli_checksums import by_part, checksum


def matrix(seed, rows=8, dtype=torch.bfloat16):
    return torch.randn(rows, 16, generator=torch.Generator().manual_seed(seed)).to(dtype)


@given(st.integers(0, 10_000), st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_a_checksum_survives_fusing_sharding_and_padding_and_sees_the_smallest_change(seed, dtype):
    query, key = matrix(seed, 8, dtype), matrix(seed + 1, 4, dtype)
    names = [f"model.layers.0.self_attn.{name}.weight" for name in ("q_proj", "k_proj")]
    sent = by_part(zip(names, map(checksum, (query, key)), strict=True))

    def on_two_workers(query):
        fused = torch.cat([query, key, torch.zeros(4, 16, dtype=dtype)]).T
        return by_part(("lm.layers.0.self_attn.qkv_proj.weight", checksum(shard)) for shard in fused.chunk(2))

    assert on_two_workers(query) == sent
    bits = query.view(torch.int32 if dtype == torch.float32 else torch.int16)
    bits[0, 0] += 1
    bits[0, 1] -= 1
    assert on_two_workers(query) != sent


def test_a_replica_that_keeps_old_weights_is_named():
    proof, old, new = ChecksumProof(), {"a": 1, "b": 2}, {"a": 1, "b": 3}
    assert proof.judge(old, [old, old], version=0)
    with pytest.raises(OutOfSync, match="step 1: replica 1 holds other values in 1 of 2 parts, such as b"):
        proof.judge(new, [new, old], version=1)


def test_a_step_that_changes_nothing_in_16_bits_is_no_fault():
    proof, weights = ChecksumProof(), {"a": 1}
    assert all(proof.judge(weights, [weights], version) for version in range(3))
    assert not proof.has_changed


def test_parts_that_vllm_rewrites_neither_prove_nor_disprove():
    proof = ChecksumProof()
    assert not proof.judge({"plain": 1, "rewritten": 2}, [{"plain": 1, "rewritten": 9}], 0)
    assert not proof.judge({"plain": 1, "rewritten": 3}, [{"plain": 1, "rewritten": 8}], 1)
    assert proof.judge({"plain": 4, "rewritten": 5}, [{"plain": 4, "rewritten": 7}], 2)
    with pytest.raises(OutOfSync, match="such as plain"):
        proof.judge({"plain": 6, "rewritten": 6}, [{"plain": 4, "rewritten": 7}], 3)


def test_a_server_without_checksums_proves_nothing():
    proof = ChecksumProof()
    assert [proof.judge({"a": value}, [], value) for value in (1, 2)] == [False, False]


def test_checksums_that_cannot_be_read_for_once_leave_the_verdict_to_the_challenge():
    proof = ChecksumProof()
    assert proof.judge({"a": 1}, [{"a": 1}], 0)
    assert not proof.judge({"a": 2}, [], 1)
    with pytest.raises(OutOfSync, match="step 2"):
        proof.judge({"a": 3}, [{"a": 2}], 2)


def test_an_adapter_whose_names_fit_no_layer_is_refused():
    check_adapter_is_applied({"a": 5, "b": 0}, [{"a": 6, "b": 0}], 0)
    with pytest.raises(OutOfSync, match="applies no adapter in 1 of 2 parts, such as a"):
        check_adapter_is_applied({"a": 5, "b": 0}, [{"a": 0, "b": 0}], 0)


def test_a_challenge_changes_a_copy_and_draws_none_of_the_runs_random_numbers():
    weights, state = torch.zeros(4, 16), torch.get_rng_state()
    assert challenge(weights).abs().mean() > 0.01
    assert not weights.any()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("fine", "stale"), [([1e-5, 9e-4], 2e-3), ([0], math.nan)])
def test_in_float32_a_gap_is_judged_against_the_runs_own_noise(fine, stale):
    check = GapCheck()
    for version, gap in enumerate(fine):
        check.judge(gap, version, is_float32=True)
    with pytest.raises(OutOfSync, match="not running the weights of step 9"):
        check.judge(stale, 9, is_float32=True)


def test_in_16_bits_a_growing_gap_warns_once_and_ends_no_run(caplog):
    check = GapCheck()
    for version, gap in enumerate([0.02, 0.06, 0.2, 0.3]):
        check.judge(gap, version, is_float32=False)
    assert ["weights of step 2" in message for message in caplog.messages] == [True]


def test_a_wrong_model_does_not_become_the_noise_floor():
    with pytest.raises(OutOfSync, match="Before any training"):
        GapCheck().judge(0.5, 0, is_float32=False)
