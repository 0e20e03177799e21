# A real model on a CPU learns to sort tickets. It is the worked example in docs/teaching.md.
format_version: 1
output_dir: runs/smollm2_triage

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: all-linear

dataset_factory: triage_parts.build_dataset
reward_funcs: [triage_parts.json_format, triage_parts.queue_correct, triage_parts.order_correct]
reward_weights: [0.5, 1.0, 0.5]

group_routing: true
success_reward: queue_correct
solution_column: solution

max_steps: 55
learning_rate: 5e-4
lr_scheduler_type: constant
per_device_train_batch_size: 16
num_generations: 4
max_completion_length: 15

# The test split is scored before the first step and after the last.
eval_on_start: true
eval_strategy: steps
eval_steps: 55
num_generations_eval: 1
per_device_eval_batch_size: 48

use_cpu: true
dtype: float32
bf16: false
activation_checkpointing: false
