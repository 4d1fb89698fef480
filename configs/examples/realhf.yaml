# ReaLHF's stability controls (arXiv 2406.14088), with its values.
base_model: Qwen/Qwen2.5-1.5B-Instruct
output_dir: outputs/realhf

rl: grpo
trl:
  reward_funcs: [rlcli.rewards.math_answer]
  num_generations: 8
  max_completion_length: 512
  beta: 0.1
  use_bias_correction_kl: false
objective:
  n_minibatches: 4
  max_reward_clip: 5
  discount: 0.99
  adv_norm: true
  adaptive_kl: {target: 0.1, horizon: 10000}
  early_stop_imp_ratio: 10
  early_stop_kl: 0.1

datasets:
  - {path: openai/gsm8k, name: main, prompt_field: question}

prompts_per_step: 32
max_steps: 200
learning_rate: 1e-6
gradient_checkpointing: true
