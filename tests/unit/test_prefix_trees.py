"""Whatever samples have in common is computed once, and that changes no result."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlcli.training.micro_batch import make_micro_batch
from rlcli.training.packing import COPIED_KEYS_PER_TOKEN, blank_sample, pack_pieces, shareable
from rlcli.types import Batch, Group, Image, ModelInput, Task
from tests.support.batches import CPU, make_config, make_episode, make_learner, tokens_of, weight_change
from tests.support.plain import gradient_of, load_plain, plain_logprobs, relative_error
from tests.support.tiny import PACKED

# With two kinds of token, paths fork everywhere, repeat each other and end inside each other.
texts = st.lists(st.integers(0, 1), min_size=1, max_size=8)
rollouts = st.lists(st.tuples(texts, texts), min_size=1, max_size=12)


def sample_of(prompt, ids, images=()):
    return replace(blank_sample(0, len(ids)), prompt=ModelInput(prompt, images), ids=ids)


def rows_of(samples, budget, ranks=1, is_long=lambda length: False):
    packs = pack_pieces(shareable(samples, is_long), budget, ranks)
    return [(pack, make_micro_batch(pack, CPU.device).row) for pack in packs if pack]


def tokens_computed(samples, budget, **options):
    return sum(len(row.ids) for _, row in rows_of(samples, budget, **options))


@given(rollouts)
def test_a_row_has_one_token_for_each_different_prefix(pairs):
    prefixes = {tuple((prompt + ids)[:end]) for prompt, ids in pairs for end in range(1, len(prompt + ids))}
    assert tokens_computed([sample_of(*pair) for pair in pairs], budget=1000) == len(prefixes)


@given(rollouts, st.integers(0, 30), st.integers(1, 3))
def test_each_target_is_predicted_from_its_own_history_and_rows_keep_their_limits(pairs, budget, ranks):
    found = []
    for pack, row in rows_of([sample_of(*pair) for pair in pairs], budget, ranks):
        [samples] = pack
        history, keys = [], row.key_index.split(row.sequences.key_lengths)
        for queries, own in zip(row.sequences.query_lengths, keys, strict=True):
            history += [row.ids[own[:end]].tolist() for end in range(len(own) - queries + 1, len(own) + 1)]
        assert row.positions.tolist() == [len(seen) - 1 for seen in history]
        found += [[*history[place], target] for place, target in zip(row.predictors, row.targets.tolist(), strict=True)]
        if len(samples) > 1:
            assert max(len(row.ids), len(row.targets) - len(samples)) <= budget
            assert len(row.key_index) <= (1 + COPIED_KEYS_PER_TOKEN) * budget
    assert sorted(found) == sorted(prompt + ids[:end] for prompt, ids in pairs for end in range(1, len(ids) + 1))


def test_rows_are_cut_between_groups_and_repeat_only_the_system_prompt():
    system = [1] * 20
    samples = [sample_of(system + [group] * 10, [number] * 6) for group in range(2, 8) for number in range(4)]
    # A group adds 10 + 4 x 5 tokens, so a row has room for two and a half.
    assert [len(row.ids) for _, row in rows_of(samples, budget=100)] == [20 + 2 * 30] * 3


def test_an_agents_later_sequence_reuses_its_earlier_one():
    first_turns = [sample_of([1, 2, 3], [reply] * 5) for reply in (4, 5)]
    second_turns = [sample_of([1, 2, 3, *[reply] * 4, 9], [7, 8]) for reply in (4, 5)]
    assert tokens_computed(first_turns + second_turns, budget=100) == 3 + 2 * (4 + 1 + 1)


def test_equal_tokens_are_not_shared_between_other_images_or_across_longropes_switch():
    cat, dog = Image(b"cat"), Image(b"dog")
    assert tokens_computed([sample_of([1, 2], [3], (image,)) for image in (cat, dog, cat)], budget=100) == 4
    short_and_long = [sample_of([1, 2], [3]), sample_of([1, 2], [3, 4])]
    assert tokens_computed(short_and_long, budget=100, is_long=lambda length: length > 3) == 5


@pytest.mark.parametrize("name", PACKED)
def test_the_gradient_of_a_deep_tree_equals_plain_forward_passes(name, tiny_model):
    generator, plain = random.Random(0), load_plain(tiny_model(name))

    def text(length):
        return generator.choices([11, 12], k=length)

    system, batch = text(9), Batch([])
    for length in (1, 3, 6):
        prompt = system + text(length)
        episodes = [make_episode(prompt, text(size), advantage=generator.gauss()) for size in (1, 2, 5, 9)]
        batch.groups.append(Group(Task(""), episodes))
    tokens = sum(episode.sampled_length for episode in batch.episodes)
    for episode in batch.episodes:
        (episode.advantage * plain_logprobs(plain, *tokens_of(episode)).sum() / tokens).backward()

    change, _ = weight_change(make_learner(make_config(tiny_model(name))), batch)
    assert relative_error(change, gradient_of(plain)) < 1e-4
