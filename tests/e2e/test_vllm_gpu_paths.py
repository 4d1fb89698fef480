"""As much of NCCL transfer and of the GPU command line as can be checked against real vLLM on a CPU."""

import json
import os
import subprocess

from rlcli.sampling.vllm.devices import DevicePlan

from rlcli.sampling.vllm.command import ServeCommand
from rlcli.sampling.vllm.registry import Listing
from tests.support.batches import LORA, make_config
from tests.support.runs import ROOT
from tests.support.vllm import EXECUTABLE, needs_vllm

pytestmark = needs_vllm

# vLLM's real engine drives our client. Only the two functions that touch a GPU are replaced.
TRANSFER = """
import json, socket, torch
from unittest import mock
from vllm.distributed.weight_transfer import nccl_engine
from rlcli.sampling.vllm.nccl import NcclTransfer
from rlcli.sampling.vllm.registry import Listing

events = []
client = mock.Mock(get=lambda route: {"world_size": 2}, post=lambda route, body=None: events.append([route, body]))
nccl_engine.open_trainer_endpoint = mock.Mock()
broadcast = []
nccl_engine.packed_nccl_broadcast_producer = lambda iterator, **_: broadcast.extend(t.sum().item() for _, t in iterator)
with socket.create_server(("127.0.0.1", 0)) as server:
    transfer = NcclTransfer(client, Listing("0.0.0.0", server.getsockname()[1]))
    for value in (1, 2):
        transfer.send(lambda: iter([("lm_head.weight", torch.full((2, 3), value, dtype=torch.bfloat16))]))
    transfer.close()
print(json.dumps([events, broadcast]))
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


def test_vllms_transfer_engine_joins_once_and_sends_current_weights_each_time():
    events, broadcast = in_vllms_environment(TRANSFER)
    update = ["/start_weight_update", "/update_weights", "/finish_weight_update"]
    assert [route for route, _ in events] == ["/init_weight_transfer_engine", *update, *update]
    group = events[0][1]["init_info"]
    assert (group["master_address"], group["world_size"], group["rank_offset"]) == ("127.0.0.1", 3, 1)
    assert events[2][1]["update_info"] == {"names": ["lm_head.weight"], "dtype_names": ["bfloat16"], "shapes": [[2, 3]]}
    assert broadcast == [6, 12]


def test_vllm_accepts_the_command_lines_for_gpus():
    config = make_config(trl={"vllm_enable_sleep_mode": True}, **LORA)
    plans = DevicePlan(["0"], ["0"]), DevicePlan(["0"], ["1"])
    commands = [ServeCommand("vllm", config, Listing("127.0.0.1", 1, "m"), plan, "bfloat16", 800) for plan in plans]
    parsed = in_vllms_environment(PARSE, json.dumps([command.arguments[1:] for command in commands]))
    assert parsed == [[True, None], [False, "nccl"]]
