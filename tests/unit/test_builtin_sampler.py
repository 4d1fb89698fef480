import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from rlcli.config.resolve import sampling_spec
from rlcli.data.renderer import CompletionDecoder
from rlcli.models.shape import Shape
from rlcli.sampling.builtin import sizes
from rlcli.sampling.builtin.decoding import CPU_PACE
from rlcli.sampling.builtin.drawing import TokenDrawer
from rlcli.system.errors import RunError
from tests.support import batches
from tests.support.batches import CPU, make_config, make_policy, requests_for
from tests.support.plain import load_plain, plain_logprobs
from tests.support.recorders import AS_ON_A_GPU
from tests.support.tiny import make_tokenizer

REQUESTS = requests_for([40, 41, 42, 43, 44], 4, seed=1) + requests_for([50, 51], 4, seed=2)
PROBABILITIES = torch.tensor([0.05, 0.5, 0.0, 0.15, 0.3])
SYSTEM_PROMPT = list(range(100, 180))

at_both_paces = pytest.mark.parametrize("pace", [CPU_PACE, AS_ON_A_GPU], ids=["cpu", "gpu"])


def make_sampler(model, end_ids=range(30), stops=(), pace=None, budget=None, **trl):
    config = make_config(model, trl)
    policy, decoder = make_policy(config), CompletionDecoder(make_tokenizer(), end_ids, stops)
    return batches.make_sampler(policy, config, decoder, budget, pace), policy


def tokens_by_pass(policy):
    """A list that grows with each of the model's passes."""
    tokens = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].numel()))
    return tokens


def assert_logprobs_are_the_plain_models(model, requests, completions):
    plain = load_plain(model)
    for request, completion in zip(requests, completions, strict=True):
        expected = plain_logprobs(plain, request.prompt.ids, completion.ids)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)


def ids_of(completions):
    return [completion.ids for completion in completions]


def test_prompts_are_prefilled_once_and_finished_rows_are_dropped(tiny_model):
    sampler, policy = make_sampler(tiny_model())
    tokens = tokens_by_pass(policy)
    lengths = list(map(len, ids_of(sampler.sample(REQUESTS))))
    assert len(set(lengths)) > 2
    assert tokens == [5 + 2, *(sum(length > done for length in lengths) for done in range(1, max(lengths)))]


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(tiny_model, monkeypatch):
    sampler, _ = make_sampler(tiny_model())
    together = ids_of(sampler.sample(REQUESTS))
    assert ids_of(sampler.sample(requests_for([50, 51], 2, seed=2))) == together[4:6]
    assert ids_of(sampler.sample(requests_for([50, 51], 4, seed=3))) != together[4:]
    monkeypatch.setattr(sizes, "MAX_COMPLETIONS_AT_ONCE", 3)
    assert ids_of(sampler.sample(REQUESTS)) == together


def test_waiting_requests_take_the_slots_of_finished_ones(tiny_model, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_COMPLETIONS_AT_ONCE", 6)
    sampler, policy = make_sampler(tiny_model(), max_completion_length=64)
    tokens = tokens_by_pass(policy)
    requests = [request for seed in range(8) for request in requests_for([40 + seed] * 7, 4, seed)]
    completions = sampler.sample(requests)

    assert_logprobs_are_the_plain_models(tiny_model(), requests, completions)
    lengths, steps = list(map(len, ids_of(completions))), [count for count in tokens if count < 7]
    assert sum(tokens) == 8 * 7 + sum(length - 1 for length in lengths)
    in_turn = sum(max(lengths[start : start + 6]) - 1 for start in range(0, 32, 6))
    assert (max(steps), len(steps) < 0.7 * in_turn) == (6, True)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize("slots", [256, 3])
def test_a_system_prompt_is_prefilled_once_for_all_groups(name, slots, tiny_model, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_COMPLETIONS_AT_ONCE", slots)
    sampler, policy = make_sampler(tiny_model(name))
    tokens = tokens_by_pass(policy)
    requests = [request for n in range(1, 5) for request in requests_for(SYSTEM_PROMPT + [40 + n] * n, 2, seed=n)]
    completions = sampler.sample(requests)

    assert_logprobs_are_the_plain_models(tiny_model(name), requests, completions)
    prefilled = sum(tokens) - sum(len(completion.ids) - 1 for completion in completions)
    # A hybrid computes it again for prompts that join later.
    assert (prefilled == len(SYSTEM_PROMPT) + 10) == (name != "qwen3_5_text" or slots == 256)


def test_neither_a_system_prompt_nor_one_long_prompt_takes_the_room_of_other_completions(tiny_model):
    shape = Shape.of(load_plain(tiny_model()).config)
    budget = sizes.wave_bytes(shape, 4, sizes.Sizes(16, 8, 2, len(SYSTEM_PROMPT), 16, 16))
    for prompts in ([[*SYSTEM_PROMPT, n] for n in range(8)], [3 * SYSTEM_PROMPT, *([n] for n in range(8))]):
        sampler, policy = make_sampler(tiny_model(), end_ids=[], budget=budget, max_completion_length=4)
        tokens = tokens_by_pass(policy)
        sampler.sample([request for seed, prompt in enumerate(prompts) for request in requests_for(prompt, 2, seed)])
        assert tokens.count(16) == 3


def test_the_stop_reason_says_whether_the_last_token_ended_the_turn(tiny_model):
    sampler, _ = make_sampler(tiny_model(), end_ids=range(80), max_completion_length=2)
    rollouts = sampler.sample(requests_for([40], 64, seed=0))
    assert {(len(r.ids), r.stop_reason) for r in rollouts} == {(1, "stop"), (2, "stop"), (2, "length")}
    assert all((r.ids[-1] < 80) == (r.stop_reason == "stop") for r in rollouts)


@pytest.mark.parametrize("penalty", [1.0, 3.0])
def test_top_k_of_one_is_transformers_greedy_search(penalty, tiny_model):
    sampler, _ = make_sampler(tiny_model(), end_ids=[], top_k=1, repetition_penalty=penalty)
    prompt = torch.tensor([REQUESTS[0].prompt.ids])
    greedy = load_plain(tiny_model()).generate(
        prompt, do_sample=False, min_new_tokens=16, max_new_tokens=16, repetition_penalty=penalty
    )
    assert ids_of(sampler.sample(REQUESTS))[:4] == [greedy[0, 5:].tolist()] * 4


def first_draws(logits, count, spec):
    drawer = TokenDrawer(spec, count, len(logits), CPU.device)
    for request in requests_for([1], count, seed=0):
        drawer.add(request)
    tokens, logprobs = drawer.draw(logits.expand(count, -1), drawer.uniforms(1)[0])[:, 0].T
    return tokens.long(), logprobs


def penalised():
    logits = RepetitionPenaltyLogitsProcessor(2.0)(torch.tensor([[1]]), PROBABILITIES.log()[None])
    return logits[0].exp().tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.05, 0.5, 0, 0.15, 0.3]),
        ({"temperature": 0.5}, [0.0025, 0.25, 0, 0.0225, 0.09]),
        ({"top_k": 3}, [0, 0.5, 0, 0.15, 0.3]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0, 0.3]),
        ({"min_p": 0.2}, [0, 0.5, 0, 0.15, 0.3]),
        ({"repetition_penalty": 2.0}, penalised()),
    ],
)
def test_tokens_are_drawn_as_the_config_says_and_reported_uncut(settings, expected):
    count, trl = 4000, sampling_spec(make_config(trl=settings | {"max_completion_length": 1}))
    tokens, logprobs = first_draws(PROBABILITIES.log(), count, trl)

    shares = tokens.bincount(minlength=5) / count
    assert shares.tolist() == pytest.approx([value / sum(expected) for value in expected], abs=0.025)
    assert [share > 0 for share in shares] == [value > 0 for value in expected]
    uncut = (PROBABILITIES.log() / trl.temperature).log_softmax(0)
    assert logprobs.tolist() == pytest.approx(uncut[tokens].tolist(), abs=1e-6)


@pytest.mark.parametrize("vocabulary", [1024, 1001])
def test_a_token_is_where_its_random_number_falls_in_the_running_sum_of_probabilities(vocabulary):
    logits = 2 * torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    logits[100:400] = -torch.inf
    tokens, _ = first_draws(logits, 500, sampling_spec(make_config()))
    uniforms = [np.random.default_rng([0, number]).random() for number in range(500)]
    assert tokens.tolist() == np.searchsorted(logits.double().softmax(0).cumsum(0).numpy(), uniforms).tolist()


@at_both_paces
def test_a_diverged_model_stops_the_run(tiny_model, pace):
    sampler, policy = make_sampler(tiny_model(), pace=pace)
    policy.model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"):
        sampler.sample(REQUESTS)


@at_both_paces
def test_a_stop_string_ends_the_completion_at_the_token_that_completes_it(tiny_model, pace):
    tokenizer = make_tokenizer()
    free = ids_of(make_sampler(tiny_model(), end_ids=[])[0].sample(requests_for([40], 32, seed=1)))
    number, end = next(
        (number, end)
        for number, ids in enumerate(free)
        for end in range(4, 15)
        if (pair := tokenizer.decode(ids[end - 2 : end])).isascii() and len(pair) == 2
    )
    sampler, _ = make_sampler(
        tiny_model(), end_ids=[], stops=[tokenizer.decode(free[number][end - 2 : end])], pace=pace
    )
    rollout = sampler.sample(requests_for([40], 32, seed=1))[number]
    assert (rollout.ids, rollout.stop_reason) == (free[number][:end], "stop")
