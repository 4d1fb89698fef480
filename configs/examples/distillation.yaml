# On-policy distillation with no reward: a small model samples, and a larger one scores each token. Runs on a CPU.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/distillation

teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
trl:
  num_generations: 2
  max_completion_length: 20

datasets:
  - path: sums/train.jsonl
    prompt_field: question
test_datasets:
  - path: sums/test.jsonl
    prompt_field: question

adapter: lora
lora_alpha: 16
lora_target_linear: true

prompts_per_step: 8
max_steps: 20
learning_rate: 5e-4
lr_scheduler: linear
