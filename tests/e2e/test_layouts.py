"""The same rollouts give the same gradient on any number of real processes, however they are arranged."""

import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from rlcli.system import network
from tests.support.batches import LORA
from tests.support.layout_worker import run_case
from tests.support.plain import relative_error
from tests.support.published import MODELS, MULTIMODAL
from tests.support.runs import ROOT
from tests.support.tiny import IS_OLDEST_TRANSFORMERS

SHARDED = {"fsdp_config": {}}
FRUGAL = {"fsdp_config": {"offload_params": True, "activation_checkpointing": True, "reshard_after_forward": False}}

# The tiny models have 4 query heads and 2 key-value heads.
LAYOUTS = {
    "2 replicated": (2, {}),
    "2 sharded": (2, SHARDED),
    "2 context": (2, {"context_parallel_size": 2} | FRUGAL),
    "3 sharded": (3, FRUGAL),
    "3 context": (3, {"context_parallel_size": 3}),
    "4 context": (4, {"context_parallel_size": 4} | SHARDED),
    "2 context x 2 sharded": (4, {"context_parallel_size": 2} | SHARDED),
    "2 replicated x 2 sharded": (4, {"dp_replicate_size": 2, "dp_shard_size": 2}),
}
EVERYWHERE = {
    "full grpo": {},
    "full gdpo": {"keys": {"rl": "gdpo", "trl": {"loss_type": "grpo"}}},
    "lora grpo": {"keys": LORA | {"trl": {"loss_type": "dr_grpo"}}},
    "lora gdpo": {"keys": LORA | {"rl": "gdpo", "trl": {"loss_type": "bnpo"}}},
    "one rollout": {"unmasked": 1},
    "all masked": {"unmasked": 0, "keys": LORA},
}
SPECIAL = {
    "windows and caps": {"model": "gemma2"},
    "nine heads": {"shape": {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}},
    "experts": {"model": "qwen3_moe", "keys": LORA},
    "adapted head": {"model": "qwen3", "keys": LORA | {"lora_modules_to_save": ["lm_head"]}},
    "adafactor": {"keys": {"optimizer": "adafactor", "learning_rate": 0.01}},
    "clipped iterations": {"keys": {"max_grad_norm": 0.1, "trl": {"num_iterations": 2, "epsilon": 0.05}}},
    "qlora": {"keys": LORA | {"adapter": "qlora"}, "shape": {"hidden_size": 64, "intermediate_size": 64}},
    "bf16": {"keys": LORA, "dtype": "bfloat16", "shape": {"initializer_range": 0.05}},
}
STEPS = {"learning_rate": 0.03}
CONTROLS = {
    "minibatches": STEPS | {"objective": {"n_minibatches": 3, "adaptive_kl": {"target": 0.01, "horizon": 10}}},
    "token advantages": {"objective": {"max_reward_clip": 1, "discount": 0.9, "adv_norm": True}},
    "early stop": STEPS | {"objective": {"n_minibatches": 3, "early_stop_kl": 1e-6, "early_stop_imp_ratio": 9}},
    "gspo": STEPS | {"trl": {"importance_sampling_level": "sequence", "num_iterations": 2, "epsilon": 0.02}},
    "cispo": STEPS | {"trl": {"loss_type": "cispo", "num_iterations": 2, "epsilon_high": 1.05}},
    "sapo": STEPS | {"trl": {"loss_type": "sapo", "num_iterations": 2, "entropy_coef": 0.1}},
    "high entropy": STEPS | {"trl": {"top_entropy_quantile": 0.4, "num_iterations": 2, "entropy_coef": 0.1}},
    "steered entropy": STEPS | {"trl": {"use_adaptive_entropy": True, "entropy_target": 9, "num_iterations": 2}},
    "vespo": {"learning_rate": 0.003, "trl": {"loss_type": "vespo", "num_iterations": 2}},
    "dppo": STEPS | {"trl": {"loss_type": "dppo", "num_iterations": 2, "off_policy_mask_threshold": 0.05}},
    "score centering": {"trl": {"loss_type": "score_centering"}},
    "padded": {"pad_to_multiple_of": 25},
}
CASES = EVERYWHERE | SPECIAL | {name: {"keys": keys} for name, keys in CONTROLS.items()} | {"hybrid": {"model": "lfm2"}}
CASES["float32 router"] = {"model": "glm4_moe", "dtype": "bfloat16", "shape": {"dtype": "bfloat16"}}
PAIRS = [(layout, case) for layout in LAYOUTS for case in EVERYWHERE]
PAIRS += [(layout, case) for layout in ("3 sharded", "2 context") for case in SPECIAL] + [("2 sharded", "hybrid")]
PAIRS += [(layout, case) for layout in ("2 sharded", "2 context") for case in CONTROLS]
PAIRS += [("2 sharded", "float32 router")]

# Every model that docs/models.md says can split a row, and the others sharded.
TOWER_TOO = {"freeze_mm_modules": False, "pack_length": 128}
CASES |= {name: {"published": name, "has_image": name in MULTIMODAL, "keys": TOWER_TOO} for name in MODELS}
CASES["frozen tower"] = {"published": "qwen3_vl", "has_image": True, "keys": LORA}
CASES["dora"] = {"keys": LORA | {"peft_use_dora": True}}
PAIRS += [("2 context" if model.splits_rows else "2 sharded", name) for name, model in MODELS.items()]
PAIRS += [("2 sharded", "gemma4"), ("2 sharded", "frozen tower"), ("2 sharded", "dora"), ("3 context", "gpt_oss")]

# What a plan may have each process keep. Rows are short, so that each process has several in an update.
ALL = ["gradients", "frozen_weights", "gathered_weights"]
SHORT = {"pack_length": 24}
KEEPING = {
    "nothing kept": {"keys": SHORT, "is_counted": True},
    "all kept": {"kept": ALL, "keys": SHORT, "is_counted": True},
    "lora kept": {"kept": ALL, "keys": SHORT | LORA, "is_counted": True},
    "bf16, nothing kept": SPECIAL["bf16"] | {"keys": SHORT},
    "bf16 kept": SPECIAL["bf16"] | {"kept": ALL, "keys": SHORT},
    "gradients kept": {"kept": ["gradients"], "keys": SHORT},
    "kept between updates": {
        "kept": ["gradients", "gathered_weights"],
        "keys": SHORT | STEPS | {"objective": {"n_minibatches": 2}, "trl": {"num_iterations": 2}},
    },
    "kept past a skipped update": {"kept": ALL, "keys": SHORT | CONTROLS["early stop"]},
}
KEEPING_ON_TWO = {f"{name} kept": CASES[name] | {"kept": ALL} for name in ("experts", "qlora", "float32 router")}
KEEPING_ON_TWO |= {f"{name} kept": CASES[name] | {"kept": ALL} for name in ("qwen3_vl", "frozen tower", "dora")}
CASES |= KEEPING | KEEPING_ON_TWO
PAIRS += [(layout, case) for layout in ("2 sharded", "2 replicated x 2 sharded") for case in KEEPING]
PAIRS += [("2 sharded", case) for case in KEEPING_ON_TWO] + [("2 replicated", "qwen3_vl")]
PAIRS += [("2 replicated", "nothing kept"), ("2 replicated", "lora kept"), ("2 context x 2 sharded", "lora kept")]
PAIRS += [("2 context", "kept between updates"), ("3 sharded", "gradients kept")]
if IS_OLDEST_TRANSFORMERS:  # It keeps no router in float32.
    PAIRS = [(layout, case) for layout, case in PAIRS if "float32 router" not in case]


@pytest.fixture(scope="module")
def arguments(tiny_model, published_model):
    def arguments(case, layout_keys):
        case = dict(CASES[case])
        if "published" in case:
            model = published_model(case.pop("published"))
        else:
            model = tiny_model(case.pop("model", "llama"), **case.pop("shape", {}))
        return case | {"keys": {"model": model} | case.get("keys", {}) | layout_keys}

    return arguments


@pytest.fixture(scope="module")
def results_on(arguments, tmp_path_factory):
    """All cases for a number of processes, from one launch."""

    @cache
    def launch(processes):
        file = tmp_path_factory.mktemp("layouts") / "cases.pt"
        pairs = [(layout, case) for layout, case in PAIRS if LAYOUTS[layout][0] == processes]
        torch.save({(layout, case): arguments(case, LAYOUTS[layout][1]) for layout, case in pairs}, file)
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += [f"--master-port={network.free_port()}", "-m", "tests.support.layout_worker", file]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900), file

    def results_on(processes):
        result, file = launch(processes)
        assert result.returncode == 0, result.stderr
        return torch.load(file)

    return results_on


@pytest.mark.parametrize(("layout", "case"), PAIRS)
def test_the_update_equals_that_of_one_process(layout, case, arguments, results_on):
    expected, actual = run_case(processes=1, **arguments(case, {})), results_on(LAYOUTS[layout][0])[layout, case]
    tolerance = 0.03 if "dtype" in CASES[case] else 1e-4
    if case == "all masked":
        assert not actual["change"].any()
    else:
        assert relative_error(actual["change"], expected["change"]) < tolerance
    assert relative_error(actual["logprobs"], expected["logprobs"]) < tolerance
    assert relative_error(actual["merged"], expected["merged"]) < tolerance
    assert actual["metrics"] == pytest.approx(expected["metrics"], rel=10 * tolerance, abs=tolerance / 10)


@pytest.mark.parametrize(
    ("layout", "share"),
    [("2 replicated", 1), ("2 sharded", 1 / 2), ("4 context", 1 / 4), ("2 replicated x 2 sharded", 1 / 2)],
)
def test_policy_and_reference_are_sharded_as_asked(layout, share, results_on):
    assert results_on(LAYOUTS[layout][0])[layout, "full grpo"]["share_held"] == pytest.approx(share, abs=0.01)


UNITS = 3  # Two blocks, and the root.


@pytest.mark.parametrize(
    ("layout", "case", "reduce_scatters", "all_reduces"),
    [
        ("2 replicated", "nothing kept", 0, UNITS),
        ("2 sharded", "all kept", UNITS, 0),
        ("2 sharded", "lora kept", UNITS - 1, 0),
        ("2 replicated x 2 sharded", "all kept", UNITS, UNITS),
    ],
)
def test_an_update_reduces_each_units_gradients_once(layout, case, reduce_scatters, all_reduces, results_on):
    counts = results_on(LAYOUTS[layout][0])[layout, case]["collectives"]
    assert (counts.get("reduce_scatters", 0), counts.get("all_reduces", 0)) == (reduce_scatters, all_reduces)


def test_kept_gradients_are_added_up_in_float32_under_bfloat16(results_on):
    kept, by_row = (results_on(2)["2 sharded", case]["change"] for case in ("bf16 kept", "bf16, nothing kept"))
    assert relative_error(kept, by_row) < 1e-5


def test_without_room_for_whole_gradients_replicas_still_add_theirs_up_once(results_on):
    counts = results_on(4)["2 replicated x 2 sharded", "nothing kept"]["collectives"]
    assert counts["reduce_scatters"] > counts["all_reduces"] == UNITS


@pytest.mark.parametrize("case", ["all kept", "lora kept"])
def test_an_update_gathers_the_trained_weights_and_their_reference_once_and_no_frozen_ones(case, results_on):
    result = results_on(2)["2 sharded", case]
    assert result["collectives"]["gather_bytes"] == 2 * result["change"].nbytes


@pytest.mark.skipif(IS_OLDEST_TRANSFORMERS, reason="this transformers keeps no router in float32")
def test_a_router_that_the_model_keeps_in_float32_is_gathered_in_float32(results_on):
    assert results_on(2)["2 sharded", "float32 router"]["router_dtypes"] == {"torch.float32"}


@pytest.mark.parametrize("layout", ["2 context x 2 sharded", "2 replicated x 2 sharded"])
def test_every_group_of_processes_has_the_configs_timeout(layout, results_on):
    assert results_on(4)[layout, "full grpo"]["timeouts"] == {777}
