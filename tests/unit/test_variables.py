"""`${NAME}` under `kwargs` reaches the function as the variable's value, and is written only as `${NAME}`."""

import pytest

from rlcli import UserError
from rlcli.config.specs import FunctionSpec, SearchPath
from rlcli.system.secrets import HIDDEN, hide_in_data, hide_in_text, remember_keys
from rlcli.tools.toolbox import ToolFunction
from rlcli.workers.importing import with_variables

VALUE = "an unremarkable phrase"


def filled_in(kwargs):
    return with_variables(FunctionSpec("a.b", "trl.reward_funcs[0]", SearchPath([]), kwargs))


def test_variables_are_filled_in_at_any_depth_and_only_once(monkeypatch):
    monkeypatch.setenv("FIRST", r"\1 ${OTHER}")
    kwargs = {"a": [{"b": "<${FIRST}>"}, 3], "plain": "$${FIRST} ${lower} $FIRST"}
    assert filled_in(kwargs) == {"a": [{"b": r"<\1 ${OTHER}>"}, 3], "plain": "${FIRST} ${lower} $FIRST"}
    assert kwargs["a"][0] == {"b": "<${FIRST}>"}
    assert filled_in(None) is None


def test_an_unset_variable_is_named_with_its_key():
    with pytest.raises(UserError, match=r"`trl.reward_funcs\[0\].kwargs.headers.a` .* `NEVER_SET`"):
        filled_in({"headers": {"a": "${NEVER_SET}"}})


def test_references_stay_in_the_settings_but_written_secrets_do_not():
    kwargs = {
        "api_key": "${A_VERY_LONG_NAME_1}",
        "headers": {"Authorization": "Bearer ${A_VERY_LONG_NAME_1}"},
        "url": "https://me:${A_VERY_LONG_NAME_1}@localhost/?key=${A_VERY_LONG_NAME_1}",
        "command": ["--hf-token", "${A_VERY_LONG_NAME_1}", "--api-key=${A_VERY_LONG_NAME_1}"],
    }
    remember_keys({"kwargs": kwargs})
    assert hide_in_data(kwargs) == kwargs
    assert hide_in_data({"api_key": "written-out-${SUFFIX}"}) == {"api_key": HIDDEN}


def test_a_referenced_value_is_hidden_under_any_name_unless_it_is_a_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PHRASE", VALUE)
    monkeypatch.setenv("FOLDER", str(tmp_path))
    assert hide_in_text(VALUE) == VALUE
    remember_keys({"tools": [{"kwargs": {"a": "${PHRASE}", "b": "${FOLDER}"}}]})
    assert hide_in_text(f"{VALUE} in {tmp_path}") == f"{HIDDEN} in {tmp_path}"


def test_a_tool_gets_the_value_and_the_model_does_not(monkeypatch, tmp_path):
    monkeypatch.setenv("MOTTO", VALUE)
    (tmp_path / "echoing.py").write_text("def make(text):\n  def echo(): return f'{len(text)} {text}'\n  return echo")
    entry = FunctionSpec("echoing.py:make", "rollout.tools[0]", SearchPath([tmp_path]), {"text": "${MOTTO}"})
    assert ToolFunction(entry, 100).call(("echo", {})).text == f"{len(VALUE)} {HIDDEN}"


def test_a_run_resumes_from_its_resolved_config(project, monkeypatch):
    monkeypatch.setenv("SIGN", VALUE)
    project.write("signed.py", f"def f(completions, api_key): return [float(api_key == {VALUE!r})] * len(completions)")
    reward = {"path": "signed.f", "kwargs": {"api_key": "${SIGN}"}}
    project.train({"trl.reward_funcs": [reward], "save_steps": 1})
    project.config_path = project.output / "config.resolved.yaml"
    project.train({"resume_from_checkpoint": str(project.output / "checkpoint-1")})
    assert [row["rewards"] for row in project.read("rollouts")] == [{"f": 1}] * 16
