"""Every built-in measurement and check."""

from collections.abc import Callable

from ..monitor.history import History
from ..monitor.records import StepRecord
from . import (
    answers,
    flagged,
    gradients,
    hacking,
    measurements,
    path,
    progress,
    rewards,
    sampler,
    signal,
    swap,
    tokens,
    updates,
)
from .base import BuiltinCheck

# Each adds a step to the history, and may return metrics to log. The first two are read by the others.
MEASUREMENTS: tuple[Callable[[History, StepRecord], dict[str, float] | None], ...] = (
    measurements.measure_means,
    measurements.measure_normalized_reward,
    measurements.measure_slices,
    gradients.measure_direction,
    gradients.measure_gradients,
    answers.measure_answers,
    flagged.measure_flagged_groups,
    path.measure_success,
    path.measure_tools,
    rewards.measure_sudden_changes,
    rewards.measure_scoring,
    signal.measure_ties,
    signal.measure_prompts,
    signal.measure_idle_steps,
    tokens.measure_masks,
    tokens.measure_truncation,
    tokens.measure_degeneration,
    sampler.measure_sampler,
    updates.measure_updates,
    updates.measure_kl,
    updates.measure_entropy,
    swap.measure_swap,
    hacking.measure_shadow,
    hacking.measure_behaviors,
)

_MODULES = (rewards, gradients, answers, progress, path, tokens, sampler, signal, updates, swap, hacking)
CHECKS = {each.key: each for each in flagged.CHECKS} | {
    each.key: each for module in _MODULES for each in vars(module).values() if isinstance(each, BuiltinCheck)
}
