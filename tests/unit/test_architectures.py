"""On every architecture, the packed learner and the built-in sampler compute what the stock model does."""

import pytest
import torch

from rlcli.data.renderer import CompletionDecoder
from rlcli.models.head import Head
from rlcli.models.row_mixer import RowMixer
from rlcli.system.errors import UserError
from rlcli.training.micro_batch import make_micro_batch
from rlcli.training.packing import pack_pieces
from rlcli.types import Batch, Episode, Group, Task, Turn
from tests.support.batches import (
    CPU,
    learn,
    make_batch,
    make_config,
    make_learner,
    make_policy,
    make_sampler,
    minibatches_of,
    requests_for,
    tokens_of,
    weight_change,
)
from tests.support.plain import gradient_of, load_plain, plain_distributions, plain_logprobs, relative_error
from tests.support.tiny import ARCHITECTURES, FALLBACK, PACKED, make_tokenizer

REWARDS = [[0, 1, 0.5, 3], [2, 0, 1, 1], [0, 0, 1, 0]]
TEMPERATURE = 0.7


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_models_are_packed_if_they_can_be_and_get_a_note_if_not(name, tiny_model, caplog):
    caplog.set_level("INFO", logger="rlcli")
    assert make_policy(make_config(tiny_model(name))).shares_prompts == (name in PACKED)
    assert ("one rollout per row" in caplog.text) == (name in FALLBACK)


@pytest.mark.parametrize("pack_length", [1, 40, 512])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_packed_logprobs_and_entropy_equal_plain_forward_passes(name, pack_length, tiny_model):
    policy, plain = make_policy(make_config(tiny_model(name))), load_plain(tiny_model(name))
    [minibatch] = minibatches_of(make_batch(REWARDS), make_config())
    pieces = [minibatch.samples[start : start + 4] for start in (0, 4, 8)]
    for pack in pack_pieces(pieces, pack_length if policy.shares_prompts else 0):
        pairs = [(sample.prompt.ids, sample.ids) for piece in pack for sample in piece]
        expected = torch.cat([plain_distributions(plain, *pair, TEMPERATURE) for pair in pairs])
        row = make_micro_batch(pack, CPU.device).row
        logprobs, entropy, *_ = policy(row, TEMPERATURE)
        torch.testing.assert_close(logprobs, expected.gather(1, row.targets[:, None])[:, 0], atol=1e-4, rtol=0)
        torch.testing.assert_close(entropy, -(expected.exp() * expected).sum(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("pack_length", "checkpointing"), [(1, False), (40, True), (512, False)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_packed_gradients_equal_plain_forward_passes(name, pack_length, checkpointing, tiny_model):
    config = make_config(
        tiny_model(name), {"temperature": TEMPERATURE}, pack_length=pack_length, gradient_checkpointing=checkpointing
    )
    batch, plain = make_batch(REWARDS, config), load_plain(tiny_model(name))
    tokens = sum(episode.sampled_length for episode in batch.episodes)
    for episode in batch.episodes:
        logprobs = plain_logprobs(plain, *tokens_of(episode), TEMPERATURE)
        (episode.advantage * logprobs.sum() / tokens).backward()

    change, _ = weight_change(make_learner(config), batch)
    assert relative_error(change, gradient_of(plain)) < 1e-4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_sampler_logprobs_equal_the_trainers_and_the_plain_models(name, tiny_model):
    config = make_config(tiny_model(name), {"temperature": TEMPERATURE})
    learner, plain = make_learner(config), load_plain(tiny_model(name))
    decoder = CompletionDecoder(make_tokenizer(), end_ids=range(30), stops=[])  # So that rows finish at all lengths.
    requests = requests_for(list(range(40, 49)), 5, 1) + requests_for([50], 3, 2) + requests_for([60, 61, 62], 4, 3)
    completions = make_sampler(learner.policy, config, decoder).sample(requests)

    assert len({len(completion.ids) for completion in completions}) > 2
    groups = {seed: Group(Task("")) for seed in (1, 2, 3)}
    for request, completion in zip(requests, completions, strict=True):
        expected = plain_logprobs(plain, request.prompt.ids, completion.ids, TEMPERATURE)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)
        groups[request.seed].episodes.append(Episode([Turn(request.prompt, completion)], "stop", advantage=1.0))
    assert learn(learner, Batch(list(groups.values())))["sampler/logprob_gap"] < 1e-5


def test_state_that_leaks_from_one_completion_into_the_next_is_found_by_trying(tiny_model, monkeypatch, caplog):
    caplog.set_level("INFO", logger="rlcli")
    monkeypatch.setattr(RowMixer, "convolve", lambda self, convolve, inputs, reach: convolve(inputs[None])[0])
    assert not make_policy(make_config(tiny_model("lfm2"))).shares_prompts
    assert "carries state along the row" in caplog.text


def test_a_head_with_an_unknown_logit_scale_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(Head, "of", lambda model: Head(model.get_output_embeddings(), 1.0, None))
    with pytest.raises(UserError, match="GraniteForCausalLM makes its logits"):
        make_policy(make_config(tiny_model("granite")))
