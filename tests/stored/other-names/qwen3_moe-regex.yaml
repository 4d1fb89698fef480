base_model: models/qwen3_moe
output_dir: out/qwen3_moe-regex
rl: grpo
trl:
  reward_funcs:
  - rewards.low_ids
  num_generations: 4
  max_completion_length: 8
rewards:
  workers: 0
datasets:
- path: data.jsonl
prompts_per_step: 2
max_steps: 1
learning_rate: 0.02
lr_scheduler: constant
adapter: lora
lora_r: 2
lora_target_modules: .*layers\.1\..*(o|down)_proj
