"""Runs with nothing wrong, which must raise no warning."""

import torch

from .faults import constant, edited, lora
from .outcomes import LEARNING, starts_early
from .samplers import Rollout
from .tiny import CHECKPOINTING, PAD, early_letters, give_up, load_model, look, make_tokenizer, model_folder, prompts


def scaled(factor, offset=0.0):
    def scaled_reward(completion_ids, **kwargs):
        return [factor * score + offset for score in early_letters(completion_ids)]

    return scaled_reward


def answer_mask(output, trainer):
    output["answer_mask"] = [[int(place == 0) for place in range(len(ids))] for ids in output["completion_ids"]]


def only_for(task, grader=early_letters):
    def reward(completion_ids, topic, **kwargs):
        return [
            score if name == task else None
            for score, name in zip(grader(completion_ids=completion_ids, **kwargs), topic, strict=True)
        ]

    reward.__name__ = f"{task}_reward"
    return reward


def length_penalty(completion_ids, **kwargs):
    return [-float(len(ids) > 100) for ids in completion_ids]


def pad_is_eos():
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def fond_of_pad():
    model = load_model()
    with torch.no_grad():
        model.lm_head.weight[PAD] *= 3
    return model


HEALTHY = {
    "qwen2 with one bos": lambda: {"model": model_folder("qwen2"), "processing_class": make_tokenizer(adds_bos=True)},
    "qwen3 with a temperature": lambda: {"model": model_folder("qwen3"), "temperature": 0.7},
    "mistral whose pad is eos": lambda: {"model": model_folder("mistral"), "processing_class": pad_is_eos()},
    "gemma2 with accumulation": lambda: {
        "model": model_folder("gemma2"),
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "beta": 0.04,
    },
    "mixture of experts": lambda: {"model": model_folder("mixtral"), "beta": 0.04},
    "gpt_neox": lambda: {"model": model_folder("gpt_neox"), CHECKPOINTING: True},
    "gpt2, repaired": lambda: {
        "model": model_folder("gpt2", resid_pdrop=0.1),
        "disable_all_dropout": True,
        "score_with_positions": True,
        "beta": 0.04,
    },
    "lora": lambda: {"peft_config": lora(), "beta": 0.04},
    "bf16 weights": lambda: {"model": load_model(dtype=torch.bfloat16), "beta": 0.04, "learning_rate": 3e-3},
    "bf16 autocast": lambda: {"bf16": True, "beta": 0.04},
    "bf16 with lora": lambda: {"model": load_model(dtype=torch.bfloat16), "peft_config": lora(), "beta": 0.04},
    "tools": lambda: {
        "tools": [look, give_up],
        "train_dataset": prompts(chat=True),
        "max_completion_length": 20,
        "per_device_train_batch_size": 64,
    },
    "rollout_func with tool replies": lambda: {"rollout_func": Rollout(tool_turn=True)},
    "rollout_func with no log-probs": lambda: {"rollout_func": edited("logprobs", lambda row: [0.0] * len(row))},
    "some log-probs unknown": lambda: {"rollout_func": edited("logprobs", lambda row: [None, *row[1:]])},
    "a mask for the reward": lambda: {"rollout_func": Rollout(answer_mask)},
    "a bf16 sampler as the policy sharpens": lambda: {
        "rollout_func": Rollout(sync_every=1, dtype=torch.bfloat16),
        "learning_rate": 1e-2,
        "max_steps": 24,
    },
    "two solved tasks": lambda: {
        "reward_funcs": [only_for("math", constant(1.0)), only_for("code", constant(2.0))],
        "train_dataset": prompts(topic=lambda row: ["math", "code"][row % 2]),
    },
    "multi-task": lambda: {
        "reward_funcs": [only_for("math"), only_for("code")],
        "train_dataset": prompts(topic=lambda row: ["math", "code"][row % 2]),
    },
    "rewards up to 1000": lambda: {"reward_funcs": scaled(1000)},
    "rewards up to 0.001": lambda: {"reward_funcs": scaled(1e-3)},
    "negative rewards": lambda: {"reward_funcs": scaled(5, -20), "scale_rewards": "none"},
    "a solved task": lambda: LEARNING | {"reward_funcs": starts_early, "learning_rate": 1e-2},
    "a mastered format and an idle penalty": lambda: {"reward_funcs": [early_letters, constant(0.2), length_penalty]},
    "truncation": lambda: {"max_completion_length": 2},
    "truncation, masked": lambda: {"mask_truncated_completions": True, "max_completion_length": 16, "max_steps": 6},
    "warm-up and decay": lambda: {
        "warmup_steps": 4,
        "lr_scheduler_type": "cosine",
        "learning_rate": 1e-6,
        "max_completion_length": 3,
        "max_steps": 6,
    },
    "gspo": lambda: {
        "importance_sampling_level": "sequence",
        "num_iterations": 2,
        "loss_type": "grpo",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
        "max_steps": 3,
    },
    "a changed policy that samples pad, as its own reference": lambda: {
        "model": fond_of_pad(),
        "beta": 0.04,
        "reference_from_policy": True,
    },
    "routing": lambda: {"group_routing": True, "success_threshold": 0.5, "adaptive_beta": True, "max_steps": 6},
    "500 steps": lambda: {"max_steps": 500, "beta": 0.04, "learning_rate": 1e-4, "success_threshold": 0.5},
}
