"""On every architecture, the packed learner and the built-in sampler compute what the stock model does."""

import pytest
import torch

from rlcli.data.renderer import CompletionDecoder
from rlcli.models import probe
from rlcli.models.head import Head
from rlcli.models.rows import Segment, build_row
from rlcli.sampling.builtin.batch import BuiltinSampler
from rlcli.sampling.protocol import Request
from rlcli.system.errors import UserError
from rlcli.training.packing import pack_groups
from rlcli.types import Batch, Group, Prompt
from tests.support.batches import CPU, make_batch, make_config, make_learner, make_policy, weight_change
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
    for pack in pack_groups(make_batch(REWARDS).groups, pack_length if policy.shares_prompts else 0):
        pairs = [(group.prompt.ids, rollout.ids) for group in pack for rollout in group.rollouts]
        expected = torch.cat([plain_distributions(plain, *pair, TEMPERATURE) for pair in pairs])
        row = build_row([Segment(g.prompt.ids, [r.ids for r in g.rollouts]) for g in pack], CPU.device)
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
    tokens = sum(len(rollout.ids) for rollout in batch.rollouts)
    for group in batch.groups:
        for rollout in group.rollouts:
            logprobs = plain_logprobs(plain, group.prompt.ids, rollout.ids, TEMPERATURE)
            (rollout.advantage * logprobs.sum() / tokens).backward()

    change, _ = weight_change(make_learner(config), batch)
    assert relative_error(change, gradient_of(plain)) < 1e-4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_sampler_logprobs_equal_the_trainers_and_the_plain_models(name, tiny_model):
    config = make_config(tiny_model(name), {"temperature": TEMPERATURE})
    learner, plain = make_learner(config), load_plain(tiny_model(name))
    text = CompletionDecoder(make_tokenizer(), end_ids=range(30), stops=[])  # So that rows finish at all lengths.
    requests = [Request([40, 41, 42, 43, 44, 45, 46, 47, 48], 5, 1), Request([50], 3, 2), Request([60, 61, 62], 4, 3)]
    sampled = BuiltinSampler(learner.policy, config.trl, text).sample(requests)

    batch = Batch([Group(Prompt(r.prompt_ids, ""), group, True) for r, group in zip(requests, sampled, strict=True)])
    assert len({len(rollout.ids) for rollout in batch.rollouts}) > 2
    for group in batch.groups:
        for rollout in group.rollouts:
            rollout.token_weight = 1.0
            expected = plain_logprobs(plain, group.prompt.ids, rollout.ids, TEMPERATURE)
            torch.testing.assert_close(torch.tensor(rollout.sampler_logprobs), expected, atol=1e-4, rtol=0)
    assert learner.update(batch, step=1)["sampler/logprob_gap"] < 1e-5


def test_a_hybrid_that_its_config_does_not_announce_is_found_by_trying(tiny_model, monkeypatch, caplog):
    caplog.set_level("INFO", logger="rlcli")
    monkeypatch.setattr(probe, "PACKABLE_LAYERS", {"conv", "full_attention"})
    assert not make_policy(make_config(tiny_model("lfm2"))).shares_prompts
    assert "carries state along the row" in caplog.text


def test_a_head_with_an_unknown_logit_scale_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(Head, "of", lambda model: Head(model.get_output_embeddings(), 1.0, None))
    with pytest.raises(UserError, match="GraniteForCausalLM makes its logits"):
        make_policy(make_config(tiny_model("granite")))
