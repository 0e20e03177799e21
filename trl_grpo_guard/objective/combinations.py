"""Settings that cannot work together. They are refused with the reason, never ignored."""

from typing import Any

from ..monitor.records import Objective
from ..settings import RATIO_LEVELS, GuardSettings, require_choice

SEGMENT_LEVELS = ("sequence_token", "turn")


def level_without_effect(objective: Objective) -> tuple[str, str] | None:
    """Return a message and its fix if the ratio's level is moot: with one update to a batch, every ratio is 1."""
    level = objective.importance_sampling_level
    if level == "token" or objective.reuses_batches:
        return None
    iterations = objective.gradient_accumulation_steps // objective.steps_per_generation + 1
    if level == "turn":
        narrow = "a clip range that suits a turn, such as epsilon=0.05"
    else:
        narrow = "for GSPO as published loss_type='grpo', epsilon=3e-4 and epsilon_high=4e-4"
    return (
        f"importance_sampling_level={level!r} changes nothing in this run.",
        f"set num_iterations={iterations} or more, so that a batch gets a second update, and {narrow}.",
    )


def refuse_impossible_objective(args: Any, settings: GuardSettings, has_step_rewards: bool = False) -> None:
    """Raise `ValueError` for the first impossible combination. `args` is a `GRPOConfig`."""
    level = args.importance_sampling_level
    require_choice("importance_sampling_level", level, RATIO_LEVELS)
    vespo = args.loss_type == "vespo"
    corrected = settings.sampler_correction is not None
    unbounded = args.vllm_importance_sampling_clip_min is None and args.vllm_importance_sampling_clip_max is None
    no_reference = "needs a reference model, and there is none with beta=0. Set beta above 0, or adaptive_beta=True."
    refusals = [
        (settings.kl_mode == "reward" and not args.beta, f"kl_mode='reward' {no_reference}"),
        (settings.kl_clamp is not None and not args.beta, f"kl_clamp {no_reference}"),
        (settings.reference_from_policy and not args.beta, f"reference_from_policy {no_reference}"),
        (
            settings.adaptive_beta and not args.beta,
            "adaptive_beta was set after the config was built, with beta=0. Pass it to GuardedGRPOConfig(...).",
        ),
        (
            vespo and level in SEGMENT_LEVELS,
            f"importance_sampling_level={level!r} cannot work with loss_type='vespo', which forms its own "
            "sequence weight. Use importance_sampling_level='token'.",
        ),
        (
            vespo and corrected,
            "sampler_correction cannot work with loss_type='vespo', which needs the correction inside its own "
            "sequence weight. Choose another loss_type.",
        ),
        (
            vespo and has_step_rewards,
            "step_reward_funcs cannot work with loss_type='vespo', whose sequence weight needs one advantage for "
            "each completion. Choose another loss_type.",
        ),
        (
            level == "sequence" and has_step_rewards,
            "step_reward_funcs cannot work with importance_sampling_level='sequence', which spreads one gradient "
            "evenly over the completion. Use 'sequence_token'.",
        ),
        (
            corrected and args.use_vllm and args.vllm_importance_sampling_correction,
            "sampler_correction would be applied on top of TRL's own correction for vLLM. Remove it and set "
            "vllm_importance_sampling_mode, or set vllm_importance_sampling_correction=False.",
        ),
        (
            corrected and args.use_transformers_continuous_batching and not args.use_vllm,
            "sampler_correction needs the sampler's log-probs, and continuous batching returns none. Set "
            "use_transformers_continuous_batching=False.",
        ),
        (
            corrected and unbounded,
            "sampler_correction needs a bound: set vllm_importance_sampling_clip_max or "
            "vllm_importance_sampling_clip_min.",
        ),
    ]
    for applies, reason in refusals:
        if applies:
            raise ValueError(reason)
