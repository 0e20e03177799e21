"""A run with every feature on."""

import zlib

from trl_grpo_guard import steps_by_turn

from .tiny import early_letters, give_up, look, make_trainer, prompts, weights


def graded(completion_ids, level, **kwargs):
    """Rows of level 0 are always right and those of level 2 always wrong. Level 1 varies."""
    return [
        [1.0, 2 * score, 0.0][own] / max(1, 2 * score * (own == 1))
        for score, own in zip(early_letters(completion_ids), level, strict=True)
    ]


def step_score(step, earlier, level, **row):
    return len(step) / 10 if level == 1 else None


def rows(count=12):
    return prompts(count, chat=True, level=lambda row: row % 3, solution=["a b c d"] * count)


def everything(folder, **options):
    settings = {
        "train_dataset": rows(),
        "reward_funcs": graded,
        "tools": [look, give_up],
        "max_completion_length": 12,
        "max_tool_calling_iterations": 1,
        "top_p": 0.9,
        "group_routing": True,
        "refill_rounds": 2,  # as in the runs that wrote the stored fixtures
        "replay_fraction": 0.3,
        "blocked_after": 4,
        "stage_func": lambda row: [{"level": 0}, {"level": 1}] if row["level"] == 2 else [],
        "hint_column": "solution",
        "adaptive_beta": True,
        "kl_target": 0.005,
        "kl_clamp": 5.0,
        "importance_sampling_level": "turn",
        "num_iterations": 2,
        "sampler_correction": "token_truncate",
        "step_reward_funcs": steps_by_turn(step_score),
        "shadow_dataset": rows(20).select(range(16, 20)),
        "shadow_steps": 2,
        "swap_steps": 2,
        "behavior_funcs": early_letters,
        "path_steps": 2,
        "signal_steps": 2,
        "max_steps": 8,
        "save_strategy": "steps",
        "save_steps": 4,
    }
    return make_trainer(folder, **settings | options)


def fingerprint(trainer):
    return zlib.crc32(weights(trainer).numpy().tobytes())
