"""A real Ray cluster of two nodes, in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from rlcli.system.watchdog import WatchedProcess
from tests.support.processes import wait_for

RAY = str(Path(sys.executable).with_name("ray"))
UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
NODES = {"127.0.0.2": 1, "127.0.0.3": 1}  # Address and CPUs.
HEAD = "127.0.0.2:6379"

_can_isolate = shutil.which("ip") and shutil.which("unshare") and subprocess.run([*UNSHARE, "true"]).returncode == 0
needs_namespaces = pytest.mark.skipif(
    not _can_isolate and not os.environ.get("RLCLI_TEST_REQUIRE_ALL"),
    reason="needs iproute2 and user namespaces, to keep Ray off the network",
)


class Namespace:
    def __init__(self, holder, folder):
        self.prefix = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        self.folder = folder
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(folder), "HF_HUB_OFFLINE": "1"}
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "only-for-this-test-cluster"}


@contextmanager
def namespace():
    script = "ip link set lo up && echo && read nothing"
    with (
        subprocess.Popen([*UNSHARE, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder,
        tempfile.TemporaryDirectory() as folder,  # Short, as Ray keeps sockets there.
    ):
        assert holder.stdout.readline()
        yield Namespace(holder, Path(folder))


@contextmanager
def node(space, address, cpus, hidden):
    """To this node, the folder `hidden` is empty."""
    number = int(address.rpartition(".")[2])
    command = [RAY, "start", "--block", f"--node-ip-address={address}", f"--num-cpus={cpus}", "--num-gpus=0"]
    command += ["--object-store-memory=100000000", "--disable-usage-stats", "--dashboard-agent-listen-port=0"]
    command += [f"--min-worker-port={number}0000", f"--max-worker-port={number}0999"]
    command += ["--head", "--include-dashboard=false"] if HEAD.startswith(address) else [f"--address={HEAD}"]
    hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hidden)]
    log = space.folder / f"{address}.log"
    with log.open("wb") as output:
        process = WatchedProcess([*space.prefix, *hiding, *command], space.environment, output)
    try:
        wait_for(lambda: "runtime started" in log.read_text() or process.exit_code is not None)
        assert process.exit_code is None, log.read_text()
        yield process
    finally:
        process.stop()


@contextmanager
def cluster(hidden):
    with namespace() as space, ExitStack() as stack:
        for address, cpus in NODES.items():
            stack.enter_context(node(space, address, cpus, hidden))
        space.environment["RAY_ADDRESS"] = HEAD
        yield space
