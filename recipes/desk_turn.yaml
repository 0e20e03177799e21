# The support agent with one ratio for each tool call. Tool replies take no part in it.
format_version: 1
output_dir: runs/desk_turn

model_factory: trl_grpo_guard.demo.desk.build_model
dataset_factory: trl_grpo_guard.demo.desk.build_dataset
environment_factory: trl_grpo_guard.demo.desk.Desk  # Its get_reward is the verifier.
behavior_funcs: [trl_grpo_guard.demo.desk.handed_off]

group_routing: true
task_column: kind
stage_func: trl_grpo_guard.demo.desk.ticket_stages
hint_column: solution

importance_sampling_level: turn
loss_type: grpo
# A turn is a few tokens long, so its clip range lies between a token's and a long sequence's.
epsilon: 0.05
epsilon_high: 0.05
num_iterations: 2  # On a fresh batch every ratio is 1, and the level changes nothing.

max_steps: 100
learning_rate: 3e-4
per_device_train_batch_size: 64
num_generations: 8
max_completion_length: 40
max_tool_calling_iterations: 6
logging_steps: 10

use_cpu: true
bf16: false
activation_checkpointing: false

env:
  TRL_EXPERIMENTAL_SILENCE: 1
