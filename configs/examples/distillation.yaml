# On-policy distillation with no reward: the model samples, and a teacher scores each token. Runs on a CPU.
# The teacher is what quickstart.yaml trains, so run that first. A larger model with the same tokenizer is named likewise.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/distillation

teacher:
  model: outputs/quickstart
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
max_steps: 10
learning_rate: 5e-4
lr_scheduler: linear
