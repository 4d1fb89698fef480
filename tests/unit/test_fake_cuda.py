"""The learner and the sampler on fake CUDA tensors, at the sizes of published models."""

import os
import shutil

import pytest
import torch

from rlcli.planning import memory, training
from rlcli.planning.plan import Rows, parse_gpus
from tests.support.batches import LORA, make_config
from tests.support.fake_cuda.process import fake_cuda_worker
from tests.support.models import PUBLISHED, workload
from tests.support.tiny import ARCHITECTURES, SHAPE

pytestmark = [
    pytest.mark.skipif(torch.version.cuda is not None, reason="needs a build of torch without CUDA"),
    pytest.mark.skipif(not shutil.which("g++") and not os.environ.get("RLCLI_TEST_REQUIRE_ALL"), reason="needs g++"),
]

PROMPT_LENGTH = 500
STEP = {"optimizer": "adamw_torch_fused", "max_grad_norm": 1, "prompts_per_step": 2}


@pytest.fixture(scope="module")
def on_fake_cuda(tmp_path_factory):
    with fake_cuda_worker(tmp_path_factory.mktemp("fake-cuda")) as ask:

        def run(model, keys, prompt_length=9, **options):
            return ask(model=model, keys=STEP | {"pack_length": 64} | keys, prompt_length=prompt_length, **options)

        yield run


def tiny(architecture):
    return {"model_type": architecture} | SHAPE | ARCHITECTURES[architecture]


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {"trl": {"beta": 0.1, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.1}}),
        ("qwen3", LORA | {"lora_dropout": 0.1, "gradient_checkpointing": True, "trl": {"beta": 0.1}}),
        ("qwen2", {"flash_attention": False, "objective": {"n_minibatches": 2}}),
        # With LoRA, as the fake kernel for experts takes only bfloat16, and trained weights are in float32.
        ("gpt_oss", LORA),
        ("gpt_oss", LORA | {"flash_attention": False}),
        ("lfm2", {}),
        ("llama", {"teacher": {"model": "unused"}, "trl": {"loss_type": "vespo", "cast_lm_head_to_fp32": True}}),
        ("llama", {"trl": {"loss_type": "dppo", "off_policy_mask_threshold": 0.1, "use_adaptive_entropy": True}}),
        ("llama", {"trl": {"loss_type": "score_centering"}}),
        ("gemma2", {"bf16": False, "pad_to_multiple_of": 32, "trl": {"entropy_coef": 0.01}}),
    ],
)
def test_no_tensor_is_on_the_wrong_device_or_of_the_wrong_type(on_fake_cuda, architecture, keys):
    peaks = on_fake_cuda(tiny(architecture), keys)
    assert "error" not in peaks, peaks["error"]
    assert min(peaks.values()) > 0


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_the_sampler_seldom_waits_for_the_device_and_launches_little_itself(on_fake_cuda, architecture):
    trl = {"num_generations": 8, "max_completion_length": 200, "top_p": 0.9, "repetition_penalty": 1.1}
    counts = on_fake_cuda(tiny(architecture), {"trl": trl}, lengths=list(range(50, 200, 10)))
    assert "error" not in counts, counts["error"]
    assert 1 / 16 <= counts["syncs"] < 0.2
    assert counts["launches"] < counts["kernels"] / 4


def test_fusing_moves_under_half_of_the_stock_layers_element_wise_bytes(on_fake_cuda):
    model = PUBLISHED["Qwen2.5-1.5B"] | {"num_hidden_layers": 2}
    keys = LORA | {"pack_length": 4500, "trl": {"num_generations": 2, "max_completion_length": 2000}}
    stock, fused = (sum(on_fake_cuda(model, keys, 500, compiles=compiles).values()) for compiles in (False, True))
    assert 0 < fused < stock / 2


def test_a_planted_cpu_tensor_is_found(on_fake_cuda):
    error = on_fake_cuda(tiny("llama"), {}, is_sabotaged=True)["error"]
    assert "Expected all tensors to be on the same device" in error


@pytest.mark.parametrize(
    ("name", "keys", "rows"),
    [
        ("Qwen2.5-1.5B", LORA, Rows(2500, False)),
        ("Qwen2.5-1.5B", {}, Rows(4500, False)),
        ("Qwen3-4B", {}, Rows(16500, True)),
        ("Llama-3.1-8B", LORA, Rows(16500, True)),
    ],
)
def test_the_planners_formulas_are_within_15_percent_of_the_peak(on_fake_cuda, name, keys, rows):
    group_size = max(2, rows.pack_length // 2000)
    keys = STEP | keys | rows._asdict() | {"trl": {"num_generations": group_size, "max_completion_length": 2000}}
    keys |= {"prompts_per_step": 1}
    peaks = on_fake_cuda(PUBLISHED[name], keys, PROMPT_LENGTH)
    work = workload(name, make_config(**keys), parse_gpus("H100"), prompt_length=PROMPT_LENGTH)
    sampling = sum(memory.resident(work).values()) + memory.sampler_weights(work) + training.wave_bytes(work, groups=1)
    planned = {"update": training.update_bytes(work, rows), "sampling": sampling}
    print({phase: f"planned {planned[phase] / 1e9:.2f} GB, peak {peaks[phase] / 1e9:.2f} GB" for phase in planned})
    assert planned == pytest.approx(peaks, rel=0.15)
