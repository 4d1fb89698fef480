"""The tools of real MCP servers, and factories that return several tools."""

import sys
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from rlcli.commands.train import open_trainer
from rlcli.config.resolve import tools_spec
from rlcli.system.errors import Problems
from rlcli.tools.toolbox import Toolbox, describe_tools
from tests.support import toy_servers
from tests.support.tiny import make_tokenizer
from tests.support.tool_use import call, scripted
from tests.support.toy_servers import TOKEN, behind_token, mcp_server, nobody_listening, serving

MULTIPLY = call("multiply", '{"a": 6, "b": 7}')


def entry(**kwargs):
    return {"path": "rlcli.tools.mcp", "kwargs": kwargs}


def over_stdio(project, **kwargs):
    return entry(command=sys.executable, args=[toy_servers.__file__, str(project.folder / "servers")], **kwargs)


def started_servers(project):
    return list(map(int, (project.folder / "servers").read_text().split()))


@pytest.fixture
def play(project, tiny_model):
    """Trains one step with an episode for each script. Returns the prompt, and each episode's results."""

    def play(tools, scripts):
        keys = {"base_model": tiny_model(max_position_embeddings=4096), "max_steps": 1, "prompts_per_step": 1}
        keys |= {"rollout.tools": tools, "rollout.tool_workers": 1, "trl.max_completion_length": 600}
        keys |= {"trl.num_generations": len(scripts), "trl.reward_funcs": ["length.f"]}
        project.write("length.py", "def f(completions): return [len(str(c)) for c in completions]")
        with open_trainer(project.config(keys), wrap_sampler=scripted([[*s, "Done."] for s in scripts])) as trainer:
            trainer.run()
        rows = project.read("rollouts")
        results = [[message["content"] for message in row["messages"] if message["role"] == "tool"] for row in rows]
        return make_tokenizer().decode(rows[0]["prompt_ids"]), results

    return play


@contextmanager
def toolbox_of(project, loop, *entries):
    spec = tools_spec(project.config({"rollout.tools": list(entries), "rollout.tool_workers": 1}))
    problems = Problems()
    toolbox = Toolbox(spec, describe_tools(spec, problems))
    problems.raise_any()
    try:
        yield lambda name, **arguments: loop.run(toolbox.run(name, arguments)).text
    finally:
        loop.run(toolbox.close())


def test_a_step_calls_all_tools_of_a_local_server_at_once_and_leaves_no_server_behind(project, play):
    scripts = [[call("meet", "{}"), MULTIPLY]] * 3
    scripts += [[call("misbehave", f'{{"how": "{how}"}}')] for how in ("fail", "leak", "draw")]
    scripts += [[call("multiply", '{"a": "six", "self": 1}')]]
    prompt, results = play([over_stdio(project, env={"SHOP_API_KEY": TOKEN})], scripts)
    *met, [failed], leaked, drawn, [invalid] = results
    assert '"name": "multiply", "description": "Multiply two numbers."' in prompt
    assert '"required": ["a", "b"]' in prompt
    assert met == [["met", "42"]] * 3
    assert failed.startswith("Error: ") and failed.endswith("Out of stock.")
    assert (leaked, drawn) == (["<hidden>"], ["Look:\n[image left out]"])
    assert invalid.startswith("Error: ") and "valid integer" in invalid
    assert project.read("metrics")[0]["tools/failure_frequency"] == pytest.approx(2 / 10)
    assert len(started_servers(project)) == 2  # One described the tools, and one served every call.
    assert not any(map(psutil.pid_exists, started_servers(project)))


KIT = """
def make():
    def shout(**arguments):
        return arguments["some-text"].upper()

    def twice(text: str) -> str:
        \"""Repeat a text.

        Args:
            text: Which.
        \"""
        return text * 2

    parameters = {"type": "object", "properties": {"some-text": {"type": "string"}}}
    shout.schema = {"type": "function", "function": {"name": "loud", "description": "", "parameters": parameters}}
    return [shout, twice]
"""


def test_a_step_calls_chosen_tools_over_http_beside_a_factorys_list_of_tools(project, play, monkeypatch):
    monkeypatch.setenv("TOY_TOKEN", TOKEN)
    project.write("kit.py", KIT)
    with serving(behind_token(mcp_server().streamable_http_app())) as url:
        remote = entry(url=f"{url}/mcp", headers={"Authorization": "Bearer ${TOY_TOKEN}"}, tools=["meet", "multiply"])
        script = [call("meet", "{}"), MULTIPLY, call("loud", '{"some-text": "hi"}'), call("twice", '{"text": "hi"}')]
        prompt, results = play([remote, {"path": "kit.make", "kwargs": {}}], [script] * 3)
    assert results == [["met", "42", "HI", "hihi"]] * 3
    assert "misbehave" not in prompt


def test_a_local_server_that_dies_is_started_again(project, loop):
    with toolbox_of(project, loop, over_stdio(project)) as run:
        assert run("multiply", a="\ud800", b=1) == "Error: The arguments are not valid Unicode."
        assert run("misbehave", how="crash") == "Error: The connection to the tool's server was lost."
        assert run("multiply", a=2, b=3) == "6"
        psutil.Process(started_servers(project)[-1]).kill()
        assert run("multiply", a=2, b=4) == "8"
    assert not any(map(psutil.pid_exists, started_servers(project)))


def test_an_http_server_that_is_away_costs_only_the_calls_made_meanwhile(project, loop):
    with ExitStack() as stack:
        with serving(mcp_server().streamable_http_app()) as url:
            run = stack.enter_context(toolbox_of(project, loop, entry(url=f"{url}/mcp")))
        # The first time, the worker has yet to connect.
        for _ in range(2):
            assert run("multiply", a=2, b=3).startswith("Error: ")
            with serving(mcp_server().streamable_http_app(), urlsplit(url).port):
                assert run("multiply", a=2, b=3) == "6"


def test_validate_explains_each_server_that_cannot_be_used(project):
    with nobody_listening() as dead_url, serving(mcp_server().streamable_http_app()) as url:
        expected = {
            "No such file or directory": entry(command=str(project.folder / "absent")),
            "  The database is missing.": entry(
                command=sys.executable, args=["-c", "exit('The database is missing.')"]
            ),
            "`connect_timeout` of 0.1": entry(
                command=sys.executable, args=["-c", "import sys; sys.stdin.read()"], connect_timeout=0.1
            ),
            f"cannot connect to the MCP server at {dead_url}": entry(url=dead_url),
            "Did you mean `multiply`?": entry(url=f"{url}/mcp", tools=["multipy"]),
            "give either `command`": "rlcli.tools.mcp",
        }
        errors = project.validate({"rollout.tools": list(expected.values())})["errors"]
    for part in expected:
        assert part in errors
