"""What only a real GPU can show: the self-test, the kernels on every architecture, and the commands."""

from dataclasses import replace

import pytest
import torch

from rlcli.commands.selftest.checks import CHECKS, Machine, run_check
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.anatomy import fused_experts
from rlcli.models.hardware import Hardware
from rlcli.models.kernels import sdpa_kernel
from rlcli.models.recurrence import tree_scan
from rlcli.planning.plan import visible_gpus
from rlcli.sampling.builtin.decoding import GPU_PACE
from rlcli.sampling.vllm.command import which_vllm
from tests.support.batches import (
    LORA,
    make_batch,
    make_config,
    make_learner,
    make_policy,
    make_sampler,
    requests_for,
    weight_change,
)
from tests.support.episodes import check_episodes_in_bfloat16
from tests.support.plain import load_plain, plain_logprobs, relative_error
from tests.support.published import MODELS
from tests.support.rounding import CALM, LIMITS, check_step_in_bfloat16
from tests.support.runs import saved_weights
from tests.support.stages import check_both_stages_in_bfloat16
from tests.support.tiny import ARCHITECTURES, PACKED, make_tokenizer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU and `-m gpu`"),
]

REWARDS = [[0, 1, 0.5, 3], [2, 0, 1, 1], [0, 0, 1, 0]]


@pytest.mark.parametrize("name", CHECKS)
def test_the_check_passes(name):
    result = run_check(name, Machine(visible_gpus(), which_vllm(None)))
    if result.status == "skipped":
        pytest.skip(result.detail)
    assert result.status == "passed", result.detail


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_update_and_the_samples_are_those_of_a_cpu(name, dtype, tiny_model):
    config = make_config(tiny_model(name, **CALM), gradient_checkpointing=True)
    learner = make_learner(config, Hardware(torch.device("cuda", 0), dtype))
    assert learner.policy.shares_prompts == (name in PACKED)

    plain = load_plain(config.base_model)
    requests = requests_for(list(range(40, 49)), 5, 1) + requests_for([50], 3, 2)
    sampler = make_sampler(learner.policy, config, CompletionDecoder(make_tokenizer(), end_ids=range(30), stops=[]))
    for request, completion in zip(requests, sampler.sample(requests), strict=True):
        expected = plain_logprobs(plain, request.prompt.ids, completion.ids)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=LIMITS[dtype], rtol=0)

    expected, _ = weight_change(make_learner(config), make_batch(REWARDS, config))
    change, _ = weight_change(learner, make_batch(REWARDS, config))
    assert relative_error(change.cpu(), expected) < LIMITS[dtype]


@pytest.mark.parametrize("name", MODELS)
def test_cuda_graphs_draw_the_bits_of_eager_steps(name, published_model, monkeypatch):
    monkeypatch.setattr("rlcli.sampling.builtin.sizes.MAX_COMPLETIONS_AT_ONCE", 12)
    config = make_config(published_model(name), {"max_completion_length": 40, "top_p": 0.95}, **LORA)
    policy = make_policy(config, Hardware(torch.device("cuda", 0), torch.bfloat16))
    decoder = CompletionDecoder(make_tokenizer(), end_ids=range(10), stops=[])
    replaying = make_sampler(policy, config, decoder)
    eager = make_sampler(policy, config, decoder, pace=replace(GPU_PACE, recorder=None))
    requests = [request for seed in range(6) for request in requests_for([*range(100, 170), 40 + seed], 5, seed)]

    assert replaying.sample(requests) == eager.sample(requests)
    # On some GPUs the kernel for experts waits for the device, and then the eager step must take over.
    if not (fused_experts(policy.causal_lm) and "synchroniz" in (replaying.graphs.failure or "")):
        assert (replaying.graphs.failure, replaying.graphs.replays > 40) == (None, True)


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("name", MODELS)
def test_todays_models_take_the_fast_path_and_give_the_update_of_a_plain_replay(name, tuning, project, published_model):
    kernels = check_step_in_bfloat16(project, published_model, name, tuning)
    assert kernels.attention is not sdpa_kernel
    assert kernels.compiles
    assert (kernels.scan is tree_scan) == name.startswith("qwen3_5")


@pytest.mark.parametrize("keys", [{}, LORA, LORA | {"adapter": "qlora"}], ids=["full", "lora", "qlora"])
def test_a_resumed_run_ends_with_the_weights_of_a_straight_one(project, tiny_model, keys):
    model = tiny_model(hidden_size=256, intermediate_size=256, dtype="bfloat16", **CALM)
    keys = keys | {"base_model": model, "trl.beta": 0.1, "lr_scheduler": "constant", "max_steps": 3}
    keys |= {"trl.max_completion_length": 200, "learning_rate": 1e-4}
    straight = project.train(keys | {"output_dir": str(project.folder / "straight")})
    project.train(keys | {"max_steps": 1})
    project.train(keys | {"auto_resume_from_checkpoints": True})
    assert torch.equal(saved_weights(project.output), saved_weights(straight))


@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_a_warm_start_and_a_teacher_give_the_updates_of_a_plain_replay(project, tiny_model, tuning):
    check_both_stages_in_bfloat16(project, tiny_model, tuning)


def test_an_environment_and_an_agent_give_the_update_of_a_plain_replay(project, tiny_model):
    check_episodes_in_bfloat16(project, tiny_model)


@pytest.mark.parametrize("adapter", ["lora", "qlora"])
def test_the_commands_around_a_run_work(project, tiny_model, adapter):
    model = tiny_model(hidden_size=64, intermediate_size=64, dtype="bfloat16", **CALM)
    keys = LORA | {"base_model": model, "adapter": adapter, "val_set_size": 2}
    assert project.validate(keys)["plan"]["devices"] == "cuda:0 in bfloat16"
    assert project.pilot(keys, "--json")["verdict"] == "learnable"
    project.train(keys)
    for command in ("eval", "merge-lora"):
        result = project._invoke(command, keys)
        assert result.exit_code == 0, result.output
    assert load_plain(project.output / "merged").config.hidden_size == 64
