"""Syncing several servers at once. Each is a stand-in that loads what it is sent into a plain model, and answers
from that, since real servers cannot be made to meet at a barrier or to die at a given moment."""

import threading
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from rlcli.config.resolve import sampling_spec
from rlcli.models.weights import GatheredPolicy
from rlcli.sampling.vllm.client import ServerDown
from rlcli.sampling.vllm.connection import Connection, ServerFacts, ServerUse
from rlcli.sampling.vllm.proof import OutOfSync
from rlcli.sampling.vllm.sampler import SyncedServer, VllmSampler
from rlcli.sampling.vllm.standalone.rlcli_checksums import by_part, checksum
from tests.support.batches import LORA, make_config, make_policy, perturb
from tests.support.plain import load_plain, plain_logprobs

SERVERS = 3
each_kind = pytest.mark.parametrize("kind", [LORA, {}], ids=["lora", "full"])
loading_a_model = threading.Lock()  # transformers patches torch while it loads.


class StandIn(Connection):
    facts = ServerFacts("m", "0.32.0", "float32", "raw_logprobs", 20, 8, False, False, 1, [], 256)
    has_original_weights = True

    def __init__(self, use):
        super().__init__(mock.MagicMock(), use)
        self.client.post = self._post
        self.before_loading = self.before_answering = lambda: None
        self.ignores_updates = False
        self.paths = []
        self.open()

    def open(self):
        self.is_open, self.request_fields = True, {"model": "m"}
        self._models, self._held = {"m": load_plain(self.use.model)}, {}

    def _post(self, route, body=None, *_):
        if route == "/collective_rpc":
            self._load("m", Path(body["kwargs"]["weights_path"]), "model.safetensors")
        elif route == "/v1/load_lora_adapter":
            self._load(body["lora_name"], Path(body["lora_path"]), "adapter_model.safetensors")

    def _load(self, name, folder, file):
        self.before_loading()
        self.paths.append(folder)
        if self.ignores_updates:
            last = self.request_fields["model"]
            self._models[name], self._held[name] = self._models[last], self._held[last]
            return
        self._held[name] = load_file(folder / file)
        if name == "m":
            self._models[name].load_state_dict(self._held[name])
        else:
            with loading_a_model:
                self._models[name] = PeftModel.from_pretrained(load_plain(self.use.model), folder).eval()

    def checksums(self, adapter=None):
        return [by_part((name, checksum(tensor)) for name, tensor in self._held[adapter or "m"].items())]

    def logprobs(self, prompt, completion, replica=0, adapter=None):
        self.before_answering()
        with torch.no_grad():
            return plain_logprobs(self._models[adapter or self.request_fields["model"]], prompt, completion).tolist()


class CountedPolicy(GatheredPolicy):
    def __init__(self, policy):
        super().__init__(policy)
        self.calls = Counter()

    def __getattribute__(self, name):
        if name in ("weights", "adapter_weights", "logprobs"):
            assert threading.current_thread() is threading.main_thread()
            self.calls[name] += 1
        return super().__getattribute__(name)


@pytest.fixture
def fleet(kind, tiny_model, tmp_path, loop):
    """A sampler, its servers and the policy, which has taken a step since the first sync."""
    config = make_config(tiny_model(), **kind)
    policy = CountedPolicy(make_policy(config))
    settings = dict.fromkeys(["has_own_gpus", "shares_gpus", "base_differs", "sleeps", "corrects"], False)
    use = ServerUse(tiny_model(), 64, tmp_path, list(range(2, 20)), 10_000, **settings, versions_in_flight=1)
    servers = [StandIn(use) for _ in range(SERVERS)]
    with ExitStack() as stack:
        synced = [SyncedServer(server, policy, sampling_spec(config), mock.Mock()) for server in servers]
        sampler = VllmSampler([stack.enter_context(closing(one)) for one in synced], loop, max_tokens=8, groups=4)
        sampler.sync(0)
        perturb(policy.policy.model)
        policy.calls.clear()
        for server in servers:
            server.paths.clear()
        yield sampler, servers, policy


@each_kind
def test_servers_load_and_answer_at_the_same_time_from_one_gather(fleet, kind):
    sampler, servers, policy = fleet
    barrier = threading.Barrier(SERVERS, timeout=60)  # It breaks unless all of them are there at once.
    for server in servers:
        server.before_loading = server.before_answering = barrier.wait
    sampler.sync(1)
    assert policy.calls == {"adapter_weights" if kind else "weights": 1, "logprobs": 1}
    assert sampler.metrics()["sampler/probe_gap"] < 1e-4
    if not kind:
        [folder] = {path for server in servers for path in server.paths}
        assert not folder.exists()


@each_kind
@pytest.mark.parametrize("stale", [0, SERVERS - 1])
def test_one_stale_server_among_several_is_found(fleet, stale):
    sampler, servers, _ = fleet
    servers[stale].ignores_updates = True
    with pytest.raises(OutOfSync, match="not running the weights of step 1"):
        sampler.sync(1)


@each_kind
def test_a_server_that_dies_during_a_sync_is_restarted_and_the_others_load_once(fleet):
    sampler, servers, _ = fleet
    servers[0].before_loading = mock.Mock(side_effect=[ServerDown("It died"), None, None])
    sampler.sync(1)
    assert [server.server.recover.call_count for server in servers] == [1, 0, 0]
    assert [len(server.paths) for server in servers[1:]] == [1, 1]
    assert not any(server.is_behind for server in sampler.servers)
    assert sampler.metrics()["sampler/probe_gap"] < 1e-4
