import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from rlcli.config.resolve import sampling_spec
from rlcli.data.renderer import CompletionDecoder
from rlcli.sampling.builtin.drawing import TokenDrawer
from rlcli.system.errors import RunError
from tests.support import batches
from tests.support.batches import CPU, make_config, make_policy, requests_for
from tests.support.plain import load_plain
from tests.support.tiny import make_tokenizer

REQUESTS = requests_for([40, 41, 42, 43, 44], 4, seed=1) + requests_for([50, 51], 4, seed=2)
PROBABILITIES = torch.tensor([0.05, 0.5, 0.0, 0.15, 0.3])


def make_sampler(model, end_ids=range(30), stops=(), **trl):
    config = make_config(model, trl)
    policy = make_policy(config)
    return batches.make_sampler(policy, config, CompletionDecoder(make_tokenizer(), end_ids, stops)), policy


def ids_of(completions):
    return [completion.ids for completion in completions]


def test_prompts_are_prefilled_once_and_finished_rows_are_dropped(tiny_model):
    sampler, policy = make_sampler(tiny_model())
    tokens = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].numel()))
    lengths = list(map(len, ids_of(sampler.sample(REQUESTS))))
    assert len(set(lengths)) > 2
    assert tokens == [5 + 2, *(sum(length > done for length in lengths) for done in range(1, max(lengths)))]


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(tiny_model, monkeypatch):
    sampler, _ = make_sampler(tiny_model())
    together = ids_of(sampler.sample(REQUESTS))
    assert ids_of(sampler.sample(requests_for([50, 51], 2, seed=2))) == together[4:6]
    assert ids_of(sampler.sample(requests_for([50, 51], 4, seed=3))) != together[4:]
    monkeypatch.setattr("rlcli.sampling.builtin.sampler.MAX_COMPLETIONS_AT_ONCE", 4)
    assert ids_of(sampler.sample(REQUESTS)) == together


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
    drawer = TokenDrawer(requests_for([1], count, seed=0), trl, CPU.device)
    tokens, logprobs = drawer.draw(PROBABILITIES.log().expand(count, -1), list(range(count)), position=0)

    shares = torch.tensor(tokens).bincount(minlength=5) / count
    assert shares.tolist() == pytest.approx([value / sum(expected) for value in expected], abs=0.025)
    assert [share > 0 for share in shares] == [value > 0 for value in expected]
    uncut = (PROBABILITIES.log() / trl.temperature).log_softmax(0)
    assert logprobs == pytest.approx(uncut[tokens].tolist(), abs=1e-6)


def test_a_diverged_model_stops_the_run(tiny_model):
    sampler, policy = make_sampler(tiny_model())
    policy.model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(RunError, match="not finite"):
        sampler.sample(REQUESTS)


def test_a_stop_string_ends_the_completion_at_the_token_that_completes_it(tiny_model):
    tokenizer = make_tokenizer()
    free = ids_of(make_sampler(tiny_model(), end_ids=[])[0].sample(requests_for([40], 32, seed=1)))
    number, end = next(
        (number, end)
        for number, ids in enumerate(free)
        for end in range(4, 15)
        if (pair := tokenizer.decode(ids[end - 2 : end])).isascii() and len(pair) == 2
    )
    sampler, _ = make_sampler(tiny_model(), end_ids=[], stops=[tokenizer.decode(free[number][end - 2 : end])])
    rollout = sampler.sample(requests_for([40], 32, seed=1))[number]
    assert (rollout.ids, rollout.stop_reason) == (free[number][:end], "stop")
