# A reward for each digit beside that for the whole sum, so a group of wrong sums still teaches.
format_version: 1
output_dir: runs/addition_step_rewards

model_factory: trl_grpo_guard.demo.addition.build_model
dataset_factory: trl_grpo_guard.demo.addition.build_dataset
reward_funcs: [trl_grpo_guard.demo.addition.correct_sum]

step_reward_funcs: [addition_parts.right_digits]
step_reward_weight: 0.5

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
