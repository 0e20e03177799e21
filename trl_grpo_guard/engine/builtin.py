"""The built-in checks. Causes come before their symptoms, because a check can see what is already open."""

from ..audit.batch_checks import DoubleBos, ForeignTokens, MixedPrompts, TrainedPadding, TrainedTokens
from ..audit.ratio_checks import ReusedBatch, SamplerGap
from ..audit.reward_checks import ConstantReward, NonFiniteReward, PartialNone
from ..audit.update_checks import NonFiniteUpdate, ReferenceMatch, UpdateEffect
from ..core.checks import Check
from ..health.hacking import BehaviorDrift, LengthDrift, ShadowGap
from ..health.progress import AmplifiedNoise, GroupSignal, PathToSuccess
from ..health.stability import EntropyCollapse, KLDrift, KLSpike, OffPolicy
from ..objective.checks import BetaBound, RatioLevel, Starvation
from ..routing.checks import BlockedTasks, RewardScale


def builtin_checks() -> dict[str, Check]:
    """By the names under which their state is stored."""
    return {
        "reward_scale": RewardScale(),
        "path": PathToSuccess(),
        "blocked_tasks": BlockedTasks(),
        "signal": GroupSignal(),
        "amplified_noise": AmplifiedNoise(),
        "mixed_prompts": MixedPrompts(),
        "non_finite_reward": NonFiniteReward(),
        "partial_none": PartialNone(),
        "constant_reward": ConstantReward(),
        "trained_tokens": TrainedTokens(),
        "foreign_tokens": ForeignTokens(),
        "trained_padding": TrainedPadding(),
        "double_bos": DoubleBos(),
        "sampler_gap": SamplerGap(),
        "starvation": Starvation(),
        "reference": ReferenceMatch(),
        "non_finite_update": NonFiniteUpdate(),
        "update_effect": UpdateEffect(),
        "reused_batch": ReusedBatch(),
        "ratio_level": RatioLevel(),
        "off_policy": OffPolicy(),
        "kl_spike": KLSpike(),
        "kl_drift": KLDrift(),
        "beta_bound": BetaBound(),
        "entropy": EntropyCollapse(),
        "shadow_gap": ShadowGap(),
        "behavior_drift": BehaviorDrift(),
        "length_drift": LengthDrift(),
    }
