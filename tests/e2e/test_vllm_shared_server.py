"""Runs against one real server from `rlcli vllm-serve`, each finding it as the last one left it."""

import json
import os
import re
import signal
import stat
from types import SimpleNamespace

import httpx
import pytest
import torch
from typer.testing import CliRunner

import rlcli
from rlcli.cli import app
from rlcli.commands.train import open_trainer
from rlcli.sampling.vllm import registry, shipment, transfer
from rlcli.sampling.vllm.client import VllmClient
from rlcli.sampling.vllm.teacher import ServedTeacher
from rlcli.system import network
from rlcli.types import Continuation, ModelInput
from tests.support.batches import LORA, perturb, requests_for
from tests.support.episodes import assert_both_were_played, assert_update_is_a_plain_one, environment_and_agent
from tests.support.plain import load_plain, plain_distributions, plain_logprobs
from tests.support.processes import assert_all_end, descendants, running, wait_for, wait_for_text
from tests.support.replay import load_published
from tests.support.runs import Project, read_jsonl, run_command, write_jsonl
from tests.support.samplers import start_generating
from tests.support.stages import PLAIN, write_rows
from tests.support.tiny import make_tokenizer
from tests.support.tool_use import TOOLS, call, scripted
from tests.support.vllm import MODEL_SHAPE, USE_VLLM, as_flags, needs_vllm

pytestmark = needs_vllm

TOKEN = "test-token-0123456789"
LARGE_UPDATES = USE_VLLM | {"max_steps": 4, "lr_scheduler": "constant", "trl.beta": 0.001}
IN_FLIGHT = {"rollout.async_steps": 2, "rollout.inflight_updates": True}
KINDS = {
    "lora": LORA | {"lora_dropout": 0.1},
    "full": {"learning_rate": 0.003},
    "merged": LORA | {"lora_modules_to_save": ["input_layernorm"]},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    home = Project(tmp_path_factory.mktemp("served"), tiny_model(**MODEL_SHAPE))
    port, log = network.free_port(), home.folder / "serve.log"
    command = (
        "vllm-serve",
        home.config_path,
        "--host",
        "0.0.0.0",
        "--port",
        port,
        *as_flags(USE_VLLM | LORA | IN_FLIGHT),
    )
    with running(log, *command, env=os.environ | {"RLCLI_VLLM_TOKEN": TOKEN}) as process:
        wait_for(registry.records)
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"Authorization": f"Bearer {TOKEN}"})
        yield SimpleNamespace(process=process, port=port, log=log, http=http)


@pytest.fixture
def project(tmp_path, tiny_model):
    return Project(tmp_path, tiny_model(**MODEL_SHAPE))


@pytest.fixture
def ready(server):
    wait_for_text(server.process, server.log, "vLLM is ready")
    return server


def adapters_on(server):
    return [card["id"] for card in server.http.get("/v1/models").json()["data"] if card["parent"]]


def assert_in_sync(metrics):
    assert max(row[key] for row in metrics for key in ("sampler/logprob_gap", "sampler/probe_gap")) < 1e-3
    assert metrics[-1]["kl"] > 0.02, "the updates were too small to show stale weights"


def test_two_runs_in_turn_wait_for_the_server_are_in_sync_and_leave_it_running(server, project):
    # The second starts from the base model, on a server whose weights the first has changed.
    for kind in ("full", "lora"):
        output = project.folder / kind
        result = run_command(
            "train", project.config_path, *as_flags(LARGE_UPDATES | KINDS[kind]), "--output-dir", output
        )
        assert result.returncode == 0, result.stderr
        assert f"Using the vLLM server at http://127.0.0.1:{server.port}" in result.stdout
        assert_in_sync(read_jsonl(output / "metrics.jsonl"))
        assert server.http.get("/health").is_success
        assert not (output / ".vllm-weights").exists()
        assert not any(TOKEN.encode() in file.read_bytes() for file in output.rglob("*.*"))
    assert TOKEN not in server.log.read_text()


@pytest.mark.parametrize(
    ("kind", "route"),
    [("full", "full weights, through shared memory"), ("merged", "merged weights"), ("lora", "the adapter alone")],
)
def test_large_updates_reach_the_server(ready, project, kind, route, capsys):
    project.train(LARGE_UPDATES | KINDS[kind])
    assert route in capsys.readouterr().out
    assert_in_sync(project.read("metrics"))
    assert [row["policy_version"] for row in project.read("rollouts")][::8] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "keys",
    [KINDS["lora"] | {"context_parallel_size": 2}, KINDS["full"] | {"dp_shard_size": 2}],
    ids=["lora, context", "full, sharded"],
)
def test_two_processes_keep_the_server_in_sync(ready, project, keys):
    project.train(LARGE_UPDATES | keys, num_processes=2)
    assert_in_sync(project.read("metrics"))


def test_qlora_gives_the_server_the_base_that_it_trains_on(ready, project):
    project.train(LARGE_UPDATES | LORA | {"adapter": "qlora"})
    assert_in_sync(project.read("metrics"))


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_after_resuming_the_server_is_in_sync_and_the_reference_is_the_original(ready, project, kind):
    project.train(LARGE_UPDATES | KINDS[kind] | {"max_steps": 2})
    project.train(LARGE_UPDATES | KINDS[kind] | {"auto_resume_from_checkpoints": True})
    assert [row["step"] for row in project.read("metrics")] == [1, 2, 3, 4]
    assert_in_sync(project.read("metrics")[:3])
    assert_in_sync(project.read("metrics"))


def test_a_model_learns_from_rollouts_that_are_made_a_step_ahead(ready, project):
    keys = {"trl.reward_funcs": ["rewards.low_ids"], "trl.num_generations": 16, "trl.beta": 0, "val_set_size": 2}
    keys |= {"trl.num_generations_eval": 16, "max_steps": 20, "rollout.async_steps": 1}
    project.train(LARGE_UPDATES | LORA | keys)
    before, after = (row["rewards/low_ids/mean"] for row in project.read("eval"))
    assert after >= before + 0.25
    assert [row["policy_lag"] for row in project.read("metrics")] == [0] + [1] * 19


@pytest.mark.parametrize("inflight", [False, True], ids=["drained", "in flight"])
@pytest.mark.parametrize("kind", ["lora", "full"])
def test_with_lag_every_prompt_is_trained_once_although_the_run_is_killed(ready, project, kind, inflight):
    write_jsonl(project.folder / "data.jsonl", [{"prompt": f"{n}"} for n in range(24)])
    keys = LARGE_UPDATES | KINDS[kind] | {"rollout.async_steps": 2, "rollout.inflight_updates": inflight}
    keys |= {"max_steps": 12, "save_steps": 1, "trl.max_completion_length": 24, "auto_resume_from_checkpoints": True}
    with running(project.folder / "log", "train", project.config_path, *as_flags(keys)) as first:
        wait_for(lambda: (project.output / "checkpoint-2").exists() or first.poll() is not None)
        assert first.poll() is None, (project.folder / "log").read_text()
        first.kill()
    project.train(keys)
    groups = project.read("rollouts")[::4]
    assert sorted(int(row["prompt"]) for row in groups) == list(range(24))
    assert max(row["step"] - 1 - row["policy_version"] for row in groups) == 2
    assert max(row["sampler/probe_gap"] for row in project.read("metrics")) < 1e-3
    assert adapters_on(ready) == []


def test_weights_change_under_a_running_request_whose_cache_serves_no_later_one(ready, project):
    keys = USE_VLLM | {"rollout.async_steps": 1, "rollout.inflight_updates": True, "trl.max_completion_length": 200}
    prompt = list(range(20, 70))
    with open_trainer(project.config(keys)) as trainer:
        perturb(trainer.learner.policy)
        trainer.exporter.save_merged(project.folder / "new")
        running_request = start_generating(trainer, requests_for(prompt, 64, seed=0, shared_by=64))
        wait_for(lambda: re.search(r"^vllm:num_requests_running\S* [1-9]", ready.http.get("/metrics").text, re.M))
        trainer.sampler.sync(1)
        [later] = start_generating(trainer, requests_for(prompt, 1, seed=0, max_tokens=4)).result()
        longest = max(running_request.result(), key=lambda rollout: len(rollout.ids))

    def gaps(folder, rollout):
        return (plain_logprobs(load_plain(folder), prompt, rollout.ids) - torch.tensor(rollout.logprobs)).abs()

    from_old = gaps(project.config().base_model, longest)
    assert from_old[0] < 1e-3 < 0.05 < from_old[-20:].mean()
    assert gaps(project.folder / "new", later).max() < 1e-3
    assert (longest.policy_version, later.policy_version) == (0, 1)


def train_with_tools(project, keys):
    """The first turn of each episode is a scripted call, and the server takes the next."""
    project.write("kit.py", TOOLS)
    keys = keys | {"rollout.tools": ["kit.add"], "trl.num_generations": 2, "trl.max_completion_length": 120}
    script = scripted([[call("add", '{"a": 2, "b": 3}')], ["So " + call("add", '{"a": 1, "b": 1}')]])
    with open_trainer(project.config(USE_VLLM | keys | {"overwrite_output_dir": True}), wrap_sampler=script) as trainer:
        trainer.run()
    rows = project.read("rollouts")
    assert [row["messages"][1]["content"] for row in rows] == ["5", "2"] * (len(rows) // 2)
    assert all(row["loss_mask"][-1] == 1 and len(row["loss_mask"]) <= 120 for row in rows)
    assert project.read("metrics")[0]["sampler/logprob_gap"] < 1e-3
    assert max(row["sampler/probe_gap"] for row in project.read("metrics")) < 1e-3


def test_a_server_that_runs_ahead_takes_the_next_turn_after_a_tool_from_the_same_tokens(ready, project):
    train_with_tools(project, {"max_steps": 4} | LORA | IN_FLIGHT)


UNCORRECTED = USE_VLLM | {"trl.vllm_importance_sampling_correction": False}


@pytest.mark.parametrize("processes", [1, 2])
def test_an_environment_and_an_agent_that_rewrites_its_history_give_a_plain_update(ready, project, processes):
    project.train(environment_and_agent() | UNCORRECTED, num_processes=processes)
    assert_both_were_played(project)
    assert_update_is_a_plain_one(project)
    assert project.read("metrics")[0]["sampler/logprob_gap"] < 1e-3


def test_tools_give_a_plain_update(ready, project):
    train_with_tools(project, PLAIN | UNCORRECTED)
    assert_update_is_a_plain_one(project)


def test_tools_give_a_plain_update_on_two_processes(ready, project):
    """A script cannot reach another process's sampler, so a warm start teaches the model its call."""
    project.write("kit.py", TOOLS)
    add = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    turns = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "tool_calls": [add]},
        {"role": "tool", "content": "5"},
    ]
    answers = ["5", "five", "V", "a hand"]  # They differ, so that a group's rewards do.
    chats = [{"messages": [*turns, {"role": "assistant", "content": answer}]} for answer in answers]
    write_jsonl(project.folder / "data.jsonl", chats)
    keys = {"rollout.tools": ["kit.add"], "trl.max_completion_length": 160, "trl.temperature": 1}
    keys |= {"warm_start": {"max_steps": 80, "examples_per_step": 4, "learning_rate": 0.2}}
    project.train(PLAIN | UNCORRECTED | keys, num_processes=2)
    trained = [message for row in project.read("rollouts") if row["advantage"] for message in row["messages"]]
    assert ("tool", "5") in [(message["role"], message["content"]) for message in trained]
    assert_update_is_a_plain_one(project, str(project.output / "warm-start"))
    assert project.read("metrics")[0]["sampler/logprob_gap"] < 1e-3


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_eval_scores_a_checkpoint_and_the_base_as_the_built_in_sampler_does(ready, project, keys):
    project.train(keys | {"learning_rate": 0.05})
    command = ["eval", str(project.config_path), "--json", "--temperature=0", "--val-set-size=6"]
    command += ["--model", str(project.output / "checkpoint-2")]
    served, built_in = (
        json.loads(CliRunner().invoke(app, command + flags).stdout) for flags in (as_flags(USE_VLLM), [])
    )
    assert served == built_in
    assert served["model"]["rewards"] != served["base"]["rewards"]


def test_two_servers_share_the_groups_and_are_both_kept_in_sync(ready, project, quick_vllm):
    def completions_made(port):
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", headers=ready.http.headers).text
        return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", text, re.M)[1])

    ports, log = [ready.port, network.free_port()], project.folder / "second.log"
    keys = LARGE_UPDATES | {"vllm.servers": [f"127.0.0.1:{port}" for port in ports], "prompts_per_step": 3}
    with pytest.raises(rlcli.UserError, match=f"nothing listens at 127.0.0.1:{ports[1]}"):
        project.train(keys)
    flags = as_flags(USE_VLLM | LORA | {"vllm.executable": quick_vllm.executable})
    with running(log, "vllm-serve", project.config_path, "--port", ports[1], *flags) as second:
        wait_for_text(second, log, "vLLM is ready")
        for kind in ("lora", "full"):
            before = list(map(completions_made, ports))
            project.train(keys | KINDS[kind] | {"overwrite_output_dir": True})
            assert_in_sync(project.read("metrics"))
            made = [completions_made(port) - earlier for port, earlier in zip(ports, before, strict=True)]
            assert min(made) > 0.4 * sum(made)
        before = list(map(completions_made, ports))
        train_with_tools(project, keys | LORA | {"max_steps": 2, "rollout.async_steps": 1})
        assert min(completions_made(port) - earlier for port, earlier in zip(ports, before, strict=True)) > 20


def test_a_server_that_acknowledges_an_adapter_and_keeps_the_old_one_stops_the_run(ready, project, monkeypatch):
    sent = []

    def always_the_first(matrices, folder, save=transfer._save_adapter):
        if "trial" not in folder.name:
            sent.append(matrices)
        save(matrices if "trial" in folder.name else sent[0], folder)

    monkeypatch.setattr(transfer, "_save_adapter", always_the_first)
    with pytest.raises(rlcli.RunError, match=r"not running the weights of step 1.*Likely causes"):
        project.train(LARGE_UPDATES | KINDS["lora"])
    assert len(project.read("metrics")) == 1, "nothing may be trained on from the stale weights"
    assert (project.output / "checkpoint-1/state.json").exists()


@pytest.mark.parametrize("fault", ["nothing is sent", "the tied head is left out"])
def test_a_broken_sync_of_full_weights_stops_the_run(ready, project, monkeypatch, fault):
    def without_head(weights, folder, save=shipment.save_shards):
        save(((name, tensor) for name, tensor in weights if name != "lm_head.weight"), folder)

    with open_trainer(project.config(LARGE_UPDATES | KINDS["full"])) as trainer:
        trainer.train_step()
        if fault == "nothing is sent":
            monkeypatch.setattr(transfer.FileTransfer, "load", lambda *_: None)
        else:
            monkeypatch.setattr(shipment, "save_shards", without_head)
        with pytest.raises(rlcli.RunError, match="not running the weights of step 1"):
            trainer.train_step()


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_the_prefix_cache_does_not_outlive_the_weights(ready, project, kind):
    def cache_hits():
        return float(re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)", ready.http.get("/metrics").text, re.M)[1])

    prompt = list(range(20, 220))
    with open_trainer(project.config(USE_VLLM | KINDS[kind])) as trainer:
        for version in range(3):
            trainer.sampler.sync(version)
            start_generating(trainer, requests_for(prompt, 1, seed=0)).result()
            hits = cache_hits()
            [rollout] = start_generating(trainer, requests_for(prompt, 1, seed=0)).result()
            assert wait_for(lambda hits=hits: cache_hits() > hits, 30), "the cache is not in use"
            assert len(adapters_on(ready)) == (kind == "lora")

            trainer.exporter.save_merged(project.folder / str(version))
            expected = plain_logprobs(load_plain(project.folder / str(version)), prompt, rollout.ids)
            torch.testing.assert_close(torch.tensor(rollout.logprobs), expected, atol=1e-3, rtol=0)
            perturb(trainer.learner.policy, seed=version)
    assert adapters_on(ready) == []


def test_sampling_settings_and_stop_strings_mean_what_they_do_for_the_built_in_sampler(ready, project):
    def completions(name, overrides):
        settings = {"trl.top_k": 1, "trl.repetition_penalty": 1.5, "trl.max_completion_length": 40, "max_steps": 1}
        settings |= {"prompts_per_step": 8, "rollout.stop": list("abcdef"), "output_dir": str(project.folder / name)}
        rollouts = read_jsonl(project.train(settings | overrides) / "rollouts.jsonl")
        return [(row["completion_ids"], row["completion"], row["finish_reason"]) for row in rollouts]

    served = completions("vllm", USE_VLLM)
    assert served == completions("builtin", {})
    assert {reason for _, _, reason in served} == {"stop", "length"}


def test_top_p_leaves_the_ratio_at_one(ready, project):
    project.train(USE_VLLM | {"trl.top_p": 0.9})
    for row in project.read("metrics"):
        assert row["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
        assert row["sampler/logprob_gap"] < 1e-3


def test_log_probs_of_another_distribution_are_flagged_and_not_used(ready, project, capsys):
    project.train(USE_VLLM | {"trl.top_p": 0.9, "trl.temperature": 0.6})
    assert "no correction for sampler mismatch" in capsys.readouterr().out
    for row in project.read("metrics"):
        assert (row["sampling/importance_sampling_ratio/mean"], row["sampler/signal_lost"]) == (1, 0)
        assert row["sampler/logprob_gap"] < 1e-3


@pytest.mark.parametrize("header", [{}, {"Authorization": "Bearer wrong"}])
def test_every_route_but_health_needs_the_token(ready, header):
    with httpx.Client(base_url=ready.http.base_url, headers=header) as stranger:
        assert stranger.get("/health").status_code == 200
        for route in ("/collective_rpc", "/v1/completions", "/v1/load_lora_adapter", "/sleep", "/rlcli/lease"):
            assert stranger.post(route, json={}).status_code == 401
        for route in ("/v1/models", "/server_info", "/metrics"):
            assert stranger.get(route).status_code == 401
    assert stat.S_IMODE(registry.log_path(ready.port).with_suffix(".json").stat().st_mode) == 0o600


def test_an_unlisted_server_is_reached_by_address_with_the_token(ready, project, monkeypatch):
    monkeypatch.setattr(registry, "records", list)
    address = USE_VLLM | {"trl.vllm_server_host": "0.0.0.0", "trl.vllm_server_port": ready.port}
    with pytest.raises(rlcli.UserError, match="Set the same RLCLI_VLLM_TOKEN"):
        project.train(address)
    monkeypatch.setenv("RLCLI_VLLM_TOKEN", TOKEN)
    project.train(address)
    assert len(project.read("metrics")) == 2


def test_a_server_for_another_model_is_refused_and_left_alone(ready, project, tiny_model):
    with pytest.raises(rlcli.UserError, match=r"serves `.*`, not `.*`. It was left alone"):
        project.train(USE_VLLM | {"base_model": tiny_model("qwen2"), "trl.vllm_server_port": ready.port})
    assert ready.http.get("/health").is_success


def test_a_server_in_use_is_refused_until_its_run_is_killed(ready, project):
    log = project.folder / "first.log"
    flags = as_flags(USE_VLLM | LORA | {"max_steps": 10_000, "output_dir": project.folder / "first"})
    with running(log, "train", project.config_path, *flags) as first:
        wait_for_text(first, log, "step     1/")
        with pytest.raises(rlcli.UserError, match="Another run is using"):
            project.train(USE_VLLM)
        steps = log.read_text().count("\nstep")
        wait_for(lambda: log.read_text().count("\nstep") > steps + 1 or first.poll())
        assert first.poll() is None, log.read_text()
        first.kill()
    assert adapters_on(ready)
    project.train(LARGE_UPDATES | LORA)
    assert_in_sync(project.read("metrics"))
    assert adapters_on(ready) == []


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_rl_samples_from_the_warm_started_weights_and_gets_the_likeliest_tokens(ready, project, kind):
    write_rows(project)
    keys = {"warm_start": {"response_field": "answer", "max_steps": 3}, "val_set_size": 2, "rewards.workers": 0}
    with open_trainer(
        project.config(LARGE_UPDATES | KINDS[kind] | keys | {"trl.loss_type": "score_centering"})
    ) as trainer:
        [completion] = start_generating(trainer, requests_for([5, 6], 1, seed=0)).result()
        trainer.run()
    assert_in_sync(project.read("metrics"))
    assert project.read("rollouts")[0]["policy_version"] == 0

    warm = load_published(project.config().base_model, project.output / "warm-start")
    expected = plain_distributions(warm, [5, 6], completion.ids).topk(8)
    assert [[token for token, _ in place] for place in completion.likeliest] == expected.indices.tolist()
    assert torch.allclose(torch.tensor(completion.likeliest)[..., 1], expected.values, atol=1e-3)
    if kind == "full":
        with pytest.raises(rlcli.UserError, match="holds weights that a run has sent it"):
            project.train({"teacher.server": f"127.0.0.1:{ready.port}", "overwrite_output_dir": True})


def test_a_teacher_whose_server_another_run_takes_over_is_noticed(ready, project, loop, caplog):
    client = VllmClient(registry.server_at(f"127.0.0.1:{ready.port}"), 60, loop)
    teacher, text = ServedTeacher(client, [], make_tokenizer()), [Continuation(ModelInput([5]), list(range(9, 40)))]
    teacher.logprobs(text, 1), teacher.logprobs(text, 1)
    assert "has changed" not in caplog.text
    project.train(USE_VLLM | {"learning_rate": 0.05, "rewards.workers": 0})
    teacher.logprobs(text, 1)
    assert "`teacher.server` has changed" in caplog.text


def test_a_server_that_hangs_meets_a_deadline(ready, loop):
    [record] = registry.records()
    client = VllmClient(record, timeout=2, loop=loop)
    ready.http.post("/pause", params={"mode": "keep"}).raise_for_status()
    try:
        with pytest.raises(rlcli.RunError, match="made no token"):
            loop.run(client.complete({"prompt": [5, 6], "max_tokens": 2}))
    finally:
        ready.http.post("/resume").raise_for_status()


def test_when_the_server_is_stopped_the_run_fails_with_its_log(ready, project):
    processes = descendants(ready.process)
    with open_trainer(project.config(USE_VLLM)) as trainer:
        trainer.train_step()
        ready.process.send_signal(signal.SIGINT)
        assert ready.process.wait(30) == 128 + signal.SIGINT
        with pytest.raises(rlcli.RunError, match=r"(?s)did not answer.*The end of .*log:.*APIServer"):
            trainer.train_step()
    assert_all_end(processes)
    assert registry.records() == []
