"""As much of NCCL transfer and of the GPU command line as can be checked against real vLLM on a CPU."""

import json
import os
import subprocess
import sysconfig

import pytest

from rlcli.planning.plan import parse_gpus
from rlcli.planning.planner import plan_devices
from rlcli.sampling.vllm.registry import ServerRecord
from tests.support.batches import LORA, make_config
from tests.support.models import workload
from tests.support.runs import ROOT
from tests.support.vllm import EXECUTABLE, needs_vllm, serve_command

pytestmark = needs_vllm

# vLLM's real engine drives our client. Only the two functions that touch a GPU are replaced.
TRANSFER = """
import json, socket, sys, threading, torch
from unittest import mock
sys.path.append(sys.argv[1])  # For the packages that rlcli needs and vLLM does not.
from vllm.distributed.weight_transfer import nccl_engine
from rlcli.sampling.vllm.client import RequestRefused
from rlcli.sampling.vllm.nccl import NcclTransfer
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system.event_loop import EventLoop

events, broadcast, gathers, errors = [], [], [], []
client = mock.Mock(get=lambda route: {"world_size": 2}, timeout=60, url="there", loop=EventLoop())
client.post = lambda route, body=None, seconds=0: events.append([route, body])
nccl_engine.open_trainer_endpoint = mock.Mock()
nccl_engine.packed_nccl_broadcast_producer = lambda iterator, **_: broadcast.extend(t.sum().item() for _, t in iterator)
server = socket.create_server(("127.0.0.1", 0))

def weights(value):
    try:
        yield "lm_head.weight", torch.full((2, 3), value, dtype=torch.bfloat16)
    finally:
        gathers.append(value)

def new_transfer():
    return NcclTransfer(client, ServerRecord("0.0.0.0", server.getsockname()[1]), size=12)

transfer = new_transfer()
for value in (1, 2):
    transfer.send(lambda: weights(value))
transfer.close()

def refusing(route, body=None, seconds=0):
    if route == "/update_weights":
        raise RequestRefused("out of memory")

def stuck_broadcast(iterator, **_):
    next(iterator)
    threading.Event().wait()

nccl_engine.packed_nccl_broadcast_producer = stuck_broadcast
for value, client.post, client.timeout in [(3, refusing, 600), (4, mock.Mock(), 1)]:
    try:
        new_transfer().send(lambda: weights(value))
    except Exception as error:
        errors.append(f"{type(error).__name__}: {error}")
print(json.dumps({"events": events, "broadcast": broadcast, "gathers": gathers, "errors": errors}))
"""

PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
parsed = [parser.parse_args(words) for words in json.loads(sys.argv[1])]
print(json.dumps([[bool(one.enable_sleep_mode), one.weight_transfer_config and one.weight_transfer_config.backend]
                  for one in parsed]))
"""


def in_vllms_environment(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "VLLM_NO_USAGE_STATS": "1"}
    command = [EXECUTABLE.with_name("python"), "-c", script, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def transfers():
    return in_vllms_environment(TRANSFER, sysconfig.get_path("purelib"))


def test_vllms_transfer_engine_joins_once_and_sends_current_weights_each_time(transfers):
    events, update = transfers["events"], ["/start_weight_update", "/update_weights", "/finish_weight_update"]
    release = "/shutdown_weight_transfer_engine"
    routes = [release, "/init_weight_transfer_engine", *update, *update, release]
    assert [route for route, _ in events] == routes
    group = events[1][1]["init_info"]
    assert (group["master_address"], group["world_size"], group["rank_offset"]) == ("127.0.0.1", 3, 1)
    assert events[3][1]["update_info"] == {"names": ["lm_head.weight"], "dtype_names": ["bfloat16"], "shapes": [[2, 3]]}
    assert transfers["broadcast"] == [6, 12]
    assert transfers["gathers"].count(2) == 1, "after the first sync, the model is gathered once"


def test_a_broadcast_that_never_ends_is_given_up_when_the_server_fails_or_time_is_up(transfers):
    assert transfers["errors"] == [
        "RequestRefused: out of memory",
        "ServerDown: vLLM at there did not take its weights within 1 s",
    ]
    assert transfers["gathers"].count(4) == 2, "the other processes must be let out of both gathers"


def test_vllm_accepts_the_command_lines_for_gpus():
    config, commands = make_config(trl={"vllm_enable_sleep_mode": True}, **LORA), []
    for gpus in map(parse_gpus, ["1xH100", "2xH100"]):
        plan = plan_devices(workload("Qwen3-4B", config, gpus), gpus).server
        commands.append(serve_command(config, ServerRecord("127.0.0.1", 1, "m"), plan))
    parsed = in_vllms_environment(PARSE, json.dumps([command.arguments[1:] for command in commands]))
    assert parsed == [[True, None], [False, "nccl"]]
