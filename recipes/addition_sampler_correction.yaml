# A sampler that lags behind the policy, with each token weighted by trainer / sampler.
# The guard still reports the lag, as ratio.stale_sampler.
format_version: 1
output_dir: runs/addition_sampler_correction

model_factory: trl_grpo_guard.demo.addition.build_model
dataset_factory: trl_grpo_guard.demo.addition.build_dataset
reward_funcs: [trl_grpo_guard.demo.addition.correct_sum]

rollout_func:
  call: addition_parts.LaggingSampler
  sync_steps: 4
sampler_correction: token_truncate
vllm_importance_sampling_clip_max: 2.0  # TRL's name for the bound. It holds for any sampler.

env:
  TRL_EXPERIMENTAL_SILENCE: 1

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
