base_model: model
output_dir: out/controls
rl: gdpo
trl:
  reward_funcs: [rewards.closeness, rewards.brevity]
  reward_weights: [1.0, 0.5]
  use_vllm: false
  num_generations: 4
  max_completion_length: 32
  top_k: 8
  beta: 0.1
  loss_type: grpo
  mask_truncated_completions: true
datasets:
- {path: data.jsonl}
prompts_per_step: 3
max_steps: 4
rollout:
  tools: [calculator.add]
  max_tool_calls: 2
  tool_workers: 2
  active_sampling: true
objective: {n_minibatches: 2, discount: 0.95, adv_norm: true}
adapter: lora
lora_r: 2
lora_alpha: 4
lora_target_modules: [v_proj, down_proj]
learning_rate: 0.03
adam_epsilon: 0.01
lr_scheduler: linear
weight_decay: 0.01
save_strategy: 'no'
