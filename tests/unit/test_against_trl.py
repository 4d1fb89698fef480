"""Given the same rollouts, rlcli makes the update that TRL's GRPOTrainer makes."""

from itertools import product

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl import GRPOConfig, GRPOTrainer

from tests.support.batches import (
    LORA,
    make_batch,
    make_config,
    make_learner,
    perturb,
    tokens_of,
    trained_weights,
    weight_change,
)
from tests.support.plain import load_plain, relative_error
from tests.support.tiny import make_tokenizer

COMPLETE = [
    [(1, 0.3), (0, 2.0), (0, 0.5), (1, 7.0)],
    [(0, 1.0), (0, 1.0), (0, 1.0), (0, 1.0)],
    [(1, 4.0), (1, 0.0), (1, 2.5), (1, 1.0)],
]
MISSING = [
    [(1, None), (None, 2.0), (0, 0.5), (1, 7.0)],
    [(None, None), (0, 1.0), (None, 3.0), (None, 2.0)],
    [(None, None), (None, None), (None, None), (None, None)],
    [(None, None), (1, 5.0), (None, None), (None, None)],
]


def trl_update(config, batch, weights, folder):
    """TRL's advantages, change in the weights and log, starting from rlcli's trained weights."""
    trl, rollouts = config.trl, batch.episodes
    # TRL computes these over a micro-batch, and rlcli over the update.
    is_by_micro_batch = trl.loss_type == "bnpo" or trl.entropy_coef or trl.top_entropy_quantile < 1
    micro_batch = len(rollouts) if is_by_micro_batch or trl.use_adaptive_entropy else 2

    def fixed_rollouts(prompts, trainer):
        prompt_ids = [tokens_of(episode)[0] for episode in rollouts]
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [tokens_of(episode)[1] for episode in rollouts],
            "logprobs": None,
        }

    def first(**kwargs):
        return [rollout.rewards["reward0"] for rollout in rollouts]

    def second(**kwargs):
        return [rollout.rewards["reward1"] for rollout in rollouts]

    shared = {"beta", "loss_type", "epsilon", "epsilon_high", "num_iterations", "temperature", "scale_rewards"}
    shared |= {"reward_weights", "mask_truncated_completions", "use_bias_correction_kl", "max_completion_length"}
    shared |= {"importance_sampling_level", "sapo_temperature_pos", "sapo_temperature_neg", "entropy_coef"}
    shared |= {"delta", "top_entropy_quantile", "off_policy_mask_threshold", "use_adaptive_entropy", "entropy_target"}
    shared |= {key for key in type(trl).model_fields if key.startswith(("vespo_", "entropy_coef_"))}
    arguments = GRPOConfig(
        output_dir=str(folder),
        multi_objective_aggregation="normalize_then_sum" if config.rl == "gdpo" else "sum_then_normalize",
        num_generations=len(batch.groups[0].episodes),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(rollouts) // micro_batch,
        max_steps=trl.num_iterations,
        optim=config.optimizer,
        learning_rate=config.learning_rate,
        weight_decay=config.weight_decay,
        adam_epsilon=config.adam_epsilon,
        lr_scheduler_type="constant",
        max_grad_norm=config.max_grad_norm,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
        **trl.model_dump(include=shared),
    )
    model = load_plain(config.base_model)
    if config.adapter:
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    trainer = GRPOTrainer(
        model,
        reward_funcs=[first, second],
        args=arguments,
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * len(batch.groups)}),
        processing_class=make_tokenizer(),
        rollout_func=fixed_rollouts,
    )
    trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    torch.nn.utils.vector_to_parameters(weights.clone(), trained)
    trainer.train()
    return list(trainer._logs["advantages"]), trained_weights(trainer.model) - weights, trainer.state.log_history[0]


@pytest.fixture
def compare(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")

    def run(rewards, trl, **keys):
        trl = {"reward_funcs": ["a.a", "b.b"], "reward_weights": [2.0, 0.5], "temperature": 0.8} | trl
        config = make_config(tiny_model(attention_dropout=0.0), trl, pack_length=48, **keys)
        batch, learner = make_batch(rewards, config), make_learner(config)
        perturb(learner.policy)
        advantages, expected, logged = trl_update(config, batch, trained_weights(learner.policy), tmp_path)
        change, metrics = weight_change(learner, batch)
        assert [rollout.advantage for rollout in batch.episodes] == pytest.approx(advantages, rel=1e-4, abs=1e-6)
        assert relative_error(change, expected) < 1e-4
        return metrics, logged

    return run


@pytest.mark.parametrize(
    ("rl", "tuning", "loss_type", "beta"),
    list(product(["grpo", "gdpo"], ["lora", "full"], ["dapo", "grpo", "dr_grpo", "bnpo"], [0.0, 0.3])),
)
@pytest.mark.parametrize("rewards", [COMPLETE, MISSING], ids=["complete", "missing"])
def test_advantages_and_update(compare, rewards, rl, tuning, loss_type, beta):
    metrics, logged = compare(
        rewards, {"loss_type": loss_type, "beta": beta}, rl=rl, **LORA if tuning == "lora" else {}
    )
    assert metrics["loss"] == pytest.approx(logged["loss"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "bnpo"])
def test_truncated_completions_are_masked(compare, loss_type):
    compare(COMPLETE, {"loss_type": loss_type, "mask_truncated_completions": True, "beta": 0.3})


@pytest.mark.parametrize("scale", ["batch", "none"])
@pytest.mark.parametrize("rewards", [COMPLETE, MISSING], ids=["complete", "missing"])
def test_reward_scaling(compare, rewards, scale):
    compare(rewards, {"scale_rewards": scale})


@pytest.mark.parametrize("corrected", [True, False])
def test_several_iterations_with_clipping(compare, corrected):
    trl = {"num_iterations": 3, "epsilon": 0.05, "epsilon_high": 0.1, "beta": 0.3, "use_bias_correction_kl": corrected}
    metrics, _ = compare(COMPLETE, trl, learning_rate=0.03)
    assert metrics["clip_ratio/region_mean"] > 0.05


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    "trl",
    [
        {"loss_type": "grpo", "epsilon": 0.02},
        {"loss_type": "cispo", "epsilon_high": 1.05},
        {"loss_type": "cispo"},
        {"loss_type": "luspo", "epsilon": 0.02},
        {"loss_type": "sapo", "sapo_temperature_pos": 3, "sapo_temperature_neg": 5},
    ],
    ids=lambda trl: trl["loss_type"],
)
def test_other_losses_and_sequence_ratios(compare, trl, level):
    compare(COMPLETE, trl | {"importance_sampling_level": level, "num_iterations": 3, "beta": 0.3}, learning_rate=0.03)


THREE_UPDATES = {"num_iterations": 3, "beta": 0.1}


def test_delta_caps_the_ratio_of_a_bad_completion(compare):
    loose = THREE_UPDATES | {"epsilon": 5}
    assert compare(COMPLETE, loose | {"delta": 1.1}, learning_rate=0.03)[0]["clip_ratio/region_mean"] > 0.05


@pytest.mark.parametrize("shape", [{}, {"vespo_k_pos": 1, "vespo_lambda_pos": 0.5, "vespo_k_neg": 0.5}])
def test_vespo(compare, shape):
    metrics, _ = compare(COMPLETE, THREE_UPDATES | {"loss_type": "vespo"} | shape, learning_rate=0.003)
    assert abs(metrics["vespo/weight"] - 1) > 0.05


def test_the_off_policy_mask(compare):
    metrics, _ = compare(COMPLETE, THREE_UPDATES | {"off_policy_mask_threshold": 0.1}, learning_rate=0.03)
    assert 0.02 < metrics["policy/off_policy_tokens"] < 0.5


@pytest.mark.parametrize("more", [{}, {"entropy_coef": 0.5, "mask_truncated_completions": True}, THREE_UPDATES])
def test_only_the_tokens_of_highest_entropy_are_trained(compare, more):
    compare(COMPLETE, {"top_entropy_quantile": 0.3} | more, learning_rate=0.03)


@pytest.mark.parametrize(("target", "steered_to"), [(100, 0.7), (0.01, 0.05)])
def test_the_entropy_bonus_is_steered(compare, target, steered_to):
    trl = {"use_adaptive_entropy": True, "entropy_target": target, "entropy_coef": 0.3, "entropy_coef_delta": 0.15}
    trl |= {"entropy_coef_min": 0.05, "entropy_coef_max": 0.7}
    metrics, _ = compare(COMPLETE, THREE_UPDATES | trl, learning_rate=0.03)
    assert metrics["entropy_coef"] == steered_to


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_the_entropy_bonus(compare, loss_type):
    compare(COMPLETE, {"loss_type": loss_type, "entropy_coef": 0.5, "mask_truncated_completions": True})


@pytest.mark.parametrize("optimizer", ["sgd", "adamw_torch", "adamw_torch_fused", "adafactor"])
def test_optimisers_with_weight_decay_and_gradient_clipping(compare, optimizer):
    keys = {"learning_rate": 0.1, "weight_decay": 0.1, "max_grad_norm": 0.5, "adam_epsilon": 1e-4}
    metrics, logged = compare(COMPLETE, {}, optimizer=optimizer, **keys, **LORA)
    assert metrics["grad_norm"] == pytest.approx(logged["grad_norm"], rel=1e-4)
    assert metrics["grad_norm"] > 0.5


def test_kl_and_entropy_are_token_means(compare):
    metrics, logged = compare(COMPLETE, {"loss_type": "bnpo", "beta": 0.3})
    assert metrics["kl"] == pytest.approx(logged["kl"], rel=1e-4)
    assert metrics["entropy"] == pytest.approx(logged["entropy"], rel=1e-4)
