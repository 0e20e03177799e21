# Adding two integers, on a tiny model that is built on the spot. Needs no download, no GPU and no login.
format_version: 1
output_dir: runs/addition

model_factory: trl_grpo_guard.demo.addition.build_model
dataset_factory: trl_grpo_guard.demo.addition.build_dataset
reward_funcs: [trl_grpo_guard.demo.addition.correct_sum]

group_routing: true

report_to: wandb
env:
  WANDB_MODE: offline
  WANDB_PROJECT: grpo-guard

swap_steps: 10
max_steps: 200
learning_rate: 3e-4
per_device_train_batch_size: 64
num_generations: 8
max_completion_length: 5
logging_steps: 10

use_cpu: true
bf16: false
activation_checkpointing: false
