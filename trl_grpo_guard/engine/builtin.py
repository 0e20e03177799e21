"""The built-in checks."""

from ..audit import batch_checks, group_checks, ratio_checks, reward_checks, scoring_checks, update_checks
from ..core.checks import Check
from ..health import (
    answers,
    completions,
    entropy,
    hacking,
    outage,
    path,
    progress,
    shadow_gap,
    signal,
    solved,
    stability,
    tools,
)
from ..objective.checks import BetaBound, RatioLevel, Starvation
from ..routing.checks import BlockedTasks, IdleSteps, RewardScale, StagesWithoutKL, Unpredictable

HISTORIANS = ("solved", "progress")  # These need the whole run, and can take it from the trainer's own history.
SLOW_TO_FORGET = ("entropy", "entropy_explosion", "kl_drift", "beta_bound")


def builtin_checks() -> dict[str, Check]:
    """By the names under which their state is stored. Each sees what those before it have found."""
    return {
        "solved": solved.Solved(),
        "outage": outage.RewardOutage(),
        "progress": progress.Progress(),
        "reward_scale": RewardScale(),
        "tool_failures": tools.ToolFailures(),
        "tool_use": tools.ToolUse(),
        "trained_tokens": batch_checks.TrainedTokens(),
        "foreign_tokens": batch_checks.ForeignTokens(),
        "trained_padding": batch_checks.TrainedPadding(),
        "trained_stop": batch_checks.TrainedStop(),
        "double_bos": batch_checks.DoubleBos(),
        "prompt_length": group_checks.PromptLength(),
        "truncation": completions.Truncation(),
        "degeneration": completions.Degeneration(),
        "sampler_gap": ratio_checks.SamplerGap(),
        "logged_gap": ratio_checks.LoggedGap(),
        "starvation": Starvation(),
        "mixed_prompts": batch_checks.MixedPrompts(),
        "wrong_rows": group_checks.WrongRows(),
        "duplicates": group_checks.Duplicates(),
        "saturation": solved.Saturation(),
        "non_finite_reward": reward_checks.NonFiniteReward(),
        "unscored": scoring_checks.Unscored(),
        "partial_none": reward_checks.PartialNone(),
        "hidden_tokens": scoring_checks.HiddenTokens(),
        "inconsistent_reward": scoring_checks.InconsistentReward(),
        "constant_reward": reward_checks.ConstantReward(),
        "never_earned": reward_checks.NeverEarned(),
        "slow_reward": reward_checks.SlowReward(),
        "entropy": entropy.EntropyCollapse(),
        "entropy_explosion": entropy.EntropyExplosion(),
        "signal": signal.GroupSignal(),
        "logged_signal": signal.LoggedSignal(),
        "amplified_noise": signal.AmplifiedNoise(),
        "path": path.PathToSuccess(),
        "blocked_tasks": BlockedTasks(),
        "stages_without_kl": StagesWithoutKL(),
        "idle_steps": IdleSteps(),
        "unpredictable": Unpredictable(),
        "reference": update_checks.ReferenceMatch(),
        "non_finite_update": update_checks.NonFiniteUpdate(),
        "no_gradient": update_checks.NoGradient(),
        "update_effect": update_checks.UpdateEffect(),
        "interference": update_checks.Interference(),
        "reused_batch": ratio_checks.ReusedBatch(),
        "ratio_level": RatioLevel(),
        "off_policy": stability.OffPolicy(),
        "kl_spike": stability.KLSpike(),
        "kl_drift": stability.KLDrift(),
        "beta_bound": BetaBound(),
        "shadow_gap": shadow_gap.ShadowGap(),
        "answer_blind": answers.AnswerBlind(),
        "behavior_drift": hacking.BehaviorDrift(),
        "length_drift": hacking.LengthDrift(),
    }
