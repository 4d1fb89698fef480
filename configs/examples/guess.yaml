# A game of several turns, which is won by following the hints. It needs no data but a few games that show the form
# of a reply. Runs on a CPU.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/guess

rollout:
  environment:
    path: guess.game.GuessTheNumber
    weights: {won: 1, wasted: -0.25}
  max_turn_length: 2
val_set_size: 96

warm_start:
  datasets: [{path: guess/games.jsonl}]
  examples_per_step: 8
  learning_rate: 1e-3

rl: gdpo
trl:
  num_generations: 8
  num_generations_eval: 1
  max_completion_length: 48
  entropy_coef: 0.15  # Without it, a run may settle early on one poor order of guesses.

adapter: lora
lora_alpha: 16
lora_target_linear: true

prompts_per_step: 4
max_steps: 40
learning_rate: 5e-4
lr_scheduler: linear
