"""From turns to samples, against plain forward passes."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlcli.algorithm.loss import clipped_policy_loss
from rlcli.commands.train import open_trainer
from rlcli.config.resolve import credit_spec
from rlcli.reporting.logs import rollout_rows
from rlcli.rollout.credit import make_minibatches
from rlcli.types import Batch, Completion, Episode, Group, ModelInput, Task, Turn
from tests.support.batches import make_config, make_episode, make_learner, weight_change
from tests.support.plain import gradient_of, load_plain, plain_logprobs, relative_error

tokens = st.lists(st.integers(2, 9), min_size=1, max_size=4)


def turn(context, ids, version=0):
    return Turn(ModelInput(context), Completion(ids, [-1.0 * token for token in ids], "stop", version))


def batch_of(*episodes):
    return Batch([Group(Task("a prompt"), list(episodes))])


def rewriting_episode(advantage):
    """The third turn drops what the first one said."""
    turns = [turn([5, 6], [7, 8]), turn([5, 6, 7, 8, 20], [9]), turn([5, 6, 20, 9, 21], [10, 11, 12])]
    return Episode(turns, "stop", advantage=advantage, messages=[{"role": "assistant", "content": ""}])


@given(st.lists(st.tuples(st.booleans(), tokens, tokens), min_size=1, max_size=5))
def test_every_sampled_token_is_trained_once_after_exactly_the_context_that_it_was_sampled_from(script):
    turns, so_far = [], []
    for goes_on, added, sampled in script:
        turns.append(turn((so_far if goes_on else []) + added, sampled))
        so_far = turns[-1].context.ids + sampled
    [minibatch] = make_minibatches(batch_of(Episode(turns, "stop", advantage=1.0)), credit_spec(make_config()), 0)

    trained = [
        (sample.prompt.ids + sample.ids[:place], token, sample.sampler_logprobs[place])
        for sample in minibatch.samples
        for place, token in enumerate(sample.ids)
        if sample.weights[place]
    ]
    assert trained == [
        (turn.context.ids + turn.completion.ids[:place], token, -token)
        for turn in turns
        for place, token in enumerate(turn.completion.ids)
    ]
    assert len(minibatch.samples) <= 1 + sum(not goes_on for goes_on, _, _ in script[1:])


@pytest.mark.parametrize(("loss_type", "denominators"), [("dapo", (8, 8)), ("grpo", (12, 4)), ("dr_grpo", (32, 32))])
def test_an_episode_of_several_sequences_counts_once_in_the_loss(tiny_model, loss_type, denominators):
    episodes = [rewriting_episode(1.0), make_episode([5, 6], [30, 31], advantage=-1.0)]
    plain = load_plain(tiny_model())
    for episode, denominator in zip(episodes, denominators, strict=True):
        for each in episode.turns:
            logprobs = plain_logprobs(plain, each.context.ids, each.completion.ids)
            (episode.advantage * logprobs.sum() / denominator).backward()
    change, _ = weight_change(make_learner(make_config(tiny_model(), {"loss_type": loss_type})), batch_of(*episodes))
    assert relative_error(change, gradient_of(plain)) < 1e-4


def test_the_log_has_every_sequence_of_an_episode():
    [row] = rollout_rows(1, batch_of(rewriting_episode(1.0)))
    assert row["sequences"] == [
        {"prompt_ids": [5, 6], "completion_ids": [7, 8, 20, 9], "loss_mask": [1, 1, 0, 1]},
        {"prompt_ids": [5, 6, 20, 9, 21], "completion_ids": [10, 11, 12], "loss_mask": [1, 1, 1]},
    ]


def test_only_the_turns_from_older_weights_are_off_policy():
    episode = Episode([turn([5], [7, 8], version=2), turn([5, 7, 8, 20], [9], version=3)], "stop")
    [minibatch] = make_minibatches(batch_of(episode), credit_spec(make_config()), steps_done=3)
    assert minibatch.samples[0].needs_correction.tolist() == [True, True, False, False]


def test_the_formula_of_the_loss_is_at_most_five_calls_from_train_step(project):
    paths = []

    def record(frame, event, _):
        if event == "call" and frame.f_code is clipped_policy_loss.__code__:
            names = []
            while frame.f_code.co_name != "train_step":
                names.append(frame.f_code.co_name)
                frame = frame.f_back
            paths.append([name for name in names if name != "<listcomp>"])

    with open_trainer(project.config()) as trainer:
        sys.setprofile(record)
        try:
            trainer.train_step()
        finally:
            sys.setprofile(None)
    assert paths and max(map(len, paths)) <= 5, paths
