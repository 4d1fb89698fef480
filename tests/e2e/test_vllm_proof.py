"""A real server with two replicas in bfloat16, where a step is far smaller than the noise, is made to misbehave."""

import os
from types import SimpleNamespace

import httpx
import pytest

import rlcli
from rlcli.commands.train import open_trainer
from rlcli.system import network
from tests.support.batches import LORA
from tests.support.processes import running, wait_for, wait_for_text
from tests.support.runs import Project
from tests.support.vllm import IN_VLLM, MODEL_SHAPE, USE_VLLM, as_flags, needs_vllm

pytestmark = needs_vllm

SMALL_STEPS = USE_VLLM | {"bf16": True, "learning_rate": 1e-6, "lr_scheduler": "constant", "max_steps": 6}
SMALL_STEPS |= {"rewards.workers": 0, "save_steps": 100}
each_kind = pytest.mark.parametrize("kind", [LORA, {}], ids=["lora", "full"])


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model, quick_vllm):
    home = Project(tmp_path_factory.mktemp("served"), tiny_model(**MODEL_SHAPE))
    port, log, orders = network.free_port(), home.folder / "serve.log", home.folder / "orders"
    orders.write_text("")
    keys = {"vllm.port": port, "vllm.data_parallel_size": 2, "vllm.extra_args": "[--middleware, saboteur.Saboteur]"}
    keys["vllm.executable"] = quick_vllm.executable
    variables = os.environ | {"SABOTAGE": str(orders), "VLLM_CPU_KVCACHE_SPACE": "1"}
    variables["PYTHONPATH"] += f"{os.pathsep}{IN_VLLM}"
    with running(log, "vllm-serve", home.config_path, *as_flags(SMALL_STEPS | LORA | keys), env=variables) as process:
        wait_for_text(process, log, "vLLM is ready")
        yield SimpleNamespace(sabotage=orders.write_text, log=log, url=f"http://127.0.0.1:{port}")


@pytest.fixture
def project(server, tmp_path, tiny_model):
    server.sabotage("")
    return Project(tmp_path, tiny_model(**MODEL_SHAPE))


def sabotaged_from_step_3(server, project, keys, faults, error):
    with open_trainer(project.config(SMALL_STEPS | keys)) as trainer:
        for _ in range(3):
            trainer.train_step()
        server.sabotage(faults)
        with pytest.raises(rlcli.RunError, match=error):
            trainer.run()
    assert len(project.read("metrics")) == 3, "nothing may be trained on from the stale weights"
    assert (project.output / "checkpoint-3/state.json").exists()


@each_kind
def test_a_healthy_server_runs_50_steps(project, kind):
    project.train(SMALL_STEPS | kind | {"max_steps": 50})
    assert [row["policy_version"] for row in project.read("rollouts")][::8] == list(range(50))


@each_kind
@pytest.mark.parametrize("faults", ["", "no-checksums"])
def test_steps_too_small_for_16_bits_stop_no_run(server, project, kind, faults):
    server.sabotage(faults)
    project.train(SMALL_STEPS | kind | {"trl.reward_funcs": ["rewards.constant"], "max_steps": 3})
    project.train(SMALL_STEPS | kind | {"learning_rate": 1e-12, "max_steps": 3, "overwrite_output_dir": True})
    assert all(row["grad_norm"] > 0 for row in project.read("metrics"))


@each_kind
@pytest.mark.parametrize("others", ["", "no-checksums"])
def test_a_server_that_acknowledges_updates_and_ignores_them_stops_the_run(server, project, kind, others):
    server.sabotage(others)
    sabotaged_from_step_3(server, project, kind, f"{others} ignores-updates", "not running the weights of step 3")


@pytest.mark.parametrize("others", ["", "no-checksums"])
def test_one_stale_replica_stops_the_run(server, project, others):
    server.sabotage(others)
    sabotaged_from_step_3(server, project, {}, f"{others} updates-one-replica", "weights of step 3: replica 1")


@each_kind
def test_checksums_that_fail_in_the_middle_of_a_run_do_not_stop_it(server, project, kind):
    with open_trainer(project.config(SMALL_STEPS | kind | {"max_steps": 4})) as trainer:
        for _ in range(2):
            trainer.train_step()
        server.sabotage("no-checksums")
        trainer.run()
    assert len(project.read("metrics")) == 4


def test_adapters_that_load_and_have_no_effect_are_found_before_the_first_step(server, project):
    server.sabotage("samples-from-base")
    with pytest.raises(rlcli.RunError, match=r"step 0: .* same log-probs with an adapter that was changed on purpose"):
        project.train(SMALL_STEPS | LORA)
    assert not (project.output / "metrics.jsonl").exists()


def test_a_server_that_a_dead_run_left_paused_is_usable(server, project):
    httpx.post(f"{server.url}/pause", params={"mode": "keep"}).raise_for_status()
    project.train(SMALL_STEPS | {"max_steps": 1, "trl.vllm_server_timeout": 30})
    assert len(project.read("metrics")) == 1


def test_a_sync_that_hangs_ends_the_run_after_a_checkpoint_and_the_server_starts_anew(server, project):
    sabotaged_from_step_3(server, project, {"trl.vllm_server_timeout": 10}, "hangs", "did not answer /collective_rpc")
    server.sabotage("")
    wait_for(lambda: "so vLLM restarts" in server.log.read_text())
    project.train(SMALL_STEPS | {"auto_resume_from_checkpoints": True})
    assert [row["step"] for row in project.read("metrics")] == [1, 2, 3, 4, 5, 6]
