# GRPO on GSM8K, for GPUs, with vLLM in the trainer's processes. Needs `pip install "trl[vllm]"`.
format_version: 1
output_dir: runs/gsm8k_grpo_vllm

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct

dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
system_prompt: >-
  Solve the problem step by step. End with a line that holds "####" and the number.

reward_funcs:
  - trl_grpo_guard.rewards.gsm8k_accuracy
  - trl_grpo_guard.rewards.gsm8k_format
reward_weights: [1.0, 0.2]

group_routing: true
success_reward: gsm8k_accuracy
stage_func:
  call: trl_grpo_guard.hint_stages
  column: answer
  fractions: [0.5, 0.25]

adaptive_beta: true
kl_target: 0.1

shadow_dataset: test
shadow_reward_funcs: [trl_grpo_guard.rewards.gsm8k_accuracy]
stop_on: [error]

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.3
vllm_max_model_length: 2048
vllm_importance_sampling_mode: token_truncate

swap_steps: 10
max_steps: 500
learning_rate: 1e-6
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
num_generations: 8
max_completion_length: 512
bf16: true
logging_steps: 1
save_steps: 100
save_total_limit: 3
report_to: wandb
