"""A teacher on a stock `vllm serve`."""

import os
from contextlib import suppress

import httpx
import pytest

import rlcli
from rlcli.system import network
from rlcli.system.watchdog import WatchedProcess
from tests.support.plain import load_plain
from tests.support.processes import wait_for
from tests.support.stages import PLAIN, assert_distillation_is_a_plain_one, write_rows
from tests.support.tiny import make_tokenizer
from tests.support.vllm import MODEL_SHAPE, needs_vllm

pytestmark = needs_vllm


@pytest.fixture(scope="module")
def teacher(tiny_model):
    return tiny_model(**MODEL_SHAPE, num_hidden_layers=3)


@pytest.fixture(scope="module")
def address(teacher, quick_vllm):
    port = network.free_port()
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 64 --served-model-name big"
    flags += " --no-enable-chunked-prefill --num-gpu-blocks-override 128"
    variables = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}
    variables |= {"VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    server = WatchedProcess([quick_vllm.executable, "serve", teacher, *flags.split()], os.environ | variables, None)
    try:
        wait_for(lambda: answers(port) or server.exit_code is not None)
        yield f"127.0.0.1:{port}"
    finally:
        server.stop()
    assert network.can_bind(network.LOOPBACK, port), "a restart would find the port in use"


def answers(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False


def test_the_update_equals_a_plain_replay(project, teacher, address):
    hints = {row["prompt"]: row["hint"] for row in write_rows(project)}
    project.train(PLAIN | {"teacher": {"server": f"http://{address}/v1", "context_field": "hint"}, "val_set_size": 2})

    def prompt_of(rollout):
        return make_tokenizer().encode(f"{hints[rollout['prompt']]}\n\n{rollout['prompt']}")

    base = project.config().base_model
    assert_distillation_is_a_plain_one(base, None, project.output, load_plain(teacher), prompt_of=prompt_of)
    assert all(row["teacher/kl"] > 0 for row in project.read("eval"))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"tokens": ["<new>"]}, "has another tokenizer: id 258 is `<new>`"),
        ({"teacher.model": "small"}, "serves `big`, not `small`"),
        ({"trl.max_completion_length": 60}, "reads at most 63 tokens"),
        ({"trl.use_vllm": True}, "is the server that gets the policy's weights"),
    ],
)
def test_a_server_that_does_not_fit_is_refused(project, address, keys, expected):
    keys = keys | {"teacher.server": address, "trl.vllm_server_port": int(address.partition(":")[2])}
    with pytest.raises(rlcli.UserError, match=expected):
        project.train(keys)


def test_a_server_that_ends_turns_at_another_token_is_refused(project, tiny_model, address):
    keys = {"base_model": tiny_model(eos_token_id=0), "special_tokens.eos_token": "<s>", "teacher.server": address}
    with pytest.raises(rlcli.UserError, match="ends a turn with another token"):
        project.train(keys)


def test_a_server_that_is_not_there_stops_train_and_only_warns_validate(project):
    keys = {"teacher.server": f"127.0.0.1:{network.free_port()}"}
    assert "nothing answers" in " ".join(project.validate(keys)["warnings"])
    with pytest.raises(rlcli.UserError, match="nothing answers"):
        project.train(keys)
