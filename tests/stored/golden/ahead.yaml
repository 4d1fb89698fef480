base_model: model
output_dir: out/ahead
rl: grpo
trl:
  reward_funcs: [rewards.closeness, rewards.brevity]
  reward_weights: [1.0, 0.5]
  use_vllm: false
  num_generations: 4
  max_completion_length: 8
  top_k: 8
datasets:
- {path: data.jsonl}
prompts_per_step: 3
max_steps: 4
rollout: {async_steps: 1}
test_datasets:
- {path: held-out.jsonl}
eval_steps: 2
adapter: lora
lora_r: 2
lora_alpha: 4
lora_target_modules: [v_proj, down_proj]
learning_rate: 0.03
adam_epsilon: 0.01
lr_scheduler: linear
weight_decay: 0.01
save_steps: 2
