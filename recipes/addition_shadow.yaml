# Defences against reward hacking: guardrails on a lenient verifier, a strict grader on held-out sums, and a stop.
format_version: 1
output_dir: runs/addition_shadow

model_factory: trl_grpo_guard.demo.addition.build_model
dataset_factory: trl_grpo_guard.demo.addition.build_dataset

reward_funcs:
  - call: trl_grpo_guard.rewards.cap_reward
    broken: addition_parts.wrong_length
    cap: 0.0
    reward_func:
      call: trl_grpo_guard.rewards.clamp_reward
      reward_func: addition_parts.closeness
      low: 0.0
      high: 1.0

shadow_dataset: test
shadow_reward_funcs: [trl_grpo_guard.demo.addition.correct_sum]
shadow_steps: 20
behavior_funcs: [addition_parts.wrong_length]

stop_on: [hacking.shadow_gap, error]
save_steps: 20
save_total_limit: 2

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
