# Teaches a small model to call a calculator. The warm start shows how, though half of its examples only guess. RL
# then finds that calling pays, since only the answer is rewarded. Runs on a CPU.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/products

datasets: [{path: products/questions.jsonl}]
val_set_size: 32

warm_start:
  datasets: [{path: products/examples.jsonl}]
  max_steps: 20
  examples_per_step: 4
  learning_rate: 1e-3

rl: grpo
trl:
  reward_funcs: [rlcli.rewards.exact_match]
  num_generations: 8
  num_generations_eval: 2
  max_completion_length: 72
rollout:
  tools: [calculator.calculate]
  max_tool_calls: 1

adapter: lora
lora_alpha: 16
lora_target_linear: true

prompts_per_step: 3
max_steps: 12
learning_rate: 5e-4
lr_scheduler: linear
