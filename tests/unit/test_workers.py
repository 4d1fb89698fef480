"""The host for users' code, in real processes."""

import asyncio
import subprocess
import sys
from functools import partial

import pytest

from rlcli.workers.host import CallFailed
from rlcli.workers.worker import CallTimedOut, Session, SessionLost, Worker, WorkerProcess
from tests.support.runs import ROOT
from tests.support.sessions import Game


@pytest.fixture
def games(loop):
    """Two hundred open sessions in one worker."""
    worker = Worker(partial(WorkerProcess, is_quiet=False))
    sessions = [Session(worker, partial(Game, start)) for start in range(200)]
    loop.run(all_of(session.open() for session in sessions))
    yield sessions
    loop.run(worker.close())


async def all_of(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def test_each_session_keeps_its_own_state(loop, games):
    for total in (1, 2):
        assert loop.run(all_of(game.call("add", 1) for game in games)) == [start + total for start in range(200)]


def test_replies_reach_their_callers_in_whatever_order_they_come(loop, games):
    # Each call ends only after the next one has, so the replies come last to first.
    assert loop.run(all_of(game.call("wait_for_next", 199) for game in games)) == list(range(200))


def test_a_call_that_times_out_costs_the_others_in_its_process_nothing(loop, games):
    hung = loop.submit(games[0].call("sleep", 60, timeout=0.2))
    waiting = loop.submit(games[1].call("wait_for_next", 2))
    with pytest.raises(CallTimedOut):
        hung.result()
    assert (loop.run(games[2].call("wait_for_next", 2)), waiting.result()) == (2, 1)


def test_a_session_whose_process_has_died_is_never_quietly_replaced(loop, games):
    loop.run(games[0].call("add", 5))
    with pytest.raises(CallFailed, match="exited with status 3"):
        loop.run(games[1].call("crash", 3))
    with pytest.raises(SessionLost):
        loop.run(games[0].call("add", 1))
    loop.run(games[0].open())
    assert loop.run(games[0].call("add", 1)) == 1


SUSPENDED_JOB = """
import os
from functools import partial
from rlcli.system.event_loop import EventLoop
from rlcli.workers.worker import Session, Worker, WorkerProcess
from tests.support.sessions import Game

loop, worker = EventLoop(), Worker(partial(WorkerProcess, is_quiet=False))
game = Session(worker, partial(Game, 7))
loop.run(game.open())
call = loop.submit(game.call("suspend_caller", (os.getpid(), 2), timeout=1.5))
print(call.result())
loop.run(worker.close())
"""


def test_time_for_which_the_job_was_suspended_counts_towards_no_timeout():
    job = subprocess.run([sys.executable, "-c", SUSPENDED_JOB], capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert job.stdout == "7\n", job.stderr


def test_plain_code_may_run_an_event_loop_of_its_own(loop, games):
    assert loop.run(games[7].call("run_own_loop")) == 7
