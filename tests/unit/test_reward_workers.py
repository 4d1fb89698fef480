"""Rewards that hang, crash or raise, in real worker processes."""

import psutil
import pytest

from rlcli import RunError, UserError
from rlcli.config.resolve import rewards_spec
from rlcli.rewards.trial import check_rewards
from rlcli.system.errors import Problems
from tests.support.scoring import score, scores

WORKERS = {"rewards.workers": 1, "rewards.timeout": 2}
FAULTS = {
    "while True: pass": "did not finish within 2 s",
    "os.abort()": "was ended by SIGABRT",
    "os._exit(3)": "exited with status 3",
    "1 / 0": r'judge.py", line 4.*ZeroDivisionError',
}


def failing_on_row_2(fault):
    return f"import os\ndef f(answer):\n    if 2 in answer:\n        {fault}\n    return answer"


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("fault", list(FAULTS)[:2])
def test_a_fault_stops_the_run_and_names_the_function_and_the_row(project, fault):
    with pytest.raises(RunError, match=rf"(?s)`f` failed on row 2.*{FAULTS[fault]}.*rewards.on_error: skip"):
        score(project, "judge.f", WORKERS, source=failing_on_row_2(fault))


@pytest.mark.parametrize("fault", list(FAULTS)[2:])
def test_a_skipped_fault_is_a_missing_score_and_the_worker_goes_on(project, fault, caplog):
    keys = WORKERS | {"rewards.on_error": "skip"}
    rollouts, _ = score(project, ["judge.f", "rewards.letters"], keys, source=failing_on_row_2(fault))
    assert [rollout.rewards for rollout in rollouts[::4]] == [{"f": 1, "letters": 1}, {"f": None, "letters": 1}]
    assert "`f` failed and was skipped.\nOn row 2" in caplog.text


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_fault_in_a_per_group_reward_is_traced_to_its_row(project, kind):
    source = failing_on_row_2("1 / 0").replace("def", kind)
    with pytest.raises(RunError, match=r"(?s)`f` failed on row 2.*ZeroDivisionError"):
        score(project, [{"path": "judge.f", "per_group": True}], WORKERS, source=source)


def test_the_calls_of_an_async_per_group_reward_run_side_by_side(project):
    source = "import asyncio\nboth = asyncio.Barrier(2)\nasync def f(answer):\n    await both.wait()\n    return answer"
    assert scores(project, [{"path": "judge.f", "per_group": True}], WORKERS, source=source) == [1] * 4 + [2] * 4


def test_a_wrapper_of_a_built_in_reward_still_gets_the_whole_step(project):
    source = "import functools, rlcli.rewards\ninner = rlcli.rewards.length(8)\n"
    source += "@functools.wraps(inner)\ndef f(completion_ids): return inner(completion_ids)"
    project.write("judge.py", source)
    config = project.config({"trl.reward_funcs": ["judge.f", "rlcli.rewards.valid_json"]})
    rewards = check_rewards(rewards_spec(config), {}, 4, 0, Problems(config._origin.locate))
    assert [reward.is_built_in for reward in rewards] == [False, True]


def test_a_passing_fault_costs_no_score(project, caplog):
    source = "calls = []\ndef f(answer):\n    calls.append(1)\n    return [a / (len(calls) > 1) for a in answer]"
    assert scores(project, "judge.f", source=source) == [1] * 4 + [2] * 4
    assert "failed, but then worked group by group" in caplog.text


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_reward_may_use_signal_alarm(project, kind):
    source = f"""
import signal, time
def ring(*_): raise TimeoutError
{kind} f(answer):
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try: time.sleep(60)
    except TimeoutError: return [1] * len(answer)
"""
    assert scores(project, "judge.f", WORKERS, source=source) == [1] * 8


def test_workers_share_out_whole_groups_and_run_without_torch(project):
    source = "import os, sys\ndef f(group_id): return [os.getpid() * ('torch' not in sys.modules) for _ in group_id]"
    found = scores(project, "judge.f", {"rewards.workers": 2}, source=source)
    assert found == [found[0]] * 4 + [found[4]] * 4
    assert len({0, psutil.Process().pid, *found}) == 4


def test_random_rewards_are_the_same_in_a_worker_and_without(project):
    drawn = scores(project, "rewards.lottery", WORKERS)
    assert drawn == scores(project, "rewards.lottery")
    assert len(set(drawn)) == 8


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("kind", "child_does"), [("def", "pass"), ("def", "raise SystemExit"), ("async def", "await asyncio.sleep(0.01)")]
)
def test_a_forked_child_never_answers_for_its_parent(project, workers, kind, child_does):
    source = f"""
import asyncio, os
{kind} f(answer):
    if child := os.fork():
        os.waitpid(child, 0)  # So that a child that answers does so first.
        return answer
    {child_does}
    return [-1] * len(answer)
"""
    rewards = ["judge.f", {"path": "judge.f", "name": "again"}]
    episodes, _ = score(project, rewards, WORKERS | {"rewards.workers": workers}, source=source)
    assert [episode.rewards for episode in episodes[::4]] == [{"f": 1, "again": 1}, {"f": 2, "again": 2}]


def test_a_crash_on_import_is_explained(project):
    with pytest.raises(UserError, match=r"cannot load `judge.f`. Its process exited with status 7"):
        score(project, "judge.f", WORKERS, source="import os\nos._exit(7)")
