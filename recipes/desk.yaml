# A support agent with tools, on a tiny model that is built on the spot. One kind of ticket needs a missing tool.
format_version: 1
output_dir: runs/desk

model_factory: trl_grpo_guard.demo.desk.build_model
dataset_factory: trl_grpo_guard.demo.desk.build_dataset
environment_factory: trl_grpo_guard.demo.desk.Desk  # Its get_reward is the verifier.
behavior_funcs: [trl_grpo_guard.demo.desk.handed_off]

group_routing: true
task_column: kind
stage_func: trl_grpo_guard.demo.desk.ticket_stages
hint_column: solution

max_steps: 150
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
