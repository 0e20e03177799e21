# GSPO (arXiv 2507.18071): one ratio for each completion.
format_version: 1
output_dir: runs/addition_gspo

model_factory: trl_grpo_guard.demo.addition.build_model
dataset_factory: trl_grpo_guard.demo.addition.build_dataset
reward_funcs: [trl_grpo_guard.demo.addition.correct_sum]

importance_sampling_level: sequence
loss_type: grpo
# A mean log-ratio moves far less than a token's, so the paper's clip range is narrow.
epsilon: 3e-4
epsilon_high: 4e-4
num_iterations: 2  # On a fresh batch every ratio is 1, and the level changes nothing.

swap_steps: 10
max_steps: 100
learning_rate: 3e-4
per_device_train_batch_size: 64
num_generations: 8
max_completion_length: 5
logging_steps: 10

use_cpu: true
bf16: false
activation_checkpointing: false
