"""The memory of GPUs that are not there. A trainer and a real server on the CPU each book what they would hold.

Sizes are shares of a GPU. The ledger is a file, named in LEDGER, with a line for each event.
"""

import json
import os
import sys
from pathlib import Path
from urllib.parse import parse_qsl

from asgi import answer

ASLEEP, WEIGHTS = 0.05, 0.2


def events():
    return [json.loads(line) for line in Path(os.environ["LEDGER"]).read_text().splitlines()]


def held(gpu):
    """By owner."""
    return {event["owner"]: event["share"] for event in events() if gpu in event["gpus"]}


def book(owner, name, gpus, share):
    for gpu in gpus:
        if sum((held(gpu) | {owner: share}).values()) > 1:
            raise MemoryError(f"CUDA out of memory on GPU {gpu}: {owner} wants {share} to {name}, beside {held(gpu)}")
    with Path(os.environ["LEDGER"]).open("a") as file:
        file.write(json.dumps({"owner": owner, "name": name, "gpus": gpus, "share": share}) + "\n")


def start_server(executable):
    """Run the command line that is meant for GPUs on the CPU."""
    words = sys.argv[1:]
    words.remove("--enable-sleep-mode")
    place = words.index("--gpu-memory-utilization")
    share, words[place : place + 2] = words[place + 1], []
    words += ["--enforce-eager", "--no-enable-chunked-prefill", "--middleware", "ledger.Sleeper"]
    variables = {"SHARE": share, "GPUS": os.environ["CUDA_VISIBLE_DEVICES"], "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo"}
    os.execve(executable, [executable, *words], os.environ | variables)


class Sleeper:
    """Middleware that sleeps and wakes as vLLM does on a GPU, and refuses what would fail there."""

    def __init__(self, app):
        self._app = app
        self._gpus, self._share = os.environ["GPUS"].split(","), float(os.environ["SHARE"])
        self._asleep = set()
        self._has_weights = True
        # vLLM measures the whole device while it starts, and takes what others allocate meanwhile out of its cache.
        assert not any(held(gpu) for gpu in self._gpus), "No available memory for the cache blocks"
        self._book("start", self._share)

    async def __call__(self, scope, receive, send):
        route, query = scope.get("path"), dict(parse_qsl(scope.get("query_string", b"").decode()))
        if route in ("/sleep", "/wake_up"):
            self._sleep_or_wake(route, query)
            return await answer(send, 200)
        if route == "/server_info":
            return await self._app(scope, receive, _claiming_sleep_mode(send))
        if route == "/collective_rpc":
            assert "weights" not in self._asleep, "weights were loaded into memory that is not mapped"
            self._has_weights = True
        elif route in ("/v1/completions", "/v1/load_lora_adapter", "/rlcli/checksums"):
            assert self._has_weights and not self._asleep, f"{route} came without weights, or during sleep"
        return await self._app(scope, receive, send)

    def _sleep_or_wake(self, route, query):
        if route == "/sleep":
            self._asleep, self._has_weights = {"weights", "kv_cache"}, query["level"] == "1"
            self._book(f"sleep at level {query['level']}", ASLEEP)
        elif route == "/wake_up" and query.get("tags") == "weights":
            self._asleep.remove("weights")
            self._book("wake the weights", ASLEEP + WEIGHTS)
        elif route == "/wake_up":
            self._asleep = set()
            self._book("wake", self._share)

    def _book(self, name, share):
        book("vllm", name, self._gpus, share)


def _claiming_sleep_mode(send):
    async def edited(event):
        if body := event.get("body"):
            event = event | {"body": body.replace(b'"enable_sleep_mode":false', b'"enable_sleep_mode": true')}
        await send(event)

    return edited
