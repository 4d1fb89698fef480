"""What rlcli decides about a server before talking to it: devices, command line, address and limits."""

from types import SimpleNamespace

import pytest

from rlcli import RunError, UserError
from rlcli.commands.serve import plan_server
from rlcli.planning.plan import DoesNotFit, parse_gpus, visible_gpus
from rlcli.planning.planner import plan_devices
from rlcli.sampling.vllm import registry
from rlcli.sampling.vllm.client import ServerDown
from rlcli.sampling.vllm.registry import ServerRecord, find_servers, new_server
from rlcli.sampling.vllm.server import MAX_RESTARTS, OwnServer
from rlcli.system import network
from rlcli.system.secrets import HIDDEN, hide_in_data
from tests.support.batches import LORA, make_config
from tests.support.models import folder_of, size_of, workload
from tests.support.vllm import serve_command, server_of

BOTH_SHARED = "trainer on GPU 0, 1; vLLM on GPU 0, 1 (shared)"


def command_for(config, gpus=(), executable="vllm", log=None, processes=1):
    plan = plan_devices(workload("Qwen2.5-1.5B", config, gpus, processes), gpus).server
    return serve_command(config, ServerRecord("127.0.0.1", 1234, "name", log=log), plan, 800, executable)


@pytest.mark.parametrize(
    ("visible", "processes", "keys", "printed"),
    [
        ("0", 1, {}, "trainer on GPU 0; vLLM on GPU 0 (shared)"),
        ("2,3", 1, {}, "trainer on GPU 2; vLLM on GPU 3"),
        ("2,3", 2, {}, "trainer on GPU 2, 3; vLLM on GPU 2, 3 (shared)"),
        ("2,3", 1, {"trl": {"vllm_mode": "colocate"}}, "trainer on GPU 2; vLLM on GPU 2 (shared)"),
        ("4,5,6,7", 2, {"vllm": {"tensor_parallel_size": 2}}, "trainer on GPU 4, 5; vLLM on GPU 6, 7"),
    ],
)
def test_the_device_plan_stays_within_the_visible_gpus(visible, processes, keys, printed, monkeypatch):
    card = SimpleNamespace(name="H100", total_memory=80 * 10**9, major=9)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(visible.split(",")))
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: card)
    config, gpus = make_config(**keys), visible_gpus()
    plan = plan_devices(workload("Qwen2.5-1.5B", config, gpus, processes), gpus)
    assert plan.placement == printed
    command = command_for(config, gpus, processes=processes)
    assert f"vLLM on GPU {command.environment['CUDA_VISIBLE_DEVICES'].replace(',', ', ')}" in printed
    assert ("--weight-transfer-config" in command.arguments) == ("shared" not in printed)


def test_a_server_that_needs_more_gpus_than_there_are_is_refused():
    with pytest.raises(DoesNotFit, match="is 4, but only 2 GPUs are visible"):
        command_for(make_config(vllm={"tensor_parallel_size": 2, "data_parallel_size": 2}), parse_gpus("2xH100"))


def test_every_vllm_key_reaches_the_command_line():
    vllm = {"tensor_parallel_size": 2, "data_parallel_size": 3, "gpu_memory_utilization": 0.5, "dtype": "float16"}
    vllm |= {"enable_prefix_caching": False, "enforce_eager": True, "extra_args": ["--max-num-seqs", 7]}
    config = make_config(
        trl={"vllm_enable_sleep_mode": True}, vllm=vllm, revision_of_model="v2", **LORA | {"lora_r": 9}
    )
    line = " ".join(command_for(config, parse_gpus("6xH100"), processes=6).arguments) + " "
    expected = "--tensor-parallel-size 2, --data-parallel-size 3, --gpu-memory-utilization 0.5, --dtype float16, "
    expected += "--max-model-len 800, --no-enable-prefix-caching, --enforce-eager, --max-num-seqs 7, "
    expected += "--enable-sleep-mode, --revision v2, --enable-lora --max-lora-rank 16"
    assert [part for part in expected.split(", ") if f" {part} " not in line] == []


@pytest.mark.parametrize(("card", "keys", "dtype"), [("T4", {}, "float16"), ("H100", {"bf16": False}, "bfloat16")])
def test_an_adapter_is_served_in_16_bits_where_training_is_in_float32(card, keys, dtype):
    line = " ".join(command_for(make_config(**LORA, **keys), parse_gpus(f"2x{card}")).arguments)
    assert f"--dtype {dtype}" in line
    assert "--enable-lora" in line


@pytest.mark.parametrize(
    ("spec", "is_named", "trainers", "keys", "served"),
    [
        ("1xH100", True, None, {}, "vLLM on GPU 0"),
        ("1xH100", False, None, {}, "trainer on GPU 0; vLLM on GPU 0 (shared)"),
        ("4xH100", False, None, {}, "vLLM on GPU 3"),
        ("4xH100", False, 2, {}, "vLLM on GPU 2, 3"),
        ("2xH100", True, 0, {}, "vLLM on GPU 0, 1"),
        ("2xH100", False, 2, {}, BOTH_SHARED),
        ("2xH100", True, None, {"trl": {"vllm_mode": "colocate"}}, BOTH_SHARED),
        ("2xH100", False, None, {"vllm": {"tensor_parallel_size": 2}}, BOTH_SHARED),
        ("1xH100", False, None, {"context_parallel_size": 4}, "vLLM on GPU 0"),
        ("1xH100", False, None, {"trl": {"max_completion_length": 400_000}}, "vLLM on GPU 0"),
    ],
)
def test_a_long_lived_server_leaves_room_for_the_trainers(
    spec, is_named, trainers, keys, served, monkeypatch, tmp_path
):
    if not is_named:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    config = make_config(folder_of("Qwen2.5-1.5B", tmp_path), optimizer="adamw_torch_fused", **keys)
    plan = plan_server(config, size_of("Qwen2.5-1.5B", config), parse_gpus(spec), trainers)
    assert plan.placement == served
    assert (plan.server.memory_share == 0.9) == ("shared" not in served)


@pytest.mark.parametrize("trainers", [None, 0, 1])
def test_serving_a_model_that_does_not_fit_is_refused_without_advice_to_do_without_vllm(trainers, tmp_path):
    config = make_config(folder_of("Qwen3-32B", tmp_path), **LORA)
    with pytest.raises(UserError, match="does not fit") as refusal:
        plan_server(config, size_of("Qwen3-32B", config), parse_gpus("L4"), trainers)
    assert "use_vllm" not in str(refusal.value)


def test_secrets_in_extra_args_are_hidden_and_an_api_key_is_refused():
    assert hide_in_data(["--hf-token", "a", "--hf-token=b", "--seed", "1"]) == [
        *["--hf-token", HIDDEN, f"--hf-token={HIDDEN}", "--seed", "1"]
    ]
    with pytest.raises(UserError, match="has --api-key, which rlcli decides"):
        make_config(vllm={"extra_args": ["--api-key=x"]})


def test_only_a_shared_server_on_loopback_goes_without_a_token():
    assert not new_server(server_of(make_config()), is_shared=True).token
    assert new_server(server_of(make_config(vllm={"host": "0.0.0.0"})), is_shared=True).token
    assert (
        new_server(server_of(make_config()), is_shared=False).token
        != new_server(server_of(make_config()), is_shared=False).token
    )


def test_a_listed_server_is_found_by_its_model_for_as_long_as_it_is_listed():
    record = ServerRecord("127.0.0.1", network.free_port(), "some/model", token="secret")
    with registry.registered(record):
        assert find_servers(server_of(make_config("some/model"))) == [record]
        assert find_servers(server_of(make_config("other/model"))) == []
        with pytest.raises(UserError, match="Another rlcli server has port"), registry.registered(record):
            pass
    assert find_servers(server_of(make_config("some/model"))) == []


def test_another_runs_own_server_is_never_used():
    port = network.free_port()
    with registry.registered(ServerRecord("127.0.0.1", port, "some/model", is_shared=False)):
        assert find_servers(server_of(make_config("some/model"))) == []
        with pytest.raises(UserError, match="Another run is using"):
            find_servers(server_of(make_config("some/model", {"vllm_server_port": port})))


def test_restarts_are_bounded(tmp_path, loop):
    command = command_for(make_config(trl={"use_vllm": True}), executable="false", log=str(tmp_path / "log"))
    server = OwnServer(command, version=None, loop=loop)
    for _ in range(MAX_RESTARTS):
        server.recover(ServerDown("gone"))
    with pytest.raises(RunError, match="gone, after 3 restarts"):
        server.recover(ServerDown("gone"))
    server.close()
