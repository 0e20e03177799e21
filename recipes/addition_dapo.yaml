# DAPO (arXiv 2503.14476): dynamic sampling, a higher upper clip, a token-level loss and no KL term.
format_version: 1
output_dir: runs/addition_dapo

model_factory: trl_grpo_guard.demo.addition.build_model
dataset_factory: trl_grpo_guard.demo.addition.build_dataset
reward_funcs: [trl_grpo_guard.demo.addition.correct_sum]

# Drop only exact ties and sample again. Rows come in their own order, with no reviews and no stages.
group_routing: true
prompt_selection: uniform
min_group_std: 1e-6
refill_rounds: 4

loss_type: dapo
epsilon: 0.2
epsilon_high: 0.28
beta: 0
num_iterations: 2  # Clipping acts only on a reused batch.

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
