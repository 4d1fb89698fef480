# Teaches a small model to turn an order into JSON. At first it never earns the reward, so RL alone has no signal.
# A few written-out replies start it off, and RL then learns from the rows that have none. Runs on a CPU.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/extraction

datasets:
  - path: orders/train.jsonl
    prompt_field: order
    system_prompt: &task Write the order as JSON.
test_datasets:
  - path: orders/test.jsonl
    prompt_field: order
    system_prompt: *task

warm_start:
  response_field: reply
  max_steps: 10
  examples_per_step: 4
  learning_rate: 1e-3

rl: grpo
trl:
  reward_funcs: [orders.rewards.same_facts]
  num_generations: 8
  num_generations_eval: 4
  max_completion_length: 36

adapter: lora
lora_alpha: 16
lora_target_linear: true

prompts_per_step: 4
max_steps: 20
learning_rate: 5e-4
lr_scheduler: linear
