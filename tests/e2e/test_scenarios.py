"""An Axolotl GDPO config in six variations, on SmolLM2-135M with real vLLM.

By default the completions are short and the runs share one server. With RLCLI_TEST_GSM8K set to a folder that holds
GSM8K's train.jsonl, each runs at full length on that data, and starts its own server.
"""

import os

import numpy as np
import pytest
from safetensors.torch import load_file

from rlcli.sampling.vllm import registry
from rlcli.system import network
from tests.support.plain import load_plain
from tests.support.processes import running, wait_for
from tests.support.runs import ROOT, read_jsonl, train_quickly
from tests.support.vllm import EXECUTABLE, as_flags, needs_vllm
from tests.support.word_problems import write_word_problems

pytestmark = needs_vllm

CONFIG = ROOT / "tests/support/scenario/config.yaml"
REAL_DATA = os.environ.get("RLCLI_TEST_GSM8K")
THREE = "[rewards.format_reward, rewards.correctness_reward, rewards.safety_reward]"
NO_LORA = dict.fromkeys(("adapter", "lora_r", "lora_alpha", "lora_dropout", "lora_target_linear"), "null")

# Processes, prompts per step, reward weights and further keys.
SCENARIOS = {
    "two rewards": (1, 2, [1, 2], {}),
    "two rewards, two processes": (2, 4, [1, 2], {}),
    "three rewards": (1, 2, [1, 2, 1.5], {"trl.reward_funcs": THREE}),
    "one reward": (1, 2, [1], {"trl.reward_funcs": "[rewards.random_reward]"}),
    "context parallel": (2, 2, [1, 2], {"context_parallel_size": 2, "dataset_prepared_path": "prepared"}),
    "full fine-tune": (1, 2, [1, 2], NO_LORA),
}


@pytest.fixture(scope="module")
def common_flags(tmp_path_factory, quick_vllm):
    if REAL_DATA:
        yield as_flags({"vllm.executable": EXECUTABLE, "datasets.0.path": REAL_DATA})
        return
    folder = tmp_path_factory.mktemp("scenarios")
    keys = {"vllm.executable": quick_vllm.executable, "datasets.0.path": write_word_problems(folder / "problems")}
    flags = as_flags(keys | {"trl.max_completion_length": 8})
    with running(folder / "serve.log", "vllm-serve", CONFIG, *flags):
        wait_for(registry.records)
        yield flags


def gdpo(rewards_PGK, weights):
    centred = rewards_PGK - rewards_PGK.mean(1, keepdims=True)
    scores = (centred / (rewards_PGK.std(1, ddof=1, keepdims=True) + 1e-4)) @ weights
    return (scores - scores.mean()) / (scores.std(ddof=1) + 1e-4)


def weights_moved(output):
    if (output / "adapter_model.safetensors").exists():
        return all(t.any() for name, t in load_file(output / "adapter_model.safetensors").items() if "lora_B" in name)
    base = load_plain("HuggingFaceTB/SmolLM2-135M").state_dict()
    return all(not tensor.equal(base[name]) for name, tensor in load_plain(output).state_dict().items())


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_trains_with_gdpos_advantages_and_a_sampler_in_sync(name, common_flags, tmp_path, request):
    processes, prompts, weights, keys = SCENARIOS[name]
    if keys is NO_LORA:
        request.getfixturevalue("much_memory")
    flags = [*common_flags, *as_flags(keys | {"trl.reward_weights": weights, "output_dir": tmp_path})]
    launch = "--num-processes", processes, "--main-process-port", network.free_port()
    said = train_quickly(CONFIG, *launch, *flags)
    assert ("`format_reward` gives every completion the same score" in said) == (len(weights) > 1)
    assert ("`safety_reward` fails on lists of messages" in said) == (len(weights) == 3)

    metrics, rollouts = read_jsonl(tmp_path / "metrics.jsonl"), read_jsonl(tmp_path / "rollouts.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3]
    assert max(row[key] for row in metrics for key in ("sampler/logprob_gap", "sampler/probe_gap")) < 1e-3
    rewards = np.reshape([list(row["rewards"].values()) for row in rollouts], (3, prompts, 4, len(weights)))
    expected = [gdpo(step, weights) for step in rewards]
    np.testing.assert_allclose([row["advantage"] for row in rollouts], np.ravel(expected), atol=1e-6)
    assert weights_moved(tmp_path)
