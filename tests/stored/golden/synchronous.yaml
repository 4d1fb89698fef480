base_model: model
output_dir: out/synchronous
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
test_datasets:
- {path: held-out.jsonl}
eval_steps: 2
optimizer: sgd
learning_rate: 0.2
lr_scheduler: constant
save_strategy: 'no'
