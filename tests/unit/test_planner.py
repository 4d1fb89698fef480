"""What the planner makes of published models on real cards, and that no plan overdraws a GPU."""

import json
import re
from dataclasses import replace

import psutil
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig
from typer.testing import CliRunner

from rlcli import UserError
from rlcli.cli import app
from rlcli.config.schedule import Layout
from rlcli.models.hardware import host_memory_bytes
from rlcli.models.shape import Shape
from rlcli.planning.plan import CARDS, DoesNotFit, parse_gpus
from rlcli.planning.planner import _divide, plan_devices, plan_or_refuse
from rlcli.planning.workload import Choices, ModelSize, RunningServer, Workload
from tests.support.batches import LORA, make_config
from tests.support.models import PUBLISHED, size_of, workload

STEP = {"prompts_per_step": 32, "trl.num_generations": 8, "trl.max_completion_length": 2000}
ADAPTER = {"adapter": "lora", "lora_target_linear": True}
FSDP = {"fsdp_config": {}}


@pytest.fixture
def plan_for(project):
    """`validate --gpus` on a folder that holds only the model's config.json."""

    def validate(model, gpus, keys=None, *flags):
        project.write(f"{model}/config.json", json.dumps(PUBLISHED[model]))
        return project.validate(STEP | {"base_model": model} | (keys or {}), "--gpus", gpus, *flags)

    return validate


def fullest_share(plan):
    return max(
        sum(gpu[phase].values()) / gpu["total_bytes"] for gpu in plan["gpus"] for phase in ("sampling", "update")
    )


@pytest.mark.parametrize(
    ("model", "gpus", "keys", "billions"),
    [
        ("Qwen2.5-1.5B", "1xRTX4090", ADAPTER, 1.54),
        ("Qwen2.5-1.5B", "1x24GB", ADAPTER, 1.54),
        ("Qwen3-4B", "1xH100", {}, 4.02),
        ("Qwen3-8B", "8xH100", FSDP, 8.19),
        ("Llama-3.1-8B", "8xH100", FSDP, 8.03),
        ("Qwen3-32B", "8xH100", FSDP | ADAPTER, 32.76),
    ],
)
def test_a_usual_run_needs_no_setting_and_every_gpu_samples_and_trains(plan_for, model, gpus, keys, billions):
    report = plan_for(model, gpus, keys)
    plan = report["plan"]
    assert report["valid"], report["errors"]
    assert (plan["prompts_per_step"], len(plan["gpus"]), plan["processes"]) == (32, int(gpus[0]), int(gpus[0]))
    assert fullest_share(plan) <= 0.97
    assert plan["pack_length"] >= 512 + 2 * 2000, "a prompt is shared"
    for gpu in plan["gpus"]:
        assert gpu["sampling"]["vllm_bytes"] > 2e9 * billions / plan["vllm"]["tensor_parallel_size"]
        assert gpu["update"]["trainer_bytes"] > (2e9 if keys.get("adapter") else 16e9) * billions / len(plan["gpus"])


@pytest.mark.parametrize("gpus", ["1xRTX4090", "1x24GB", "1xL4"])
def test_qlora_counts_the_servers_16_bit_weights_and_says_why_vllm_is_left_out(plan_for, gpus):
    report = plan_for("Qwen2.5-7B", gpus, ADAPTER | {"adapter": "qlora"})
    assert (report["valid"], report["plan"]["sampler"]) == (True, "built-in")
    assert fullest_share(report["plan"]) <= 0.97
    assert re.search(r"vLLM does not fit, so the built-in .* \(weights 15\.\d", "\n".join(report["warnings"]))
    assert "vLLM needs" in plan_for("Qwen2.5-7B", gpus, ADAPTER | {"adapter": "qlora", "trl.use_vllm": True})["errors"]


def test_a_run_that_cannot_fit_is_refused_with_the_sum_and_with_changes_that_work(plan_for):
    errors = plan_for("Qwen3-32B", "1xH100")["errors"]
    assert re.search(r"needs 5\d\d\.\d GB \(weights 131\.0 \+ gradients 131\.0 \+ optimiser 262\.1", errors)
    assert "`adapter: lora`" in errors
    count = re.search(r"train on (\d+) GPUs, with `fsdp_config", errors)[1]
    assert plan_for("Qwen3-32B", "1xH100", ADAPTER)["valid"]
    assert plan_for("Qwen3-32B", f"{count}xH100", FSDP)["valid"]
    assert not plan_for("Qwen3-32B", f"{int(count) // 2}xH100", FSDP)["valid"]


@pytest.mark.parametrize(
    ("model", "gpus", "keys", "advice"),
    [
        ("Qwen3-8B", "8xH100", {}, "with `fsdp_config: {}`"),
        ("Qwen2.5-7B", "1x16GB", ADAPTER, "`adapter: qlora`"),
        ("Qwen3-4B", "1xH100", {"trl.max_completion_length": 30000}, "lower `trl.max_completion_length`"),
        ("Qwen3-4B", "1xH100", {"pack_length": 60000}, "remove `pack_length`"),
        ("Qwen3-4B", "1xH100", {"vllm.gpu_memory_utilization": 0.1}, "remove `vllm.gpu_memory_utilization`"),
        ("Qwen3-4B", "1xH100", {"vllm.gpu_memory_utilization": 0.9}, "remove `vllm.gpu_memory_utilization`"),
        ("Qwen3-4B", "1xH100", {"trl.vllm_enable_sleep_mode": False, "trl.use_vllm": True}, "remove `trl.vllm_enable"),
        ("Llama-3.3-70B", "1x8GB", {}, "No single change"),
    ],
)
def test_a_refusal_names_the_one_change_that_helps(plan_for, model, gpus, keys, advice):
    errors = plan_for(model, gpus, keys)["errors"]
    assert advice in errors
    assert re.search(r"needs [\d.]+ GB \(.* \+ .*\)", errors)


def test_more_processes_than_gpus_get_no_plan(plan_for):
    report = plan_for("Qwen3-4B", "2xH100", FSDP, "--num-processes", 4)
    assert "4 processes need as many GPUs, not 2" in report["errors"]
    assert report["plan"]["gpus"] == []


def test_the_printed_plan_has_a_bar_for_each_phase(project):
    project.write("model/config.json", json.dumps(PUBLISHED["Qwen3-8B"]))
    project.config_path.write_text(
        yaml.safe_dump(yaml.safe_load(project.config_path.read_text()) | FSDP | {"base_model": "model"})
    )
    printed = CliRunner().invoke(app, ["validate", str(project.config_path), "--gpus", "8 x h100"]).stdout
    assert re.search(r"between processes: gradients once per \w+, trained weights once per \w+\n", printed)
    assert re.search(r"GPUs 0 to 7, 84.9 GB each:\n +sampling \[T+v+\.*\] trainer .*\n +update +\[T+v*\.*\]", printed)


@pytest.mark.parametrize(
    ("spec", "error"),
    [("8xH10", "Did you mean `H100`"), ("0xH100", "Give 1 to"), ("", "names no card"), ("2x0GB", "names no card")],
)
def test_a_wrong_description_of_gpus_is_explained(spec, error):
    with pytest.raises(UserError, match=error):
        parse_gpus(spec)


def test_too_many_trainers_are_told_to_leave_vllm_a_gpu(plan_for):
    errors = plan_for("Qwen2.5-7B", "2xRTX4090", ADAPTER, "--num-processes", 2)["errors"]
    assert "with `--num-processes 1`" in errors


@pytest.mark.parametrize(
    ("gpus", "flags", "sampler"),
    [
        ("8xH100", [], "vLLM (trainer on GPU 0; vLLM on GPU 1)"),
        ("4xH100", ["--num-processes", 2], "vLLM (trainer on GPU 0, 1; vLLM on GPU 2)"),
        ("9xH100", ["--num-processes", 8], "vLLM (trainer on GPU 0, 1, 2, 3, 4, 5, 6, 7; vLLM on GPU 8)"),
        ("2xH100", ["--num-processes", 2], "vLLM (trainer on GPU 0, 1; vLLM on GPU 0, 1 (shared))"),
    ],
)
def test_a_run_on_ray_is_planned_on_the_gpus_that_ray_reserves(plan_for, gpus, flags, sampler):
    assert plan_for("Qwen2.5-1.5B", gpus, ADAPTER | {"launcher": "ray"}, *flags)["plan"]["sampler"] == sampler


@pytest.mark.parametrize(("reshards", "gigabytes"), [(True, 8.1), (False, 68.6)])
def test_room_is_kept_for_the_weights_that_the_probe_gathers_beside_an_awake_server(reshards, gigabytes):
    """Qwen3-32B's embeddings and head take 3.11 GB, and again in the buffer. Each of its 64 blocks takes 0.975."""
    gpus = parse_gpus("8xB200")
    config = make_config(**LORA, bf16=True, fsdp_config={"reshard_after_forward": reshards})
    plan = plan_devices(replace(workload("Qwen3-32B", config, gpus, processes=8), may_keep_weights=False), gpus)
    assert plan.gpus[0].sampling.trainer_bytes > (65.5 / 8 + gigabytes) * 1e9


@pytest.mark.parametrize(
    ("model", "gpus", "keys", "traffic"),
    [
        ("Qwen2.5-1.5B", "8xH100", {}, ["update", "never", "never"]),
        ("Qwen3-8B", "8xH100", FSDP | ADAPTER, ["update", "update", "never"]),
        ("Qwen3-4B", "8xH100", FSDP, ["update", "update", "never"]),
        ("Qwen3-32B", "16xH100", FSDP, ["row", "row", "never"]),
        ("Llama-3.3-70B", "8xH100", FSDP | ADAPTER, ["update", "row", "row"]),
        ("Qwen3-8B", "8xH100", ADAPTER | {"fsdp_config": {"reshard_after_forward": True}}, ["update", "row", "row"]),
    ],
)
def test_spare_memory_is_spent_on_less_traffic_between_processes(plan_for, model, gpus, keys, traffic):
    plan = plan_for(model, gpus, keys)["plan"]
    assert plan["traffic"] == dict(zip(["gradients", "trained_weights", "frozen_weights"], traffic, strict=True))
    assert fullest_share(plan) <= 0.97


def test_whole_gradients_are_counted_and_cost_neither_a_shared_prompt_nor_checkpointing():
    config, outcomes = make_config(bf16=True, trl={"max_completion_length": 500}, **FSDP), set()
    for size in range(24, 100, 2):
        gpus = parse_gpus(f"8x{size}GB")
        work = workload("Qwen3-4B", config, gpus, processes=8)
        plan = plan_devices(work, gpus)
        plain = _divide(work, gpus)
        assert plan.rows.gradient_checkpointing == plain.rows.gradient_checkpointing
        assert plan.rows.pack_length >= min(plain.rows.pack_length, work.group_length)
        assert (plan.trainer_memory["gradients"] > 4 * 4.02e9) == (plan.traffic.gradients == "update")
        outcomes.add(plan.traffic.gradients)
    assert outcomes == {"row", "update"}


@pytest.mark.parametrize(("host_gigabytes", "gradients"), [(400, "update"), (64, "row")])
def test_processes_on_a_cpu_keep_whole_gradients_if_the_machine_has_room(host_gigabytes, gradients):
    work = workload("Qwen2.5-1.5B", make_config(**FSDP), gpus=[], processes=2)
    assert plan_devices(replace(work, host_bytes=host_gigabytes * 10**9), []).traffic.gradients == gradients


@pytest.mark.parametrize(("count", "split"), [(4, 2), (8, 4)])
def test_a_mixture_of_experts_is_cut_into_parts_that_vllm_accepts(count, split):
    gpus = parse_gpus(f"{count}xH100")
    server = plan_devices(workload("Qwen3-30B-A3B", make_config(**LORA, bf16=True), gpus), gpus).server
    assert (server.tensor_parallel_size, server.data_parallel_size) == (split, 1)


def test_a_hybrid_gets_only_the_sequences_that_a_step_needs():
    gpus = parse_gpus("1xH100")
    work = workload("Qwen2.5-1.5B", make_config(**LORA, prompts_per_step=2), gpus)
    hybrid = replace(work, model=replace(work.model, is_hybrid=True))
    assert plan_devices(hybrid, gpus).server.max_sequences == 2 * work.group_size


def test_offloaded_weights_take_no_room_on_a_card_without_bfloat16(plan_for):
    keys = {"fsdp_config": {"offload_params": True}, "trl.max_completion_length": 256}
    assert plan_for("Qwen2.5-7B", "4xV100-32GB", keys)["plan"]["memory_bytes"]["optimiser"] == 0


def test_a_running_server_that_has_taken_the_trainers_gpu_is_named():
    gpus = parse_gpus("1xRTX4090")
    work = replace(workload("Qwen2.5-1.5B", make_config(**LORA), gpus), running_server=RunningServer(("0",), 0.9))
    with pytest.raises(UserError, match="stop `rlcli vllm-serve`"):
        plan_or_refuse(work, gpus)


def test_a_tied_head_counts_twice_in_a_sync_and_once_in_memory():
    tied, untied = (size_of(name, make_config()) for name in ("Qwen2.5-1.5B", "Qwen2.5-7B"))
    assert (tied.sent - tied.base, untied.sent - untied.base) == (151936 * 1536, 0)


def test_an_evaluation_needs_no_room_to_train():
    gpus = parse_gpus("1xH100")
    work = replace(workload("Qwen3-8B", make_config(), gpus), trains=False, is_frozen=True)
    plan = plan_devices(work, gpus)
    assert plan.uses_vllm
    assert not plan.vllm_sleeps
    assert 2 * 8.19e9 < plan.gpus[0].update.trainer_bytes < 2.5 * 8.19e9


@st.composite
def models(draw):
    layers, heads = draw(st.integers(2, 80)), draw(st.sampled_from([8, 12, 16, 28, 32, 64]))
    hidden, key_heads = heads * draw(st.sampled_from([64, 128])), draw(st.sampled_from([1, 2, 4]))
    vocabulary, rank = draw(st.integers(30_000, 260_000)), draw(st.sampled_from([0, 8, 64]))
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": 4 * hidden}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "vocab_size": vocabulary}
    embeddings, linear = 2 * vocabulary * hidden, layers * 15 * hidden**2
    shape = Shape.of(AutoConfig.for_model("llama", **sizes))
    size = ModelSize(shape, embeddings + linear, embeddings, linear, layers * 22 * hidden, vocabulary * hidden)
    return size.with_lora(rank) if rank else size


def sometimes(values):
    return st.one_of(st.none(), st.none(), st.none(), values)


@st.composite
def runs(draw):
    gpus = parse_gpus(f"{draw(st.sampled_from([1, 2, 3, 4, 8]))}x{draw(st.sampled_from(sorted(CARDS)))}")
    model, processes = draw(models()), draw(st.integers(1, len(gpus)))
    choices = Choices(
        use_vllm=draw(sometimes(st.booleans())),
        pack_length=draw(sometimes(st.integers(1024, 32768))),
        gradient_checkpointing=draw(sometimes(st.booleans())),
        sleeps=draw(sometimes(st.booleans())),
        memory_share=draw(sometimes(st.sampled_from([0.2, 0.5, 0.8, 0.99]))),
        tensor_parallel_size=draw(sometimes(st.sampled_from([1, 2, 4]))),
        data_parallel_size=draw(sometimes(st.sampled_from([1, 2]))),
    )
    lengths = draw(st.integers(1, 4000)), draw(st.integers(1, 16000))
    work = Workload(model, draw(st.integers(1, 128)), draw(st.integers(2, 16)), *lengths, choices=choices)
    layout = Layout(processes, draw(st.sampled_from([1, processes])), 1)
    flags = {name: draw(st.booleans()) for name in ("has_reference", "colocates", "uses_flash")}
    flags |= {"is_quantised": bool(model.adapter) and draw(st.booleans())}
    flags |= {"samples_during_update": not choices.sleeps and draw(st.booleans())}
    return replace(work, layout=layout, trainers=processes, **flags), gpus


def test_no_plan_overdraws_a_gpu_or_changes_what_the_user_set():
    plans = []

    @settings(max_examples=1000)
    @given(runs())
    def check(run):
        work, gpus = run
        try:
            plan = plan_devices(work, gpus)
        except DoesNotFit:
            return
        plans.append(plan)
        assert_within_each_gpu(work, plan)
        assert_choices_are_kept(work.choices, plan)

    check()
    kinds = {(plan.uses_vllm, plan.shares_gpus_with_vllm, plan.vllm_sleeps) for plan in plans}
    assert (len(plans) > 200, len(kinds)) == (True, 4), "the examples must reach every kind of plan"


def assert_within_each_gpu(work, plan):
    """The least that each side needs is worked out here, so that a plan cannot fit by leaving something out."""
    model, server = work.model, plan.server
    weights = model.base * (0.5 if work.is_quantised else 2) / work.layout.shards
    if not model.adapter:
        weights = 12 * model.base / work.layout.shards  # With AdamW's two moments.
    for index, gpu in enumerate(plan.gpus):
        for use in (gpu.sampling, gpu.update):
            assert use.trainer_bytes + use.vllm_bytes <= gpu.gpu.total_bytes
            assert use.trainer_bytes >= weights if index < work.trainers else use.trainer_bytes == 0
        if server and gpu.gpu.name in server.gpus:
            cache = server.cache_tokens * 2 * 2 * model.shape.layers * model.shape.key_width
            share = server.memory_share * gpu.gpu.total_bytes
            assert gpu.sampling.vllm_bytes > share > (2 * model.base + cache) / server.tensor_parallel_size
            assert server.cache_tokens >= work.rollout_length
            assert gpu.update.vllm_bytes == gpu.sampling.vllm_bytes or server.sleeps
    assert not (plan.vllm_sleeps and work.samples_during_update)


def assert_choices_are_kept(choices, plan):
    chosen = plan.rows._asdict() | {"use_vllm": plan.uses_vllm}
    if server := plan.server:
        chosen |= {key: getattr(server, key) for key in ("memory_share", "tensor_parallel_size", "data_parallel_size")}
        chosen |= {"sleeps": server.sleeps} if server.is_shared else {}
    assert {key: value for key, value in chosen.items() if getattr(choices, key) not in (None, value)} == {}


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": "2000"}),
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": "2000\n"}),
        (
            "5:cpu:/other\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": "2000", "memory/memory.limit_in_bytes": "9" * 18},
        ),
    ],
    ids=["container", "slurm", "version 1"],
)
def test_a_cpu_run_goes_by_the_memory_limit_of_its_container_or_job(tmp_path, groups, limits):
    assert host_memory_bytes(tmp_path) == psutil.virtual_memory().total
    for name, text in (
        {f"sys/fs/cgroup/{file}": text for file, text in limits.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory_bytes(tmp_path) == 2000
