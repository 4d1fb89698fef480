"""Servers that die at once, never answer or will not stop. These need no vLLM."""

import json
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx
import psutil
import pytest

import rlcli
from rlcli.sampling.vllm import client
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system import network
from tests.support.processes import assert_all_end, descendants, is_alive, running, wait_for
from tests.support.runs import ROOT
from tests.support.vllm import as_flags


@pytest.fixture
def fake(project, monkeypatch):
    """Installs a fake vLLM with a fault, and returns the keys that use it."""

    def install(fault, version="0.32.0"):
        project.write("env/bin/vllm", f"#!{sys.executable}\n" + (ROOT / "tests/support/fake_vllm.py").read_text())
        project.write(f"env/lib/python3/site-packages/vllm-{version}.dist-info/METADATA", f"Version: {version}\n")
        (project.folder / "env/bin/vllm").chmod(0o755)
        monkeypatch.setenv("FAKE_VLLM", fault)
        monkeypatch.setenv("FAKE_VLLM_REPORT", str(project.folder / "seen.json"))
        return {"trl.use_vllm": True, "vllm.executable": "env/bin/vllm"}

    return install


def seen(project):
    return json.loads((project.folder / "seen.json").read_text())


def assert_fake_is_gone(project):
    for pid in seen(project)["pids"]:
        with suppress(psutil.NoSuchProcess):
            assert not is_alive(psutil.Process(pid))


def test_a_server_that_exits_at_once_fails_the_run_with_its_status_and_log(project, fake, monkeypatch):
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(name, "0")
    with pytest.raises(rlcli.RunError, match=r"(?s)exited with status 3.*vllm.log:.*no room for the cache"):
        project.train(fake("short-lived"))
    assert_fake_is_gone(project)

    arguments, environment = seen(project)["arguments"], seen(project)["environment"]
    assert not {"RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"} & set(environment)
    assert environment["VLLM_NO_USAGE_STATS"] == "1"
    assert arguments[arguments.index("--host") + 1] == "127.0.0.1"
    assert len(environment["RLCLI_VLLM_TOKEN"]) > 30
    assert environment["RLCLI_VLLM_TOKEN"] not in " ".join(arguments)


@pytest.mark.parametrize("fault", ["silent", "stubborn"])
def test_a_server_that_never_answers_meets_the_deadline_and_is_ended(project, fake, fault):
    with pytest.raises(rlcli.RunError, match=rf"(?s)not ready after.*vllm_server_timeout.*to be {fault}"):
        project.train(fake(fault) | {"trl.vllm_server_timeout": 2})
    assert_fake_is_gone(project)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_descendant_outlives_a_run_that_is_ended_during_start_up(project, fake, number):
    with running(project.folder / "log", "train", project.config_path, *as_flags(fake("stubborn"))) as process:
        wait_for((project.folder / "seen.json").exists)
        processes = descendants(process)
        assert set(seen(project)["pids"]) <= {one.pid for one in processes}
        process.send_signal(number)
        assert_all_end(processes)
        assert process.wait(15) == (-number if number == signal.SIGKILL else 128 + number)


def test_a_local_address_with_nothing_there_gets_a_server_on_loopback(project, fake):
    port = network.free_port()
    with pytest.raises(rlcli.RunError, match="exited"):
        project.train(fake("short-lived") | {"trl.vllm_server_host": "0.0.0.0", "trl.vllm_server_port": port})
    assert f"--host 127.0.0.1 --port {port}" in " ".join(seen(project)["arguments"])


def test_something_else_on_the_port_is_refused_and_left_running(project, fake):
    class Healthy(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Healthy) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        with pytest.raises(rlcli.UserError, match="is not a vLLM server"):
            project.train(fake("short-lived") | {"vllm.port": other.server_port})
        assert httpx.get(f"http://127.0.0.1:{other.server_port}").is_success
        other.shutdown()


def test_an_untested_version_is_named_with_the_way_on(project, fake, capsys):
    with pytest.raises(rlcli.RunError):
        project.train(fake("short-lived", version="0.9.2"))
    assert "vLLM 0.9.2 is untested: rlcli supports 0.32 to 0.35" in capsys.readouterr().out


def test_a_missing_vllm_is_named_with_the_ways_on(project, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(rlcli.UserError, match=r"not installed. Run `pip install .*trl.use_vllm: false"):
        project.train({"trl.use_vllm": True})
    project.train()
    assert "vllm" not in sys.modules


@pytest.mark.parametrize(("method", "route"), [("post", "/v1/load_lora_adapter"), ("get", "/rlcli/checksums")])
def test_a_request_that_a_dying_server_leaves_hanging_is_given_up_at_once(monkeypatch, loop, method, route):
    monkeypatch.setattr(client, "HEALTH_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        ours = client.VllmClient(ServerRecord(*listener.getsockname()), timeout=600, loop=loop)
        request = threads.submit(getattr(ours, method), route, adapter="step-3")
        with listener.accept()[0]:
            listener.close()
            with pytest.raises(client.ServerDown, match=f"stopped during {route}$"):
                request.result(60)
