base_model: model
output_dir: out/tools
rl: grpo
trl:
  reward_funcs: [rewards.closeness, rewards.brevity]
  reward_weights: [1.0, 0.5]
  use_vllm: false
  num_generations: 4
  max_completion_length: 32
  top_k: 8
datasets:
- {path: data.jsonl}
prompts_per_step: 3
max_steps: 4
rollout:
  tools: [calculator.add]
  max_tool_calls: 2
  tool_workers: 2
adapter: lora
lora_r: 2
lora_alpha: 4
lora_target_modules: [v_proj, down_proj]
optimizer: sgd
learning_rate: 3.0
lr_scheduler: constant
save_strategy: 'no'
