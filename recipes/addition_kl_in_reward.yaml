# The KL penalty inside the reward, before advantages, in place of the loss term.
format_version: 1
output_dir: runs/addition_kl_in_reward

model_factory: trl_grpo_guard.demo.addition.build_model
dataset_factory: trl_grpo_guard.demo.addition.build_dataset
reward_funcs: [trl_grpo_guard.demo.addition.correct_sum]

kl_mode: reward
beta: 0.05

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
