# Teaches a small vision-language model to count the shapes in a picture.
base_model: HuggingFaceTB/SmolVLM-256M-Instruct
output_dir: outputs/counting
processor_kwargs:
  do_image_splitting: false  # One tile of 64 tokens for a picture, and not seventeen.

rl: grpo
trl:
  reward_funcs: [shapes.rewards.count]
  num_generations: 8
  max_completion_length: 10

datasets:
  - path: shapes/scenes.jsonl
    type: shapes.pictures.drawn
val_set_size: 60

adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true

prompts_per_step: 6
max_steps: 40
learning_rate: 3e-4
lr_scheduler: linear
