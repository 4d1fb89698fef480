"""The OpenEnv adapter, against a server on the real library."""

import json
import os
import re
from contextlib import ExitStack, closing
from importlib.util import find_spec

import pytest

from rlcli.environments import openenv, openenv_connection
from rlcli.system.errors import UserError
from tests.support.episodes import play
from tests.support.toy_servers import TOKEN, behind_token, guessing_app, nobody_listening, serving

pytestmark = pytest.mark.skipif(
    not find_spec("openenv") and not os.environ.get("RLCLI_TEST_REQUIRE_ALL"), reason="needs openenv"
)

AS_TEXT = {"action_field": "number", "fixed_fields": {"player": "Ann"}}


@pytest.fixture(scope="module")
def url():
    with serving(guessing_app()) as url:
        yield url


@pytest.fixture
def start(url):
    """An episode whose secret number is 7."""
    with ExitStack() as stack:

        def start(**kwargs):
            episode = stack.enter_context(closing(openenv(url, **kwargs)))
            episode.reset(7)
            return episode

        yield start


def test_episodes_run_side_by_side_each_with_its_seed_and_reset_arguments(url):
    as_websocket = url.replace("http", "ws") + "/ws"
    with (
        closing(openenv(url + "/", **AS_TEXT)) as first,
        closing(openenv(as_websocket, reset_kwargs={"top": 100}, **AS_TEXT)) as second,
    ):
        assert (first.reset(42), second.reset(42)) == ("Guess below 10.", "Guess below 100.")
        assert second.step("2") == ("Wrong.", -0.25, False)
        assert first.step("<think>Perhaps 3.</think>\n2") == ("Right, Ann.", 1.0, True)
        assert second.step("42") == ("Right, Ann.", 1.0, True)


def test_the_last_json_object_is_the_action_and_cannot_override_fixed_fields(start):
    reply = 'Not {"number": 1} or {this}, but:\n```json\n{"number": 7, "player": "Bob", "metadata": {}}\n```'
    assert start().step(reply) == ("Right, Bob.", 1.0, True)
    assert start(fixed_fields={"player": "Ann"}).step(reply) == ("Right, Ann.", 1.0, True)


def test_a_model_reads_what_was_wrong_with_its_action_and_plays_on(start):
    episode = start()
    expected = {
        "seven": "Write the action as a JSON object",
        '{"a":' * 50_000: "Write the action as a JSON object",
        '{"number": 7}': "`player`: Field required",
        '{"number": 7, "player": "Bob", "luck": 1}': "`luck`: Extra inputs",
        '{"number": -1, "player": "Bob"}': "Negative numbers are illegal.",
    }
    for reply, complaint in expected.items():
        observation, reward, is_done = episode.step(reply)
        assert (observation[:7], reward, is_done) == ("Error: ", None, False)
        assert complaint in observation
    assert episode.step('{"number": 7, "player": "Bob"}')[2]
    assert "`number`: Input should be a valid integer" in start(**AS_TEXT).step("seven")[0]


def test_an_action_that_ends_the_session_ends_the_episode(start):
    assert start(**AS_TEXT).step("13")[1:] == (None, True)


@pytest.mark.parametrize(
    ("kwargs", "complaint"),
    [
        ({"action_field": "guess", "fixed_fields": {"player": "Ann", "number": 1}}, "`guess`: Extra inputs"),
        ({"action_field": "number"}, "`player`: Field required"),
        ({"action_field": "notes", "fixed_fields": {"player": "Ann", "number": 1}}, "`notes`: Input should be"),
        ({"fixed_fields": {"player": 5}}, "`player`: Input should be a valid string"),
    ],
)
def test_a_mapping_that_no_reply_could_satisfy_is_an_error_that_names_the_servers_fields(start, kwargs, complaint):
    with pytest.raises(UserError, match=f"{complaint}.*these fields: number, player, notes"):
        start(**kwargs).step('{"number": 7}')


def test_an_observation_of_several_fields_is_json_without_metadata_unless_a_field_is_chosen():
    with serving(guessing_app(shows_turns=True)) as url:
        with closing(openenv(url)) as episode:
            assert json.loads(episode.reset(1)) == {"hint": "Guess below 10.", "turns": 0}
        with closing(openenv(url, observation_field="hint")) as episode:
            assert episode.reset(1) == "Guess below 10."
        with closing(openenv(url, observation_field="hints")) as episode, pytest.raises(UserError, match="mean `hint`"):
            episode.reset(1)


def test_a_full_server_is_tried_again_and_then_explained(monkeypatch):
    with (
        serving(guessing_app(max_sessions=1)) as url,
        closing(openenv(url)) as first,
        closing(openenv(url, connect_timeout=0)) as impatient,
        closing(openenv(url, connect_timeout=600)) as patient,
    ):
        first.reset(1)
        with pytest.raises(UserError, match=r"`max_concurrent_envs`.*`rollout\.max_concurrent_episodes`"):
            impatient.reset(1)
        # The first session ends only once the next episode has been turned away.
        monkeypatch.setattr(openenv_connection, "sleep", lambda seconds: first.close())
        assert patient.reset(1) == "Guess below 10."


def test_headers_reach_the_server():
    with serving(behind_token(guessing_app())) as url:
        with closing(openenv(url, headers={"Authorization": f"Bearer {TOKEN}"})) as episode:
            assert episode.reset(1) == "Guess below 10."
        with closing(openenv(url)) as episode, pytest.raises(UserError, match=r"403.*`headers`"):
            episode.reset(1)


def test_a_wrong_url_is_explained():
    with nobody_listening() as url:
        with closing(openenv(url, connect_timeout=0)) as episode, pytest.raises(UserError, match=re.escape(url)):
            episode.reset(1)
        with pytest.raises(UserError, match="Give an http, https, ws or wss URL"):
            openenv(url.removeprefix("http://"))


def test_a_run_plays_on_a_server_whose_address_comes_from_the_environment(project, url, monkeypatch):
    monkeypatch.setenv("GAME_SERVER", url)
    keys = {
        "rollout.environment": {"path": "rlcli.environments.openenv", "kwargs": AS_TEXT | {"url": "${GAME_SERVER}"}}
    }
    keys |= {
        "datasets": None,
        "trl.max_completion_length": 200,
        "sequence_len": 50,
        "rollout.max_concurrent_episodes": 1,
    }
    digits = list("0123456789")
    rising, falling = play(project, keys, [digits, digits[::-1]])
    for row in (rising, falling):
        assert row["rewards"]["environment"] == sum(turn["rewards"]["environment"] for turn in row["turns"])
    assert "Right, Ann." in (rising["last_observation"], falling["last_observation"])
    assert not any(url.encode() in data for data in project.files().values())
