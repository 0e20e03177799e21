# GSPO on a reasoning model's long completions, for GPUs, with vLLM. Needs `pip install "trl[vllm]"`.
format_version: 1
output_dir: runs/gsm8k_gspo_long_vllm

model_name_or_path: Qwen/Qwen3-1.7B

dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
system_prompt: >-
  Solve the problem step by step. End with a line that holds "####" and the number.

reward_funcs:
  - trl_grpo_guard.rewards.gsm8k_accuracy
  - call: trl.rewards.get_soft_overlong_punishment
    max_completion_len: 4096
    soft_punish_cache: 1024

group_routing: true
success_reward: gsm8k_accuracy

importance_sampling_level: sequence
loss_type: grpo
epsilon: 3e-4
epsilon_high: 4e-4
beta: 0
# One generation feeds four optimizer steps, so three of them see ratios other than 1.
gradient_accumulation_steps: 16
steps_per_generation: 64

shadow_dataset: test
shadow_reward_funcs: [trl_grpo_guard.rewards.gsm8k_accuracy]
stop_on: [error]

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.4
vllm_max_model_length: 4608
# TRL's default weights whole sequences, and over thousands of tokens that weight falls toward 0.
vllm_importance_sampling_mode: token_truncate

swap_steps: 10
max_steps: 400
learning_rate: 1e-6
per_device_train_batch_size: 2
num_generations: 8
max_completion_length: 4096
bf16: true
logging_steps: 1
save_steps: 100
save_total_limit: 3
report_to: wandb
