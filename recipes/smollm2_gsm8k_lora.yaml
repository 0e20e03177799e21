# A real model on a CPU, with the audit, routing, adaptive beta and GSPO all on. It suits a few steps.
# For a local file with the columns question and answer: --dataset_name FILE
format_version: 1
output_dir: runs/smollm2_gsm8k_lora

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0  # With dropout, the sampler and the trainer would be two different models.
lora_target_modules: [q_proj, v_proj]

dataset_name: openai/gsm8k
dataset_config: main
prompt_column: question
system_prompt: >-
  Solve the problem step by step. End with a line that holds "####" and the number.

reward_funcs:
  - trl_grpo_guard.rewards.gsm8k_accuracy
  # So small a model is rarely right. Finishing in time gives more groups something to learn from.
  - call: trl.rewards.get_soft_overlong_punishment
    max_completion_len: 128
    soft_punish_cache: 64
reward_weights: [1.0, 0.3]

ratio_audit: true

group_routing: true
success_reward: gsm8k_accuracy
refill_rounds: 1

adaptive_beta: true
kl_target: 0.1

importance_sampling_level: sequence
loss_type: grpo
epsilon: 3e-4
epsilon_high: 4e-4
num_iterations: 2  # On a fresh batch every ratio is 1, and the level changes nothing.

swap_steps: 10
max_steps: 8
learning_rate: 2e-5
per_device_train_batch_size: 4
gradient_accumulation_steps: 4
num_generations: 8
max_completion_length: 128
logging_steps: 1

use_cpu: true
bf16: false
activation_checkpointing: false
