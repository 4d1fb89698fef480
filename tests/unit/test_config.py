import codecs
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rlcli import UserError, load_config
from rlcli.config.axolotl.tables import KNOWN_KEYS
from rlcli.config.keys import all_keys, parse_flags, with_override
from rlcli.config.loading import parse_config
from rlcli.config.notes import config_notes, log_notes
from rlcli.config.origin import key_path
from rlcli.config.schedule import make_schedule
from rlcli.config.yaml_file import Dumper, parse_yaml
from rlcli.system.secrets import HIDDEN, hide_in_data
from tests.support.batches import make_config

BASE = """\
base_model: some/model
rl: gdpo
learning_rate: 1e-5
datasets:
  - path: data.jsonl
trl:
  reward_funcs: [rewards.a, rewards.b]
"""


@pytest.fixture
def load(tmp_path):
    def load(text=BASE, flags=""):
        path = tmp_path / "config.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, parse_flags(flags.split() if isinstance(flags, str) else flags))

    return load


def test_scientific_notation_is_a_number_everywhere(load):
    config = load(BASE + "  beta: 4e-2\n  reward_weights: [1, 5e-1]\nlr_scheduler_kwargs: {min_lr: 1e-7}\n")
    assert (config.learning_rate, config.trl.beta, config.trl.reward_weights) == (1e-5, 0.04, [1.0, 0.5])
    assert config.lr_scheduler_kwargs == {"min_lr": 1e-7}
    config = load(flags="--learning-rate 2e-5 --trl.reward-weights [1,2e-1] --lr-scheduler-kwargs.min_lr=1E-8")
    assert (config.learning_rate, config.trl.reward_weights) == (2e-5, [1.0, 0.2])
    assert config.lr_scheduler_kwargs == {"min_lr": 1e-8}


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("  beta: small", r"config.yaml:8: `trl.beta` should be a valid number.*not 'small'"),
        ("  reward_weights: [1, half]", r":8: `trl.reward_weights\[1\]` should be a valid number"),
        ("  beta: yes", r":8: `trl.beta` should be a number, not true"),
        ("  beta: .nan", r":8: `trl.beta` should be a"),
        ("  num_generation: 16", r":8: `trl.num_generation` is not a known key. Did you mean `num_generations`"),
        ("temperature: 0.5", r":8: `temperature` is not a known key. It belongs under `trl:`"),
        ("  beta: 0.1\n  beta: 0.2", r":9: `beta` has another value on line 8"),
        ("  num_generations: 1", r":8: `trl.num_generations` must be at least 2, because"),
        ("  reward_weights: [1]", r":8: `trl.reward_weights` has 1 values for 2 rewards"),
        ("  multi_objective_aggregation: sum_then_normalize", r":8: .* is GRPO, but `rl` is `gdpo`"),
        ("  loss_type: ppo", r":8: `trl.loss_type` should be 'dapo', "),
        ("output_dir: 2024", r":8: `output_dir` .*Put it in quotes"),
        ("load_in_8bit: true", r":8: `load_in_8bit` is not supported"),
        ("\tseed: 1", r":8: .*Indent with spaces"),
        ("seed: [1", r":8: .*Check the indentation"),
        ("seed: !!python/object/apply:os.getpid []", r":8: could not determine a constructor"),
        ("seed: " + "[" * 5000, r":8: nested more than 32"),
        ("seed: &a [*a]", r":8: more than 20000 values or 32 levels"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20)), r"more than 20000"),
        ("#" * 300_000, r"at most 256 KiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_line(load, addition, message):
    with pytest.raises(UserError, match=message):
        load(BASE + addition)


def test_all_mistakes_are_listed_together(load):
    with pytest.raises(UserError) as raised:
        load(BASE.replace("learning_rate", "learning_rat"), "--trl.beta lots")
    assert "command line: `trl.beta`" in str(raised.value)
    assert "`learning_rate` is missing" in str(raised.value)
    assert ":3: `learning_rat` is not a known key. Did you mean `learning_rate`?" in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        codecs.BOM_UTF8 + BASE.encode(),
        BASE.encode("utf-16"),
        BASE.replace("\n", "\r\n"),
        BASE.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
        "---\n" + BASE + "  beta:\nwandb_name:\nadapter:\nmax_steps: -1\nevals_per_epoch: 0\nrl: gdpo\n",
        BASE.replace("- path: data.jsonl", "- <<: {path: other}\n    path: data.jsonl"),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(load, text):
    assert load(text) == load()


def test_flags_take_every_common_form(load):
    flags = ["--max-steps", "5", "--trl.top_k=-1", "--no-bf16", "--gradient-checkpointing", "--output-dir", "007"]
    flags += ["--datasets.0.system-prompt", "Answer: yes # or no", "--rollout.stop", "</a>", "--warmup-steps", "null"]
    config = load(BASE + "warmup_steps: 3", flags)
    assert (config.max_steps, config.trl.top_k, config.bf16, config.gradient_checkpointing) == (5, -1, False, True)
    assert (config.output_dir, config.rollout.stop, config.warmup_steps) == ("007", ["</a>"], None)
    assert config.datasets[0].system_prompt == "Answer: yes # or no"


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--max-step 5", "Did you mean `max_steps`"), ("--datasets.3.path x", "no entry `3`"), ("stray", "Unexpected")],
)
def test_a_bad_flag_is_refused(load, flags, message):
    with pytest.raises(UserError, match=message):
        load(flags=flags)


def test_keys_without_effect_are_named(load):
    text = BASE + "  scale_rewards: false\nlora_r: 64\ngc_steps: 1\nsample_packing: false\n"
    assert list(config_notes(load(text))) == [
        "No effect in rlcli: gc_steps.",
        "No effect without `adapter`: lora_r.",
        "No effect under GDPO: trl.scale_rewards.",
    ]
    assert list(config_notes(load())) == []


@pytest.mark.parametrize(
    ("keys", "prompts", "steps"),
    [
        ({"micro_batch_size": 4, "gradient_accumulation_steps": 2}, 2, 50),
        ({"micro_batch_size": 5}, 2, 50),
        ({"trl": {"generation_batch_size": 28}, "num_epochs": 2}, 7, 28),
        ({"prompts_per_step": 10, "num_epochs": 0.5}, 10, 5),
        ({"prompts_per_step": 1, "num_epochs": 1.1}, 1, 110),
        ({"prompts_per_step": 500, "max_steps": 3}, 500, 3),
    ],
)
def test_batch_arithmetic(keys, prompts, steps):
    keys = {"prompts_per_step": None} | keys | {"trl": {"num_generations": 4} | keys.get("trl", {})}
    plan = make_schedule(make_config(**keys), rows=100)
    assert (plan.prompts_per_step, plan.steps) == (prompts, steps)


def test_zero_steps_is_never_a_success():
    with pytest.raises(UserError, match="has 3 rows, but one step takes 4"):
        make_schedule(make_config(prompts_per_step=4), rows=3)


def test_shares_of_the_run_become_steps():
    plan = make_schedule(make_config(lr_scheduler="cosine", warmup_ratio=0.07, eval_steps=0.4), rows=100)
    assert plan.warmup_steps == 7
    assert [step for step in range(1, 101) if plan.evaluates_after(step)] == [40, 80, 100]
    plan = make_schedule(make_config(lr_scheduler="cosine", evals_per_epoch=2, num_epochs=2), rows=100)
    assert (plan.warmup_steps, plan.eval_interval) == (6, 50)


def test_secrets_are_hidden_and_special_tokens_are_not(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    data = {"api_key": "k", "hub_token": "t", "eos_token": "</s>", "paths": ["https://me:pw@host/x", "a hf_0123456789"]}
    assert hide_in_data(data) == {
        "api_key": HIDDEN,
        "hub_token": HIDDEN,
        "eos_token": "</s>",
        "paths": [f"https://{HIDDEN}@host/x", f"a {HIDDEN}"],
    }
    assert hide_in_data("https://host/x.csv?a=1&token=abc&b=2") == f"https://host/x.csv?a=1&token={HIDDEN}&b=2"


def test_settings_whose_names_only_resemble_a_secrets_are_kept():
    kept = {
        "secret_word": "crane",
        "answer_token": "ANSWER:",
        "max_token": 5,
        "mask_token": "[MASK]",
        "secret_number": 7,
    }
    assert hide_in_data(kept) == kept
    names = ("client_secret", "db_password", "aws_secret_access_key", "secret_key", "judge_token", "openai_key")
    assert hide_in_data(dict.fromkeys(names, "sk-abcdef0123456789")) == dict.fromkeys(names, HIDDEN)
    assert hide_in_data({"judge_token": "hf_" + "x" * 34, "password": "crane"}) == {
        "judge_token": HIDDEN,
        "password": HIDDEN,
    }


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=6)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(scalars, inner, max_size=2))


@given(st.dictionaries(st.sampled_from([*dict(all_keys()), *sorted(KNOWN_KEYS), "foreign"]), values, max_size=3))
@settings(max_examples=500)
def test_any_value_for_any_key_loads_or_is_explained(overrides):
    data = parse_yaml(BASE, "base").value
    with suppress(UserError):
        for key, value in overrides.items():
            data = with_override(data, key_path(key), value)
        assert parse_config(data).learning_rate >= 0


@given(st.integers(0, len(BASE)), st.text("[]{}&*!|>'\"%@`:-?#,\t\n 1e.a\x00<=", max_size=6))
def test_any_typing_slip_parses_or_is_explained(place, slip):
    with suppress(UserError):
        document = parse_yaml(BASE[:place] + slip + BASE[place:], "config.yaml")
        assert all(line >= 1 for line in document.lines.values())
        if isinstance(document.value, dict):
            assert parse_config(document.value).rl == "gdpo"


@given(st.text("0123456789e.-+_:x", max_size=5) | st.floats(allow_nan=False, allow_infinity=False) | st.integers())
def test_what_is_written_reads_back_the_same(value):
    assert parse_yaml(yaml.dump([value], Dumper=Dumper), "written").value == [value]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (BASE + r"rollout: {stop: ['\n']}", r"config.yaml:8: `rollout.stop[0]` has `\n` as a backslash and a letter"),
        (BASE + r"rollout: {stop: [a, '\nuser']}", r"`rollout.stop[1]` has `\n`"),
        (BASE + r"test_datasets: [{path: a, system_prompt: 'Write:\n<a>'}]", r"[0].system_prompt` has `\n`"),
        (BASE.replace("1e-5", "0"), "config.yaml:3: `learning_rate` is 0"),
        (BASE + "  top_k: 1", "config.yaml:8: `trl.top_k` is 1"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_value_that_is_seldom_meant_draws_a_warning(load, caplog, text, warning):
    log_notes(load(text), processes=1)
    assert warning in caplog.text


def test_real_line_breaks_and_latex_draw_no_warning(load, caplog):
    log_notes(load(BASE + r"""rollout: {stop: ["\n", '\right]', '\text{end}', '\neq']}"""), processes=1)
    assert not caplog.text
