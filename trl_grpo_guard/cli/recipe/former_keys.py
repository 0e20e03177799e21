"""Keys that public recipes still hold, and what became of each. A guess by spelling would mislead for most."""

_RENAMED = {
    "torch_dtype": "dtype",
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "push_to_hub_model_id": "hub_model_id",
    "push_to_hub_token": "hub_token",
    "torchdynamo": "torch_compile_backend",
    "vllm_max_model_len": "vllm_max_model_length",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "wandb_log_unique_prompts": "log_unique_prompts",
}
_INSTEAD = {
    "max_prompt_length": "Prompts are no longer cut: delete it, and filter long ones out of the dataset.",
    "overwrite_output_dir": "Delete it: a run writes into output_dir whatever is there.",
    "warmup_ratio": "Give its value to warmup_steps, which reads a number below 1 as a share.",
    "logging_dir": "Set TENSORBOARD_LOGGING_DIR under `env`.",
    "save_safetensors": "Delete it: weights are always saved as safetensors.",
    "group_by_length": "Delete it: GRPO orders its prompts itself.",
    "adafactor": "Set `optim: adafactor`.",
    "include_inputs_for_metrics": "Set `include_for_metrics: [inputs]`.",
    "include_tokens_per_second": "Set include_num_input_tokens_seen.",
    "push_to_hub_organization": "Set `hub_model_id: ORGANIZATION/NAME`.",
    "dispatch_batches": "Put it under accelerator_config.",
    "split_batches": "Put it under accelerator_config.",
    "gradient_checkpointing_use_reentrant": "Put use_reentrant under gradient_checkpointing_kwargs.",
    "use_liger_loss": "Delete it. use_liger_kernel is the one setting left for Liger.",
    "vllm_device": "Delete it: vLLM shares the training GPUs, or runs apart with `vllm_mode: server`.",
    "vllm_dtype": "Delete it: vLLM chooses its dtype from the model's config.",
} | dict.fromkeys(
    (
        "fp16_backend",
        "fp16_opt_level",
        "half_precision_backend",
        "jit_mode_eval",
        "mp_parameters",
        "past_index",
        "ray_scope",
        "tpu_metrics_debug",
        "tpu_num_cores",
        "use_ipex",
        "use_legacy_prediction_loop",
        "use_mps_device",
        "vllm_enable_prefix_caching",
    ),
    "Nothing replaces it, so delete it.",
)
_OF_OPEN_R1 = {
    "dataset_prompt_column": "Rename it to prompt_column.",
    "dataset_mixture": "List the datasets under `datasets`.",
    "wandb_project": "Set WANDB_PROJECT under `env`.",
    "wandb_entity": "Set WANDB_ENTITY under `env`.",
    "wandb_run_group": "Set WANDB_RUN_GROUP under `env`.",
    "chat_template": "Save the template with the model's tokenizer.",
}

WHAT_BECAME_OF = (
    {name: f" It was renamed to {new!r}." for name, new in _RENAMED.items()}
    | {name: f" It was removed. {advice}" for name, advice in _INSTEAD.items()}
    | {name: f" It belongs to Open R1's scripts, not to TRL. {advice}" for name, advice in _OF_OPEN_R1.items()}
)

# What the oldest supported transformers calls a key, so that one recipe serves every release.
EARLIER_NAMES = {
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
}
