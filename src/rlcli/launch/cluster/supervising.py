"""Relay what the processes print, wait for their end, and tell a lost worker from a failure."""

import sys
import time
from contextlib import suppress

import ray
from ray.exceptions import RayError

from rlcli.launch.cluster.actor import Status
from rlcli.launch.cluster.placement import LOSSES, PlacedProcess, Placement
from rlcli.launch.mailbox import ended_without_a_word
from rlcli.system import interrupts
from rlcli.system.errors import RunError, ServerLost, UserError, WorkerLost

POLL_SECONDS = 0.25
ECHO_SECONDS = 3  # A trainer may report a broken connection before the loss behind it shows.
SAVE_SECONDS = 1800


def supervise(placement: Placement) -> None:
    try:
        while not _have_finished(placement.trainers):
            if failure := _failure_of(placement.servers):
                _save_and_stop(placement.trainers)
                raise failure
            time.sleep(POLL_SECONDS)
    except interrupts.Interrupted:
        _save_and_stop(placement.trainers)
        raise


def _have_finished(trainers: list[PlacedProcess]) -> bool:
    """Raises the earliest error, of which any others are only the echo."""
    endings = sorted(
        (status.ending for status in _trainer_statuses(trainers) if status.ending), key=lambda one: one.time
    )
    error = next((ending.error for ending in endings if ending.error), None)
    if error is None:
        return len(endings) == len(trainers)
    if isinstance(error, KeyboardInterrupt):
        raise WorkerLost("A process was told to stop.")
    if type(error) is RunError:
        time.sleep(ECHO_SECONDS)
        _trainer_statuses(trainers)
    raise error


def _failure_of(servers: list[PlacedProcess]) -> Exception | None:
    try:
        ended = [status for status in _statuses(servers) if status.ending or status.has_vanished]
    except LOSSES:
        return WorkerLost("Ray lost a vLLM server.")
    if not ended:
        return None
    error = ended[0].ending and ended[0].ending.error
    if isinstance(error, UserError):
        return error
    return ServerLost(str(error) if isinstance(error, RunError) else "A vLLM server was stopped.")


def _save_and_stop(trainers: list[PlacedProcess]) -> None:
    """The leader saves a checkpoint, and then reports its own interruption, which ends the wait."""
    deadline = time.monotonic() + SAVE_SECONDS
    with suppress(UserError, RunError, RayError):
        if all(ray.get([worker.actor.interrupt.remote() for worker in trainers])):
            while not _have_finished(trainers) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)


def _trainer_statuses(trainers: list[PlacedProcess]) -> list[Status]:
    everyone = _statuses(trainers)
    for rank, status in enumerate(everyone):
        if status.has_vanished:
            raise ended_without_a_word(rank)
    return everyone


def _statuses(workers: list[PlacedProcess]) -> list[Status]:
    with interrupts.deferred():  # What has been fetched must be printed.
        everyone: list[Status] = ray.get([worker.actor.status.remote() for worker in workers])
        sys.stdout.write("".join(status.printed for status in everyone))
        sys.stdout.flush()
    return everyone
