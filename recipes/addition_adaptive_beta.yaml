# Beta follows the KL from the reference, and no single token can dominate the penalty.
format_version: 1
output_dir: runs/addition_adaptive_beta

model_factory: trl_grpo_guard.demo.addition.build_model
dataset_factory: trl_grpo_guard.demo.addition.build_dataset
reward_funcs: [trl_grpo_guard.demo.addition.correct_sum]

adaptive_beta: true  # Add kl_target to hold the KL at a fixed level.
kl_clamp: 10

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
