"""States of a server on GPUs that a real one on a CPU cannot get into."""

from contextlib import contextmanager
from unittest import mock

import torch

from rlcli.sampling.vllm import connection, nccl
from rlcli.sampling.vllm.client import RequestRefused
from rlcli.sampling.vllm.connection import Connection


def test_a_long_lived_server_is_woken_although_its_replicas_disagree_on_whether_they_sleep(monkeypatch):
    monkeypatch.setattr(connection, "inspect_server", lambda *_: mock.Mock(can_sleep=True, has_nccl=False))
    server = mock.Mock(is_ours=False)
    server.client.get.side_effect = RequestRefused("/is_sleeping: the engines disagree")
    Connection(server, mock.Mock()).open()
    assert server.client.post.call_args_list == [mock.call("/wake_up"), mock.call("/resume")]


def test_one_worker_that_cannot_read_its_shard_voids_all_checksums():
    server, shard = mock.Mock(), {"model.norm.weight": "5"}
    server.client.get.return_value = [[shard, shard], [shard, None]]
    assert Connection(server, mock.Mock()).checksums() == []
    server.client.get.return_value = [[shard, shard]]
    assert Connection(server, mock.Mock()).checksums() == [{"norm": 5}]


def test_weights_for_nccl_are_made_on_the_trainers_stream_before_the_engine_reads_them(monkeypatch):
    gpu = mock.Mock()

    @contextmanager
    def on_stream(stream):
        gpu.enter(stream)
        yield
        gpu.leave(stream)

    def weights():
        gpu.cast()
        yield "weight", gpu.tensor

    replacements = {"is_available": lambda: True, "stream": on_stream}
    replacements |= {"current_stream": lambda: gpu.engines, "default_stream": lambda: "trainer's"}
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    assert next(nccl._Feed(weights)()) == ("weight", gpu.tensor)
    assert gpu.mock_calls == [
        mock.call.enter("trainer's"),
        mock.call.cast(),
        mock.call.leave("trainer's"),
        mock.call.engines.wait_stream("trainer's"),
        mock.call.tensor.record_stream(gpu.engines),
    ]
