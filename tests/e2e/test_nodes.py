"""Two torchrun nodes, both on this machine."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

import rlcli
from rlcli.system import network
from tests.support.plain import relative_error
from tests.support.processes import running
from tests.support.runs import SGD, read_jsonl, saved_weights
from tests.support.vllm import as_flags


def train_on_two_nodes(project, keys, folders):
    """Each node's exit status and output."""
    flags = ["--num-processes", 2, "--num-nodes", 2, "--main-process-ip", network.LOOPBACK]
    flags += ["--main-process-port", network.free_port(), *as_flags(keys)]
    logs = [project.folder / f"node-{rank}.log" for rank in range(2)]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(running(log, "train", project.config_path, "--node-rank", rank, *flags, cwd=folder))
            for rank, (log, folder) in enumerate(zip(logs, folders, strict=True))
        ]
        return [(node.wait(300), log.read_text()) for node, log in zip(nodes, logs, strict=True)]


def test_two_nodes_make_the_update_of_one_process(project):
    alone = project.train(SGD | {"output_dir": str(project.folder / "alone")})
    (status, printed), other = train_on_two_nodes(project, SGD | {"dp_shard_size": 2}, [project.folder] * 2)
    assert (status, other) == (0, (0, "")), printed
    assert project.read("rollouts") == read_jsonl(alone / "rollouts.jsonl")
    base = saved_weights(project.config().base_model)
    assert relative_error(saved_weights(project.output) - base, saved_weights(alone) - base) < 1e-4


def test_a_node_that_has_finished_says_nothing_when_the_first_one_goes_away(tmp_path):
    flags = ["--nnodes=2", f"--master-addr={network.LOOPBACK}", f"--master-port={network.free_port()}", "--no-python"]
    done, kill_parent = tmp_path / "done", "sleep 2; kill -9 $PPID"
    scripts = [f"until [ -e {done} ]; do sleep 0.1; done; {kill_parent}", f"printenv TORCH_CPP_LOG_LEVEL; touch {done}"]
    commands = [
        [sys.executable, "-m", "rlcli.launch.agent", f"--node-rank={rank}", *flags, "sh", "-c", script]
        for rank, script in enumerate(scripts)
    ]
    with subprocess.Popen(commands[0]):
        second = subprocess.run(commands[1], capture_output=True, text=True, timeout=300)
    assert (second.returncode, second.stdout, second.stderr) == (0, "", "")


def test_an_output_folder_that_the_nodes_do_not_share_is_refused_on_both(project, tmp_path_factory):
    for status, printed in train_on_two_nodes(
        project, {"output_dir": "out"}, [project.folder, tmp_path_factory.mktemp("other")]
    ):
        assert (status, "node 1 does not see node 0's out" in printed) == (2, True), printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_processes": 3, "num_nodes": 2}, "cannot share equally"),
        ({"num_processes": 2, "num_nodes": 2, "node_rank": 2}, "ranks 0 to 1"),
        ({"num_processes": 2, "num_nodes": 2}, "--main-process-ip and --main-process-port"),
    ],
)
def test_flags_that_cannot_work_are_refused_at_once(project, options, message):
    with pytest.raises(rlcli.UserError, match=message):
        project.train(**options)
