"""Configs written for Axolotl."""

import json
import re

import jsonschema
import pytest

from rlcli import UserError, load_config
from rlcli.config.axolotl.tables import CONVERTED, COUNTERPARTS, OFF_VALUES, REFUSED, RENAMED, WITHOUT_EFFECT
from rlcli.config.keys import all_keys
from rlcli.config.loading import read_config
from rlcli.config.notes import config_notes
from rlcli.config.yaml_file import parse_yaml
from scripts.write_json_schema import FILE, json_schema

BASE = "base_model: a/b\nrl: grpo\nlearning_rate: 1e-5\ndatasets: [{path: a/b}]\ntrl:\n  reward_funcs: [a.b]\n"
FULLY_SHARDED = "fsdp_config: {offload_params: true, reshard_after_forward: true}"
TYPICAL = """\
  use_vllm: true
  vllm_server_host: 0.0.0.0
  vllm_gpu_memory_utilization: 0.9
  scale_rewards: true
chat_template: qwen_25
load_in_8bit: false
strict: false
torch_compile: true
dataset_prepared_path: /data/prepared
dataset_processes:
sample_packing: false
bf16: true
bf16: true
optimizer: adamw_bnb_8bit
gradient_checkpointing_kwargs: {use_reentrant: false}
lora_target_modules: 'model.layers.[0-9]+.mlp.(up|down)_proj'
evals_per_epoch: 0
save_steps: 0.5
wandb_project:
"""


@pytest.fixture
def read(tmp_path):
    def read(addition="", strict=False, overrides=None):
        (tmp_path / "config.yaml").write_text(BASE + addition)
        return read_config(tmp_path / "config.yaml", overrides or {}, strict)

    return read


def test_a_typical_config_passes_strictly_with_one_note_for_idle_keys(read):
    notes = list(config_notes(read(TYPICAL, strict=True).checked()))
    assert notes[0] == "No effect in rlcli: dataset_prepared_path, gradient_checkpointing_kwargs."
    assert "adamw_bnb_8bit runs as torch's AdamW" in notes[1]


def test_every_key_has_exactly_one_fate():
    keys = [*dict(all_keys()), *RENAMED, *CONVERTED, *WITHOUT_EFFECT, *REFUSED]
    assert len(keys) == len(set(keys))
    assert set(RENAMED.values()) <= dict(all_keys()).keys()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("sequence_parallel_degree: 2", "context_parallel_size: 2"),
        ("rl_beta: 0.1", "  beta: 0.1"),
        ("  vllm_max_model_len: 800", "vllm: {max_model_len: 800}"),
        ("  generation_kwargs: {stop: [x], top_k: 5}", "  top_k: 5\nrollout: {stop: [x]}"),
        ("  async_prefetch: true\n  prefetch_depth: 2", "rollout: {async_steps: 2}"),
        ("  reward_num_workers: 4", "rewards: {workers: 4}"),
        ("adapter: lora\nload_in_4bit: true", "adapter: qlora"),
        ("optimizer: paged_adamw_8bit", "optimizer: adamw_torch_fused"),
        ("attn_implementation: sdpa", "flash_attention: false"),
        ("deepspeed: deepspeed_configs/zero2.json", "fsdp_config: {reshard_after_forward: false}"),
        ("deepspeed: x/zero3_bf16_cpuoffload_all.json", FULLY_SHARDED),
        ("deepspeed: {zero_optimization: {stage: 0}}", ""),
        (
            "fsdp: [full_shard, auto_wrap]\nfsdp_config: {fsdp_offload_params: true}",
            FULLY_SHARDED,
        ),
        ("cosine_min_lr_ratio: 0.1", "lr_scheduler: cosine_with_min_lr\nlr_scheduler_kwargs: {min_lr_rate: 0.1}"),
        ("eval_strategy: epoch", "evals_per_epoch: 1"),
        ("plugins: [axolotl.integrations.liger.LigerPlugin]", ""),
    ],
)
def test_their_setting_becomes_ours(read, theirs, ours):
    assert read(theirs, strict=True).checked() == read(ours).checked()


def test_a_deepspeed_file_is_read_where_it_exists(read, tmp_path):
    (tmp_path / "zero2.json").write_text('{"zero_optimization": {"stage": 3}}')
    assert read("deepspeed: zero2.json").checked().fsdp.reshard_after_forward
    assert "cannot tell its ZeRO stage" in read("deepspeed: absent.json").problems[0]


@pytest.mark.parametrize("key", REFUSED)
def test_a_key_that_would_change_the_result_is_refused_unless_it_is_off(read, key):
    [problem] = read(overrides={key: "something"}).problems
    assert f"`{key}` is not supported" in problem
    assert read(overrides={key: OFF_VALUES.get(key, False)}).problems == []


@pytest.mark.parametrize(
    ("addition", "is_error", "advice"),
    [
        ("my_own_note: 1", False, "See docs/config.md"),
        ("  min_completion_length: 1", False, "Did you mean `max_completion_length`"),
        ("lora_aplha: 4", True, "Did you mean `lora_alpha`"),
        ("lora_aplha: 4\nlora_alpha: 4", False, "Did you mean `lora_alpha`"),
        ("Max-Steps: 4", True, "Did you mean `max_steps`"),
        ("num_generations: 4", True, "belongs under `trl:`"),
        ("  max_steps: 4", True, "belongs at the top level"),
        ("  learning_rate: 0.1", False, "belongs at the top level"),
        ("response_field: a", True, "belongs under `warm_start:`"),
        ("run_name: a", False, "Did you mean `wandb_name`"),
        ("  max_prompt_length: 4", False, "Did you mean `sequence_len`"),
        ("load_in_8bits: true", True, "Did you mean `load_in_8bit`"),
        ("  vllm: {port: 8000}", False, "belongs at the top level"),
        ("  rollout: {stop: [a]}", True, "belongs at the top level"),
    ],
)
def test_an_unknown_key_is_an_error_if_it_is_plainly_a_slip_or_under_strict(read, addition, is_error, advice):
    reading = read(addition)
    [message] = reading.problems + reading.warnings
    assert (bool(reading.problems), "config.yaml:7: " in message, advice in message) == (is_error, True, True)
    assert len(read(addition, strict=True).problems) == 1


@pytest.mark.parametrize("path", ["score", "rewards.py", "my rewards.score", "rewards.", "rewards.score()"])
@pytest.mark.parametrize("key", ["trl.reward_funcs", "datasets.0.type"])
def test_a_path_that_cannot_be_one_is_a_schema_error(read, key, path):
    is_a_module = (key, path) == ("datasets.0.type", "score")  # That means `score.default`.
    assert ["cannot name a" in problem for problem in read(overrides={key: path}).problems] == [True] * (
        not is_a_module
    )


def test_a_template_that_renders_differently_from_axolotls_gets_a_note(read):
    [note] = config_notes(read("chat_template: qwen3").checked())
    assert "Axolotl's copy ends the prompt with `<think>`" in note
    assert list(config_notes(read("chat_template: llama3").checked())) == []


def test_a_translated_keys_bad_value_is_reported_where_it_was_written(read, tmp_path):
    read("\nsequence_parallel_degree: many")
    with pytest.raises(UserError, match=re.escape("config.yaml:8: `context_parallel_size` should be")):
        load_config(tmp_path / "config.yaml")


def test_the_published_json_schema_is_current_and_agrees_with_the_loader():
    schema = json.loads(FILE.read_text())
    assert schema == json_schema(), "run scripts/write_json_schema.py"
    editor = jsonschema.Draft202012Validator(schema)
    editor.check_schema(schema)
    editor.validate(parse_yaml(BASE + TYPICAL, "typical").value)
    for mistake in ("  beta: -1", "  num_generation: 4", "optimizer: lion"):
        assert not editor.is_valid(parse_yaml(BASE + mistake, "mistake").value)


def test_a_key_without_effect_is_never_suggested(read):
    assert set(COUNTERPARTS.values()) <= dict(all_keys()).keys()
    idle = [key for key in WITHOUT_EFFECT if "." not in key]
    reading = read("".join(f"{key}_x: 1\n" for key in idle))
    messages = reading.problems + reading.warnings
    assert len(messages) == len(idle)
    assert set(re.findall(r"Did you mean `(\w+)`", "".join(messages))).isdisjoint(idle)


@pytest.mark.parametrize("path", ["dir/file.py.name", "dir/file.name", "dir/file:name", "absent/dir/file.py.name"])
@pytest.mark.parametrize("key", ["trl.reward_funcs", "rollout.tools", "datasets.0.type"])
def test_a_slip_in_the_path_of_a_files_function_gets_the_right_spelling(read, tmp_path, key, path):
    (tmp_path / "dir").mkdir()
    (tmp_path / "dir/file.py").touch()
    [problem] = read(overrides={key: path}).problems
    assert re.search(r"Write it as `(absent/)?dir/file\.py:name`", problem)


@pytest.mark.parametrize("name", ["alpaca", "chat_template", "chatml.intel"])
def test_axolotls_supervised_formats_are_named_as_such_unless_the_module_is_the_users(read, tmp_path, name):
    [problem] = read(overrides={"datasets.0.type": name}).problems
    assert f"`{name}` is one of Axolotl's formats for supervised data" in problem
    (tmp_path / f"{name.partition('.')[0]}.py").touch()
    assert not read(overrides={"datasets.0.type": name}).problems
