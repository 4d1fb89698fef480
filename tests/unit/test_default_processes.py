"""How many processes `rlcli train` starts on a machine with several GPUs."""

import socket
from dataclasses import replace
from threading import Timer

import pytest

from rlcli.commands import devices
from rlcli.commands.devices import with_default_processes
from rlcli.planning.plan import parse_gpus
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.registry import new_server
from rlcli.system import network
from tests.support.batches import LORA, make_config
from tests.support.models import folder_of
from tests.support.vllm import server_of

STEP = {"prompts_per_step": 32, "bf16": True, "trl": {"num_generations": 8, "max_completion_length": 2000}}


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", lambda: parse_gpus("4xH100"))


@pytest.fixture
def small_model(tmp_path):
    return folder_of("Qwen2.5-1.5B", tmp_path)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, 8), ({"context_parallel_size": 3}, 6), ({"rollout": {"async_steps": 1}}, 4), ({"dp_replicate_size": 2}, 8)],
)
def test_every_gpu_that_can_train_does_and_the_step_keeps_its_size(keys, expected, small_model):
    config = make_config(small_model, prompts_per_step=None, micro_batch_size=16, **keys)
    fitted, count = with_default_processes(config, parse_gpus("8xH100"))
    assert count == expected
    assert fitted.prompts_per_step == 2 * (2 if "dp_replicate_size" in keys else 1)


@pytest.mark.parametrize(
    ("gpus", "keys", "expected"),
    [
        ("2xH100", {}, 2),
        ("2xRTX4090", {}, 1),
        ("8xRTX4090", {}, 4),
        ("2xH100", {"vllm": {"gpu_memory_utilization": 0.85}}, 1),
        ("2xRTX4090", {"trl": STEP["trl"] | {"use_vllm": False}}, 1),
    ],
)
def test_fewer_gpus_train_if_that_makes_room_to_sample(gpus, keys, expected, tmp_path):
    config = make_config(folder_of("Qwen2.5-7B", tmp_path), **(LORA | STEP | keys))
    assert with_default_processes(config, parse_gpus(gpus))[1] == expected


def test_a_process_of_the_users_own_torchrun_starts_no_more(four_gpus, small_model, monkeypatch):
    assert with_default_processes(make_config(small_model))[1] == 4
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert with_default_processes(make_config(small_model))[1] == 1


def test_a_server_that_was_started_a_moment_ago_keeps_its_gpu(four_gpus, small_model):
    config = make_config(small_model, trl={"use_vllm": True})
    record = replace(new_server(server_of(config), is_shared=True), log="vllm.log")
    with registry.registered(record):
        Timer(0.3, registry.update, [replace(record, gpus=["3"], memory_share=0.9)]).start()
        assert with_default_processes(config)[1] == 3


def test_no_second_gpu_is_taken_beside_a_local_server_whose_gpus_are_unknown(four_gpus, small_model):
    with socket.create_server((network.LOOPBACK, 0)) as server:
        config = make_config(small_model, trl={"use_vllm": True, "vllm_server_port": server.getsockname()[1]})
        assert with_default_processes(config)[1] == 1
