"""`--launcher ray` on a real cluster, whose nodes cannot see the user's code."""

import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support import ray_cluster
from tests.support.plain import relative_error
from tests.support.processes import assert_all_end, running, wait_for, wait_for_text
from tests.support.runs import SGD, read_jsonl, saved_weights
from tests.support.vllm import MODEL_SHAPE, USE_VLLM, as_flags, needs_vllm

pytestmark = ray_cluster.needs_namespaces

GATE = """
import os, time
from pathlib import Path

def gate(completions, trainer_state, **_):
    while trainer_state.global_step >= 3 and os.path.exists({closed!r}):
        time.sleep(0.1)
    return [float(Path(__file__).with_name("score.txt").read_text())] * len(completions)
"""


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def cluster(private):
    with ray_cluster.cluster(hidden=private) as space:
        yield space


@pytest.fixture
def project(project, private):
    """Its code is in the private folder. While the file `closed` exists, the fourth step cannot end."""
    shutil.move(project.folder / "rewards.py", private / "rewards.py")
    (private / "gate.py").write_text(GATE.format(closed=str(project.folder / "closed")))
    (private / "score.txt").write_text("0.5")
    text = project.config_path.read_text().replace(
        "  - rewards.letters", f"  - {private}/gate.py:gate\n  - rewards.letters"
    )
    project.config_path.write_text(f"{text}search_paths: [{private}]\n")
    project.log = project.folder / "console.log"
    return project


def on_ray(space, project, keys, processes=2):
    arguments = ["train", project.config_path, "--launcher", "ray", "--num-processes", processes, *as_flags(keys)]
    return running(project.log, *arguments, prefix=space.prefix, env=space.environment, cwd=project.folder)


def finished(space, project, keys, processes=2):
    with on_ray(space, project, keys, processes) as run:
        return run.wait(300), project.log.read_text()


def workers(space):
    """The run's processes on this test's cluster. Each is a watchdog's child, and a Ray actor's grandchild."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            is_worker = process.cmdline()[1:4] == ["-uP", "-m", "rlcli.launch.worker"]
            found += [process] if is_worker and process.environ().get("RAY_TMPDIR") == str(space.folder) else []
    return sorted(found, key=lambda process: ("WORLD_SIZE" not in process.environ(), process.environ()["RANK"]))


def test_two_nodes_that_lose_workers_make_the_updates_of_one_process(cluster, project):
    keys = SGD | {"max_steps": 4, "save_steps": 2}
    alone = project.train(keys | {"output_dir": str(project.folder / "alone")})
    project.write("closed", "")
    with on_ray(cluster, project, keys | {"dp_shard_size": 2}) as run:
        wait_for_text(run, project.log, "step 3/4")
        first = workers(cluster)
        first[1].kill()
        wait_for(lambda: project.log.read_text().count("step 3/4") == 2 or run.poll() is not None)
        second = workers(cluster)
        second[0].parent().parent().kill()  # The leader's Ray actor.
        wait_for_text(run, project.log, "(2 of 3). Ray lost a worker")
        (project.folder / "closed").unlink()
        assert run.wait(300) == 0, project.log.read_text()

    printed = project.log.read_text()
    assert "trainer on 127.0.0.2 (CPU), 127.0.0.3 (CPU)" in printed
    assert "(1 of 3). Process 1 was killed" in printed
    assert_all_end(first + second)
    assert [row["step"] for row in project.read("metrics")] == [1, 2, 3, 4]
    assert project.read("rollouts") == read_jsonl(alone / "rollouts.jsonl")
    base = saved_weights(project.config().base_model)
    assert relative_error(saved_weights(project.output) - base, saved_weights(alone) - base) < 1e-4


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_to_the_launcher_ends_every_process(cluster, project, number, status):
    project.write("closed", "")
    with on_ray(cluster, project, {"max_steps": 4}) as run:
        wait_for_text(run, project.log, "step 3/4")
        started = [one for worker in workers(cluster) for one in (worker, *worker.children(recursive=True))]
        run.send_signal(number)
        assert run.wait(60) == status, project.log.read_text()
    assert_all_end(started, seconds=60)
    assert (project.output / "checkpoint-3").exists() or number == signal.SIGKILL


def test_too_few_resources_are_an_error(cluster, project):
    status, printed = finished(cluster, project, {"ray.placement_timeout": 1}, processes=3)
    assert (status, "could not place 3 CPUs for 3 trainers. The cluster has 2 CPUs" in printed) == (1, True), printed


def test_an_output_folder_that_the_nodes_do_not_see_is_refused(cluster, project, private):
    status, printed = finished(cluster, project, {"output_dir": private / "out"})
    assert (status, "`output_dir`: the node at 127.0.0.2 does not see" in printed) == (2, True), printed


def test_an_output_folder_that_ray_would_delete_is_refused(project):
    with ray_cluster.namespace() as space:
        status, printed = finished(space, project, {"output_dir": "runtime_resources/working_dir_files/out"})
    assert (status, "which Ray deletes" in printed) == (2, True), printed


def test_a_mistake_is_reported_once_and_never_retried(project):
    """On a local cluster, which the run starts."""
    with ray_cluster.namespace() as space:
        status, printed = finished(space, project, {"trl.reward_funcs": "rewards.leters"}, processes=1)
    assert (status, printed.count("Did you mean `letters`"), "Restarting" in printed) == (2, 1, False), printed


@needs_vllm
def test_ray_places_the_server_and_replaces_it(cluster, project, tiny_model):
    keys = USE_VLLM | {"base_model": tiny_model(**MODEL_SHAPE), "adapter": "lora", "max_steps": 5}
    project.write("closed", "")
    with on_ray(cluster, project, keys, processes=1) as run:
        wait_for_text(run, project.log, "step 3/5")
        _, server = workers(cluster)
        started = server.children(recursive=True)
        next(process for process in started if "EngineCore" in " ".join(process.cmdline())).kill()
        (project.folder / "closed").unlink()
        assert run.wait(600) == 0, project.log.read_text()
    assert_all_end(started)
    printed = project.log.read_text()
    assert ("(1 of 3). vLLM" in printed, printed.count("step 1/5")) == (True, 1), printed
    metrics = project.read("metrics")
    assert [row["step"] for row in metrics] == [1, 2, 3, 4, 5]
    assert max(row["sampler/logprob_gap"] for row in metrics) < 1e-3


FROM_PYTHON = """
import sys, rlcli
steps, offset = [], 3
keys = {"launcher": "ray", "trl.reward_funcs": lambda completions: [offset] * len(completions)}
rlcli.train(rlcli.load_config(sys.argv[1], keys), on_step=steps.append)
assert [(row["step"], row["reward"]) for row in steps] == [(1, 3), (2, 3)], steps
"""


def test_a_closure_reaches_the_cluster_and_each_step_comes_back(cluster, project):
    command = [*cluster.prefix, sys.executable, "-c", FROM_PYTHON, project.config_path]
    result = subprocess.run(command, env=cluster.environment, cwd=project.folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
