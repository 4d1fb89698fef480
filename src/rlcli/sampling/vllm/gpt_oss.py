"""vLLM loads gpt-oss's experts and sinks at its start, but skips them when it reloads weights, with only a line in its
log. So they go by two other ways, which its loader also has."""

import json
import re
from collections.abc import Iterator

from torch import Tensor

from rlcli.sampling.vllm.client import VllmClient

MODEL_TYPE = "gpt_oss"
EXPERT_NAMES = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


def one_expert_at_a_time(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Any other weight passes as it is."""
    if fused := re.fullmatch(r"(.*\.experts)\.(\w+)", name):
        for number, own in enumerate(tensor):
            yield f"{fused[1]}.{number}.{EXPERT_NAMES[fused[2]]}", own
    else:
        yield name, tensor


def send_sinks(client: VllmClient, sinks: dict[str, list[float]]) -> None:
    client.post("/collective_rpc", {"method": "rlcli_load_in_place", "kwargs": {"values": json.dumps(sinks)}})
