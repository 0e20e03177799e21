# A real model on a CPU, with routing as it comes. The dataset's `stages` column gives each sum an easier one.
# Needs `pip install reasoning-gym`.
format_version: 1
output_dir: runs/smollm2_chain_sum

model_factory: chain_sum_parts.build_model
dataset_factory: chain_sum_parts.build_dataset
reward_funcs: [chain_sum_parts.correct]

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: [v_proj, down_proj]

group_routing: true
task_column: kind

max_steps: 110
learning_rate: 3e-4
lr_scheduler_type: constant
per_device_train_batch_size: 32
num_generations: 8
max_completion_length: 4
logging_steps: 5

use_cpu: true
dtype: float32
bf16: false
activation_checkpointing: false
