"""Mixed precision from end to end, on a CPU."""

import pytest
import torch
from safetensors.torch import load_file

from rlcli.data.renderer import CompletionDecoder
from rlcli.models import onednn
from rlcli.models.hardware import Hardware
from rlcli.models.kernels import LayerOptions
from rlcli.sampling.builtin.cache import Cache, LayerCache, Part, Seating, StepMixer
from rlcli.sampling.builtin.sizes import Sizes
from tests.support.batches import (
    LORA,
    make_batch,
    make_config,
    make_learner,
    make_sampler,
    perturb,
    requests_for,
    weight_change,
)
from tests.support.episodes import check_episodes_in_bfloat16
from tests.support.plain import relative_error
from tests.support.published import MODELS
from tests.support.rounding import check_step_in_bfloat16
from tests.support.runs import saved_weights
from tests.support.stages import check_both_stages_in_bfloat16
from tests.support.tiny import make_tokenizer

BFLOAT16 = Hardware(torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize(("setting", "dtype"), [(True, "bfloat16"), ("auto", "float32"), (False, "float32")])
def test_a_cpu_computes_in_bfloat16_only_when_told_to(project, setting, dtype):
    assert project.validate({"bf16": setting})["plan"]["devices"] == f"cpu in {dtype}"


@pytest.mark.parametrize("keys", [{}, LORA, LORA | {"adapter": "qlora"}], ids=["full", "lora", "qlora"])
def test_a_run_in_bfloat16_keeps_float32_weights_and_resumes_to_the_same_bits(project, tiny_model, keys):
    model = tiny_model(hidden_size=64, intermediate_size=64, initializer_range=0.05, dtype="bfloat16")
    keys = keys | {"base_model": model, "bf16": True, "trl.beta": 0.1, "lr_scheduler": "constant"}
    straight = project.train(keys | {"output_dir": str(project.folder / "straight")})
    project.train(keys | {"max_steps": 1})
    project.train(keys | {"auto_resume_from_checkpoints": True})

    assert torch.equal(saved_weights(project.output), saved_weights(straight))
    [file] = project.output.glob("*.safetensors")
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.float32}
    gaps = [row["sampler/logprob_gap"] for row in project.read("metrics")]
    assert 1e-5 < max(gaps) < 0.02, "float32 would be closer, and a sampler on other weights further"


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("name", MODELS)
def test_todays_models_give_the_update_of_a_plain_replay_in_float32(name, tuning, project, published_model):
    check_step_in_bfloat16(project, published_model, name, tuning)


@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_a_warm_start_and_a_teacher_give_the_updates_of_a_plain_replay(project, tiny_model, tuning):
    check_both_stages_in_bfloat16(project, tiny_model, tuning)


def test_an_environment_and_an_agent_give_the_update_of_a_plain_replay(project, tiny_model):
    check_episodes_in_bfloat16(project, tiny_model)


def test_the_built_in_sampler_does_not_round_attention_scores():
    """With a large bias on all keys, as Qwen2 has, bfloat16 scores would lose the differences between the keys."""
    torch.manual_seed(0)
    query, keys, values = (torch.randn(1, 2, length, 16).bfloat16() for length in (1, 10, 10))
    query[..., 0], keys[..., 0] = 40, 300
    own = [torch.empty(1, 2, 1, 16, dtype=torch.bfloat16) for _ in range(2)]
    sizes, first = Sizes(1, 1, 1, 4, 5, 1), torch.tensor([0])
    cache = Cache(sizes, BFLOAT16.device)
    prefix, prompt = (Part(keys[:, :, span], values[:, :, span]) for span in (slice(4), slice(4, 9)))
    cache.layers[None] = LayerCache(prefix, prompt, Part(*own))
    mixer = StepMixer(cache, sizes, Seating(1, first, first), prompt_lengths=torch.tensor([9]), places=first)
    with BFLOAT16.autocast():
        output = mixer.attend(None, query[:, :, 0], keys[:, :, 9], values[:, :, 9], LayerOptions(0.3))

    expected = (query.double() @ keys.double().mT * 0.3).softmax(-1) @ values.double()
    assert relative_error(output, expected[:, :, 0]) < 0.01


def test_products_widened_to_float32_give_bfloat16s_own_update_and_samples(tiny_model, monkeypatch):
    config = make_config(tiny_model(initializer_range=0.05), {"beta": 0.1})

    def samples_and_change():
        learner = make_learner(config, BFLOAT16)
        perturb(learner.policy)
        sampler = make_sampler(learner.policy, config, CompletionDecoder(make_tokenizer(), [], []))
        [completion] = sampler.sample(requests_for([5, 6, 7], 1, seed=0, max_tokens=1))
        return completion.logprobs, weight_change(learner, make_batch([[0, 1, 0, 3]], config))[0]

    logprobs, change = samples_and_change()
    monkeypatch.setattr(onednn, "HAS_BFLOAT16", False)
    monkeypatch.setattr(onednn, "NARROWEST_MODEL", 1)
    assert isinstance(onednn.fast_products(BFLOAT16, 32), onednn._Widening)
    widened_logprobs, widened_change = samples_and_change()
    assert widened_logprobs == pytest.approx(logprobs, abs=0.01)
    assert relative_error(widened_change, change) < 0.01
