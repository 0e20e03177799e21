# GSPO's ratio with per-token gradients, which lets each token have an advantage of its own.
format_version: 1
output_dir: runs/addition_sequence_token

model_factory: trl_grpo_guard.demo.addition.build_model
dataset_factory: trl_grpo_guard.demo.addition.build_dataset
reward_funcs: [trl_grpo_guard.demo.addition.correct_sum]

importance_sampling_level: sequence_token
loss_type: grpo
epsilon: 3e-4
epsilon_high: 4e-4
num_iterations: 2  # On a fresh batch every ratio is 1, and the level changes nothing.
step_reward_funcs: [addition_parts.right_digits]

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
