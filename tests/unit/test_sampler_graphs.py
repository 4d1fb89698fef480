"""The built-in sampler as it runs on a GPU: fixed shapes, few reads, and steps that are recorded once and replayed."""

from dataclasses import replace
from itertools import count

import pytest
import torch

from rlcli.data.renderer import CompletionDecoder
from rlcli.models.hardware import Hardware
from rlcli.sampling.builtin import sampler as builtin
from rlcli.sampling.builtin import sizes
from tests.support.batches import CPU, LORA, make_config, make_policy, make_sampler, perturb, requests_for
from tests.support.published import MODELS
from tests.support.recorders import AS_ON_A_GPU
from tests.support.replay import write_pictures
from tests.support.tiny import IS_OLDEST_TRANSFORMERS, make_tokenizer

PACE = replace(AS_ON_A_GPU, tokens_per_read=4)
PREFIX = list(range(100, 170))
NOTE = "runs without CUDA graphs"


@pytest.fixture(autouse=True)
def few_slots_and_small_buckets(monkeypatch, caplog):
    caplog.set_level("INFO", logger="rlcli")
    for name, value in {"MAX_COMPLETIONS_AT_ONCE": 6, "FEWEST_COMPLETIONS": 2, "FEWEST_KEYS": 8}.items():
        monkeypatch.setattr(sizes, name, value)


def requests(prefix=()):
    groups = [([40, 41, 42], 4, None), ([50] * 25, 3, None), ([60], 1, 1), ([40, 41, 43, 44], 3, 7)]
    return [
        request
        for seed, (prompt, size, limit) in enumerate(groups)
        for request in requests_for([*prefix, *prompt], size, seed, max_tokens=limit)
    ]


def samplers(config, hardware=CPU):
    """One that replays, one that computes just what is needed token by token, and their policy."""
    policy, decoder = make_policy(config, hardware), CompletionDecoder(make_tokenizer(), range(15), [])
    return make_sampler(policy, config, decoder, pace=PACE), make_sampler(policy, config, decoder), policy


def assert_alike(completions, expected):
    assert [(done.ids, done.stop_reason) for done in completions] == [(done.ids, done.stop_reason) for done in expected]
    for done, other in zip(completions, expected, strict=True):
        assert done.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        if other.likeliest:
            torch.testing.assert_close(torch.tensor(done.likeliest), torch.tensor(other.likeliest), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_replayed_steps_draw_the_tokens_of_plain_ones(name, published_model, caplog):
    replaying, plain, _ = samplers(make_config(published_model(name)))
    asked = requests(() if name == "phi3" else PREFIX)  # Some of these pass LongRoPE's switch.
    assert_alike(replaying.sample(asked), plain.sample(asked))
    falls_back = name == "phi3" and IS_OLDEST_TRANSFORMERS  # There LongRoPE reads the positions on the host.
    assert (NOTE in caplog.text, replaying.graphs.replays > 20) == (falls_back, not falls_back), caplog.text


def test_replays_follow_the_penalty_the_cuts_and_the_likeliest_tokens(tiny_model):
    trl = {"repetition_penalty": 3.0, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "temperature": 0.7}
    replaying, plain, _ = samplers(make_config(tiny_model(), trl | {"loss_type": "score_centering"}))
    alone = [plain.sample([request])[0] for request in requests()]
    assert_alike(replaying.sample(requests()), alone)
    assert alone[0].likeliest and replaying.graphs.replays > 20


def test_what_fresh_memory_holds_reaches_no_completion(tiny_model, monkeypatch):
    replaying, plain, _ = samplers(make_config(tiny_model()))
    expected = plain.sample(requests())
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda like, *size: like.new_full(size, torch.nan))
    for sampler in (replaying, plain):
        assert_alike(sampler.sample(requests()), expected)


def test_replays_go_on_from_the_positions_of_images(project, published_model, monkeypatch, caplog):
    monkeypatch.setattr(builtin, "CPU_PACE", PACE)
    write_pictures(project.folder)
    project.train({"base_model": published_model("qwen3_vl"), "prompts_per_step": 3, "max_steps": 1})
    assert project.read("metrics")[0]["sampler/logprob_gap"] < 1e-4
    assert NOTE not in caplog.text


@pytest.mark.parametrize("keys", [{}, LORA | {"adapter": "qlora"}], ids=["full", "qlora"])
def test_in_bfloat16_replays_give_the_bits_of_eager_steps_also_after_an_update(tiny_model, keys):
    config = make_config(tiny_model(hidden_size=64, intermediate_size=64), **keys)
    replaying, _, policy = samplers(config, Hardware(CPU.device, torch.bfloat16))
    decoder = CompletionDecoder(make_tokenizer(), range(15), [])
    eager = make_sampler(policy, config, decoder, pace=replace(PACE, recorder=None))
    before = replaying.sample(requests())
    perturb(policy)
    assert before != replaying.sample(requests()) == eager.sample(requests())
    assert replaying.graphs.replays > 40


@pytest.mark.parametrize(("fault", "reason"), [("waits", "not permitted"), ("counts", "a replay differed")])
def test_a_step_that_cannot_be_replayed_runs_plainly_with_one_note(tiny_model, caplog, fault, reason):
    replaying, plain, policy = samplers(make_config(tiny_model("qwen3_5_text")))
    expected, calls = plain.sample(requests()), count()

    def wait(module, inputs, output):
        return output * float(output.isfinite().all())

    def scale_when_recorded(module, inputs, output):
        """The passes are the prefill, the warm-up and then the recording."""
        return output * (2 if next(calls) == 2 else 1)

    policy.decoder.norm.register_forward_hook(wait if fault == "waits" else scale_when_recorded)
    for _ in range(2):
        assert_alike(replaying.sample(requests()), expected)
    assert (caplog.text.count(NOTE), reason in caplog.text) == (1, True)


@pytest.mark.parametrize("name", ["gpt2", "mamba", "bloom"])
def test_no_completion_runs_past_its_limit_between_reads(name, tiny_model):
    """GPT-2 has no embeddings for later positions. The other two keep their own cache."""
    replaying, plain, _ = samplers(make_config(tiny_model(name)))
    asked = requests_for([40] * 255, 2, seed=0, max_tokens=2) + requests_for([50], 3, seed=1)
    assert_alike(replaying.sample(asked), plain.sample(asked))
